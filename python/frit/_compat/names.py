"""Everything that `onnxruntime` and the modules of `onnxruntime.capi` export."""

from typing import Any

import frit

from .. import _devices
from ..capi import onnxruntime_pybind11_state
from . import hardware, missing, tools

OWN = {"CompiledModule", "__version__", "compile", "devices", "replace_onnxruntime"}

# Frit raises none of these, but programs catch them.
OTHER_EXCEPTIONS = [
    "DeviceReset",
    "EngineError",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NotFound",
]
NATIVE_TOOLS = [
    "get_all_operator_schema",
    "get_all_opkernel_def",
    "pack_fp4_weights_for_cuda_moe_gemm",
    "quantize_matmul_2bits",
    "quantize_matmul_4bits",
    "quantize_matmul_8bits",
    "quantize_matmul_bnb4",
    "quantize_qdq_matmul_2bits",
    "quantize_qdq_matmul_4bits",
]


def has_collective_ops() -> bool:
    return False


def print_debug_info() -> None:
    print(frit.get_build_info())
    for name, description in _devices.devices().items():
        print(f"{name}: {description}")


def _is_exception(item: object) -> bool:
    return isinstance(item, type) and issubclass(item, Exception)


COMMON: dict[str, Any] = {
    **{name: item for name, item in vars(frit).items() if name in set(frit.__all__) - OWN and not _is_exception(item)},
    **{name: getattr(hardware, name) for name in hardware.__all__},
    **missing.NAMES,
    "SessionIOBinding": frit.IOBinding,
    "has_collective_ops": has_collective_ops,
}

PACKAGE: dict[str, Any] = COMMON | {
    "__version__": frit.get_version_string(),
    "version": frit.get_version_string(),
    "package_name": "onnxruntime",
    "cuda_version": "",
    "print_debug_info": print_debug_info,
}

NATIVE_MODULE: dict[str, Any] = {
    **COMMON,
    **{name: getattr(onnxruntime_pybind11_state, name) for name in onnxruntime_pybind11_state.__all__},
    **{name: type(name, (frit.Fail,), {"__module__": "onnxruntime.capi._pybind_state"}) for name in OTHER_EXCEPTIONS},
    **{name: tools.native_tool(name) for name in NATIVE_TOOLS},
}

INFERENCE_COLLECTION: dict[str, Any] = COMMON | {"Session": frit.InferenceSession}
