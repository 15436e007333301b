"""Frit's devices, and the execution providers that stand for them."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from . import _native
from ._errors import InvalidArgument

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]]

CPU, CUDA, WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
KINDS = {CUDA: "cuda", WEBGPU: "wgpu", CPU: "cpu"}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.note_fork)


def devices() -> dict[str, str]:
    """What each of this machine's devices is, by the name that `InferenceSession` takes as `device`."""
    return dict(_native.devices())


def get_all_providers() -> list[str]:
    """The execution providers that Frit knows."""
    return list(KINDS)


def get_available_providers() -> list[str]:
    """The CPU, after CUDA if this machine can use that.

    WebGPU serves only where it is asked for by name, as its device may be a slow emulation.
    """
    return list(_available())


def get_device() -> str:
    """`GPU` if this machine can use CUDA, and otherwise `CPU`."""
    return "GPU" if CUDA in _available() else "CPU"


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Does nothing, as Frit finds the libraries of NVIDIA's Python packages itself."""


_available = functools.cache(_native.available_providers)


def device_name(kind: str, number: int) -> str:
    """Frit's name for what onnxruntime calls a device type and id."""
    kind = {"webgpu": "wgpu", "gpu": "cuda"}.get(kind.lower(), kind.lower())
    if kind not in KINDS.values():
        raise InvalidArgument(f"device type {kind!r} is not cpu, cuda or webgpu")
    return kind if kind == "cpu" else f"{kind}:{number}"


def provider_pairs(providers: Providers, options: ProviderOptions | None) -> list[tuple[str, dict[str, str]]]:
    """Each provider with its options, from any of the ways to give them."""
    if isinstance(providers, str):
        raise InvalidArgument(f"providers must be a list, such as [{providers!r}]")
    if options is not None and len(options) != len(providers):
        raise InvalidArgument("providers and provider_options must have the same length")
    entries: Sequence[Any] = providers if options is None else list(zip(providers, options, strict=True))
    pairs: list[tuple[str, dict[str, str]]] = []
    for entry in entries:
        match entry:
            case str():
                pairs.append((entry, {}))
            case (str(name), Mapping() as own):
                pairs.append((name, {str(key): str(value) for key, value in own.items()}))
            case _:
                raise InvalidArgument(f"a provider is a name, or a name with a dict of options, not {entry!r}")
    return pairs
