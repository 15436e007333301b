"""Element types, which go by their names in NumPy."""

import functools
import importlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._errors import InvalidArgument, Unsupported

# ONNX's name and number for each.
ONNX = {
    "float32": ("float", 1),
    "uint8": ("uint8", 2),
    "int8": ("int8", 3),
    "uint16": ("uint16", 4),
    "int16": ("int16", 5),
    "int32": ("int32", 6),
    "int64": ("int64", 7),
    "object": ("string", 8),
    "bool": ("bool", 9),
    "float16": ("float16", 10),
    "float64": ("double", 11),
    "uint32": ("uint32", 12),
    "uint64": ("uint64", 13),
    "bfloat16": ("bfloat16", 16),
    "float8_e4m3fn": ("float8e4m3fn", 17),
    "float8_e4m3fnuz": ("float8e4m3fnuz", 18),
    "float8_e5m2": ("float8e5m2", 19),
    "float8_e5m2fnuz": ("float8e5m2fnuz", 20),
    "uint4": ("uint4", 21),
    "int4": ("int4", 22),
    "float4_e2m1fn": ("float4e2m1", 23),
    "float8_e8m0fnu": ("float8e8m0", 24),
    "uint2": ("uint2", 25),
    "int2": ("int2", 26),
}


@functools.cache
def numpy_type(name: str) -> np.dtype[Any]:
    """The type with this name, from NumPy or else from ml_dtypes."""
    if name not in np.sctypeDict:
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise Unsupported(f"NumPy has no {name}: run `pip install ml_dtypes`") from None
    return np.dtype(name)


def element_name(element_type: DTypeLike | int) -> str:
    """The name of a NumPy type, or of the one that ONNX gives this number."""
    if isinstance(element_type, int):
        name = next((name for name, (_, number) in ONNX.items() if number == element_type), str(element_type))
    else:
        name = "object" if np.dtype(element_type).kind in "SU" else np.dtype(element_type).name
    if name not in ONNX:
        raise InvalidArgument(f"Frit has no element type {name}: it takes real numbers, truth values and strings")
    return name


def tensor_type(name: str | None) -> str:
    """How onnxruntime prints a tensor of these elements."""
    return f"tensor({ONNX[name][0] if name else 'undefined'})"
