"""The one part of `onnxruntime.transformers` that optimum needs in order to run a model."""

from typing import Any

from .._errors import InvalidArgument
from .._types import ONNX, numpy_type, tensor_type


def _element(ort_type: str) -> str:
    for name in ONNX:
        if tensor_type(name) == ort_type:
            return name
    raise InvalidArgument(f"{ort_type} is not the type of a tensor")


class TypeHelper:
    """Converts types such as `tensor(float)`."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return numpy_type(_element(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, _element(ort_type))
