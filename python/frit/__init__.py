"""Frit compiles an ONNX model once and runs it fast, behind the interface of onnxruntime.

import frit as onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
outputs = session.run(None, {"x": x})
"""

from . import capi as capi
from . import ray as ray
from ._binding import IOBinding
from ._devices import devices, get_all_providers, get_available_providers, get_device, preload_dlls
from ._environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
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
from ._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from ._replace import replace_onnxruntime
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
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "replace_onnxruntime",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
