"""The exceptions. Each is also the built-in one that fits, and has onnxruntime's name where that has one."""

from collections.abc import Callable
from typing import NoReturn


class Error(Exception):
    """Anything that Frit refuses or fails at."""


class InvalidArgument(Error, ValueError):
    """A setting, or an input's name, type, shape or value, is wrong."""


class NoSuchFile(Error, FileNotFoundError):
    """A model or its external data is missing or can't be read."""


class InvalidProtobuf(Error, ValueError):
    """The file is not a whole ONNX model."""


class InvalidGraph(Error, ValueError):
    """The model's nodes do not fit together."""


class Unsupported(Error, NotImplementedError):
    """The model or a setting needs something that Frit does not have."""


class OutOfMemory(Error, MemoryError):
    """More memory is needed than the limit allows or the device has."""


class Fail(Error, RuntimeError):
    """A run was terminated, or failed for a reason that has no class of its own."""


class EPFail(Fail):
    """A device is missing or has failed."""


def lacking(what: str) -> Callable[..., NoReturn]:
    """A function or method of onnxruntime's that says what Frit lacks."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise Unsupported(f"Frit has no {what}")

    refuse.__doc__ = f"Raises `Unsupported`, as Frit has no {what}."
    return refuse
