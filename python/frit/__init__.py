"""Frit compiles an ONNX model once and runs it fast, behind the interface of onnxruntime.

import frit as onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
outputs = session.run(None, {"x": x})
"""

from . import capi as capi
from . import ray as ray
from ._binding import IOBinding
from ._devices import devices, get_all_providers, get_available_providers, get_device, preload_dlls
from ._errors import (
    EPFail,
    Error,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    OutOfMemory,
    Unsupported,
)
from ._model import ModelMetadata, NodeArg
from ._native import __version__
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    set_default_logger_severity,
)
from ._session import InferenceSession
from ._text import LanguageModel, TextEncoder, TextStream, Tokenizer
from ._torch import CompiledModule, compile
from ._values import OrtValue

__all__ = [
    "CompiledModule",
    "EPFail",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "LanguageModel",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtValue",
    "OutOfMemory",
    "RunOptions",
    "SessionOptions",
    "TextEncoder",
    "TextStream",
    "Tokenizer",
    "Unsupported",
    "__version__",
    "compile",
    "devices",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
]
