"""Where a model comes from, and what it declares."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from . import _native
from ._types import ONNX, tensor_type

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclasses.dataclass(frozen=True)
class NodeArg:
    """An input or an output. An axis is a length, a name, or `None`."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Port(NamedTuple):
    """An input or an output, as the native module describes it."""

    name: str
    element: str | None
    shape: list[int | str | None] | None
    is_sequence: bool
    is_optional: bool
    key: str | None
    """The type of a map's keys."""

    def describe(self, lengths: Mapping[str, int]) -> NodeArg:
        kind = tensor_type(self.element)
        kind = f"map({ONNX[self.key][0]},{kind})" if self.key else kind
        kind = f"seq({kind})" if self.is_sequence else kind
        shape = [lengths.get(axis, axis) if isinstance(axis, str) else axis for axis in self.shape or []]
        return NodeArg(self.name, f"optional({kind})" if self.is_optional else kind, shape)


def load(model: ModelLike, settings: dict[str, Any]) -> tuple[_native.Model, Path | bytes]:
    """The model, and the path or the bytes that it came from."""
    if isinstance(model, bytes | bytearray | memoryview):
        contents = bytes(model)
        return _native.Model.from_bytes(contents, settings), contents
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"a model is a path or bytes, not {type(model).__name__}")
    path = Path(_native.Model.locate(os.fspath(model)))
    return _native.Model.open(path, settings), path
