"""Frit's exceptions, under the names that onnxruntime gives its own."""

from .._errors import EPFail, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile
from .._errors import Fail as RuntimeException
from .._errors import Unsupported as NotImplemented

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]
