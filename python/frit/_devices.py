"""Frit's devices, and the execution providers that stand for them."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from . import _native
from ._errors import EPFail, InvalidArgument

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
    return [CUDA, CPU] if _has_cuda() else [CPU]


def get_device() -> str:
    """`GPU` if this machine can use CUDA, and otherwise `CPU`."""
    return "GPU" if _has_cuda() else "CPU"


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Does nothing, as Frit finds the libraries of NVIDIA's Python packages itself."""


_has_cuda = functools.cache(_native.has_cuda)


def device_name(kind: str, number: int) -> str:
    """Frit's name for what onnxruntime calls a device type and id."""
    kind = {"webgpu": "wgpu", "gpu": "cuda"}.get(kind.lower(), kind.lower())
    if kind not in KINDS.values():
        raise InvalidArgument(f"device type {kind!r} is not cpu, cuda or webgpu")
    return kind if kind == "cpu" else f"{kind}:{number}"


@dataclasses.dataclass(frozen=True)
class Placement:
    """A device, with the options of the provider that named it."""

    device: str
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def provider(self) -> str:
        return next((provider for provider, kind in KINDS.items() if self.device.startswith(kind)), CPU)

    @property
    def precision(self) -> str | None:
        return "tf32" if self.provider == CUDA and self.options.get("use_tf32", "").lower() in ("1", "true") else None

    def number(self, option: str) -> int | None:
        text = self.options.get(option)
        if text is not None and not text.isdecimal():
            raise InvalidArgument(f"the provider option {option} must be a whole number, not {text!r}")
        return None if text is None else int(text)


def compile_on_first(
    compile_for: Callable[[Placement], _native.Program],
    providers: Providers | None,
    provider_options: ProviderOptions | None,
) -> tuple[Placement, _native.Program]:
    """Compiles for the first provider whose device opens, and warns of each that it passes over."""
    passed_over: list[str] = []
    for provider, options in _pairs(providers or [CPU], provider_options if providers else None):
        if provider not in KINDS:
            passed_over.append(f"{provider}: Frit has only {', '.join(KINDS)}")
            continue
        placement = Placement(KINDS[provider], {str(key): str(value) for key, value in options.items()})
        placement = Placement(device_name(placement.device, placement.number("device_id") or 0), placement.options)
        try:
            program = compile_for(placement)
        except EPFail as error:
            passed_over.append(f"{provider}: {error}")
            continue
        for reason in passed_over:
            warnings.warn(f"using {provider} in place of {reason}", stacklevel=4)
        return placement, program
    raise EPFail(f"none of the providers can be used: {'; '.join(passed_over)}")


def _pairs(providers: Providers, options: ProviderOptions | None) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        raise InvalidArgument(f"providers must be a list, such as [{providers!r}]")
    if options is not None and len(options) != len(providers):
        raise InvalidArgument("providers and provider_options must have the same length")
    entries: Sequence[Any] = providers if options is None else list(zip(providers, options, strict=True))
    pairs: list[tuple[str, Mapping[str, Any]]] = []
    for entry in entries:
        match entry:
            case str():
                pairs.append((entry, {}))
            case (str(name), Mapping() as own):
                pairs.append((name, dict(own)))
            case _:
                raise InvalidArgument(f"a provider is a name, or a name with a dict of options, not {entry!r}")
    return pairs
