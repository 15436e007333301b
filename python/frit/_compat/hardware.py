"""onnxruntime's descriptions of devices and their memory. Frit manages its own, so they only carry their fields."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, Self

from .._devices import CUDA, device_name, get_available_providers
from .._errors import InvalidArgument
from .._values import OrtValue

__all__ = [
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "get_ep_devices",
]


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfoDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtHardwareDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtDeviceVendorId(enum.IntEnum):
    """PCI's numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclasses.dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> Self:
        return cls(name, allocator_type, device_id, OrtMemType.DEFAULT, device_mem_type, vendor_id)


class OrtArenaCfg:
    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: Any) -> None:
        """Takes a dict, or the first four fields."""
        fields = ("max_mem", "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk")
        vars(self).update(settings[0] if len(settings) == 1 else zip(fields, settings, strict=True))


@dataclasses.dataclass(frozen=True)
class OrtDevice:
    _name: str

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        return cls(device_name(ort_device_name, device_id))

    def device_id(self) -> int:
        return int(self._name.partition(":")[2] or 0)

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType.CPU if self._name == "cpu" else OrtMemoryInfoDeviceType.GPU

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NVIDIA if self._name.startswith("cuda") else OrtDeviceVendorId.NONE

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT


@dataclasses.dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str
    device: OrtHardwareDevice
    ep_vendor: str = "Frit"
    ep_metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ep_options: Mapping[str, str] = dataclasses.field(default_factory=dict)


def get_ep_devices() -> list[OrtEpDevice]:
    """One for each available provider, the CPU's first."""
    cpu = OrtHardwareDevice(OrtHardwareDeviceType.CPU)
    gpu = OrtHardwareDevice(OrtHardwareDeviceType.GPU, "NVIDIA", OrtDeviceVendorId.NVIDIA)
    return [OrtEpDevice(name, gpu if name == CUDA else cpu) for name in reversed(get_available_providers())]


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None) -> None:
    """Does nothing, as each run plans its own arena."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, provider_options: Mapping[str, str], arena_cfg: OrtArenaCfg | None
) -> None:
    """Does nothing, as each run plans its own arena."""


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    """Overwrites each tensor of `dst` with that of `src`."""
    if len(src) != len(dst):
        raise InvalidArgument(f"{len(src)} tensors can't be copied to {len(dst)}")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)
