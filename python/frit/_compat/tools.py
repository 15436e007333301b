"""onnxruntime's pure-Python tools. They come from the real package, or else are placeholders that say so."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import Unsupported
from .._replace import STANDIN
from .missing import placeholder
from .type_helper import TypeHelper

TOOLS = {"backend", "datasets", "quantization", "tools", "transformers"}
NOT_INSTALLED = "it is one of the onnxruntime package's tools, which Frit does not have: install that beside Frit"


@functools.cache
def real_package() -> list[str]:
    """The real package's folder, if it is installed."""
    spec = PathFinder.find_spec("onnxruntime", [entry for entry in sys.path if entry != STANDIN])
    return list(spec.submodule_search_locations or []) if spec and spec.origin else []


def offer(search_path: list[str]) -> None:
    """Makes the tools importable from the package that has this `__path__`."""
    search_path.extend(real_package())
    if not real_package():
        sys.meta_path.append(_Placeholders())


class _Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Packages such as optimum import the tools even where they only run models."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        parts = name.split(".")
        is_tool = len(parts) > 1 and parts[0] == "onnxruntime" and parts[1] in TOOLS
        return ModuleSpec(name, self, is_package=True) if is_tool else None

    def exec_module(self, module: ModuleType) -> None:
        def member(name: str) -> type:
            if name.startswith("_"):
                raise AttributeError(name)
            return vars(module).setdefault(name, placeholder(f"{module.__name__}.{name}", NOT_INSTALLED))

        vars(module)["__getattr__"] = member
        if module.__name__ == "onnxruntime.transformers.io_binding_helper":
            vars(module)["TypeHelper"] = TypeHelper


def native_tool(name: str) -> Callable[..., Any]:
    """A function of the real package's native module, with which its tools quantize weights."""

    def call(*args: object, **kwargs: object) -> Any:
        if (module := _native_module()) is None:
            raise Unsupported(f"{name} can't be used: {NOT_INSTALLED}")
        return getattr(module, name)(*args, **kwargs)

    return call


@functools.cache
def _native_module() -> ModuleType | None:
    folders = [str(Path(folder, "capi")) for folder in real_package()]
    spec = PathFinder.find_spec("frit._compat.onnxruntime_pybind11_state", folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
