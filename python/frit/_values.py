"""Tensors on any device, and what else a run accepts in their place."""

import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _native
from ._devices import device_name
from ._errors import InvalidArgument, lacking
from ._model import Port
from ._native import DeviceArray
from ._types import ONNX, element_name, numpy_type, tensor_type

Array: TypeAlias = NDArray[Any] | DeviceArray
Value: TypeAlias = Array | list[NDArray[Any]] | tuple[NDArray[Any], NDArray[Any]] | None

# From DLPack's `DLDeviceType`.
DLPACK_CPU, DLPACK_CUDA = 1, 2


def dense(value: ArrayLike, element: str | None = None) -> NDArray[Any]:
    """A row-major array in this machine's byte order. It is a copy only where that is needed."""
    array = np.asarray(value, numpy_type(element) if element else None)
    return np.asarray(array, numpy_type(element_name(array.dtype)), order="C")


def borrow(tensor: Any) -> Array:
    """The memory of another framework's tensor, through DLPack."""
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()
    kind, number = tensor.__dlpack_device__()
    if kind != DLPACK_CUDA:
        return _native.from_dlpack(tensor.__dlpack__())
    if hasattr(tensor, "contiguous"):
        tensor = tensor.contiguous()
    with _own_device(tensor, number):
        # The producer has this stream wait for whatever is still writing the tensor.
        return _native.from_dlpack(tensor.__dlpack__(stream=_native.cuda_stream(device_name("cuda", number))))


def _own_device(tensor: Any, number: int) -> contextlib.AbstractContextManager[Any]:
    """Makes a tensor's GPU the current one, as PyTorch lends tensors on no other."""
    torch = sys.modules.get("torch")
    return torch.cuda.device(number) if torch and isinstance(tensor, torch.Tensor) else contextlib.nullcontext()


def convert(value: Any, port: Port) -> Value:
    """What a caller gave for an input, in a form that the native module takes."""
    try:
        if isinstance(value, OrtValue):
            value = value._value
        if port.key and value is not None:
            return _map(value, port)
        if not port.is_sequence or value is None:
            return None if value is None else _tensor(value, port)
        if not isinstance(value, list | tuple):
            raise InvalidArgument(f"a list of arrays is needed, not {type(value).__name__}")
        return [on_host(_tensor(item._value if isinstance(item, OrtValue) else item, port)) for item in value]
    except (ValueError, TypeError, OverflowError, BufferError) as error:
        raise InvalidArgument(f"input {port.name!r}: {error}") from error


def _map(value: Any, port: Port) -> tuple[NDArray[Any], NDArray[Any]]:
    """The keys and the values of a dict, or of a list of dicts with the same keys."""
    maps = value if isinstance(value, list) else [value]
    if not all(isinstance(each, Mapping) for each in maps) or len(maps) != 1 and not port.is_sequence:
        raise InvalidArgument(f"{'a list of dicts' if port.is_sequence else 'one dict'} is needed")
    keys = list(maps[0]) if maps else []
    if not all(isinstance(key, str if port.key == "object" else int | np.integer) for key in keys):
        raise InvalidArgument(f"the keys must be {'str' if port.key == 'object' else 'int'}")
    if any(each.keys() != maps[0].keys() for each in maps):
        raise InvalidArgument("the dicts of a sequence must have the same keys")
    values = dense([[each[key] for key in keys] for each in maps], port.element).reshape(len(maps), len(keys))
    return dense(keys, port.key), values if port.is_sequence else values[0]


def _tensor(value: Any, port: Port) -> Array:
    if isinstance(value, np.generic) or not (hasattr(value, "__dlpack__") or hasattr(value, "__array__")):
        if isinstance(value, str | bytes) and port.element != "object":
            raise InvalidArgument("numbers are needed, not a string")
        # Numbers and lists have no type of their own, so they get the input's.
        value = value if isinstance(value, DeviceArray) else dense(value, port.element)
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        value = borrow(value)
    if isinstance(value, DeviceArray):
        return value
    array = dense(value)
    if array.dtype == object and port.element != "object":
        raise InvalidArgument(f"an array of {port.element} is needed, not one of strings or other objects")
    return array


def on_host(array: Array) -> NDArray[Any]:
    """The array itself, or a copy of one that is on a GPU."""
    return array.download() if isinstance(array, DeviceArray) else array


def device_of(value: Value) -> str:
    return value.device if isinstance(value, DeviceArray) else "cpu"


def moved(array: Array, device: str) -> Array:
    """The array itself if it is on `device`, and otherwise a copy there."""
    if device_of(array) == device:
        return array
    return on_host(array) if device == "cpu" else DeviceArray.upload(device, dense(on_host(array)))


def assign(target: Array, source: Array) -> None:
    """Overwrites `target` with `source`, which must have the same type and shape."""
    has, gets = (f"{_element(array)}{list(array.shape)}" for array in (target, source))
    if has != gets:
        raise InvalidArgument(f"a tensor of {gets} does not fit the place of one of {has}")
    if isinstance(target, DeviceArray):
        target.assign(source if device_of(source) == target.device else dense(on_host(source)))
    else:
        np.copyto(target, on_host(source))


def _element(array: Array) -> str:
    return array.dtype if isinstance(array, DeviceArray) else array.dtype.name


class OrtValue:
    """A tensor on the host or a GPU. `torch.from_dlpack` shares its memory, and `numpy` fetches its elements."""

    __slots__ = ("_value",)
    _value: Value

    @classmethod
    def _of(cls, value: Value) -> Self:
        wrapped = cls.__new__(cls)
        wrapped._value = value
        return wrapped

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: ArrayLike, /, device_type: str = "cpu", device_id: int = 0) -> Self:
        """A row-major array itself on the CPU, or a copy of it on `cuda` or `webgpu`."""
        return cls._of(moved(dense(numpy_obj), device_name(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> Self:
        """The same memory, as elements of a type that NumPy lacks and that have the same size."""
        array, dtype = dense(data), numpy_type(element_name(onnx_element_type))
        if dtype.itemsize != array.itemsize or dtype.hasobject or array.dtype.hasobject:
            raise InvalidArgument(f"elements of {array.dtype} can't be taken for ones of {dtype}")
        return cls._of(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        """A tensor of zeros. The type is NumPy's, or ONNX's number for one."""
        return cls.ortvalue_from_numpy(np.zeros(shape, numpy_type(element_name(element_type))), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Shares the memory of another framework's tensor, if that is row-major."""
        array = borrow(data) if hasattr(data, "__dlpack__") else _native.from_dlpack(data)
        return cls._of(array if isinstance(array, DeviceArray) else dense(array))

    @property
    def _array(self) -> Array:
        if self._value is None or isinstance(self._value, list | tuple):
            raise InvalidArgument("the value is not a tensor")
        return self._value

    def numpy(self) -> NDArray[Any]:
        """Its elements, which are copied if they are on a GPU."""
        return on_host(self._array)

    def update_inplace(self, data: "ArrayLike | OrtValue") -> None:
        """Overwrites its elements with others of the same type and shape."""
        assign(self._array, data._array if isinstance(data, OrtValue) else dense(data))

    def shape(self) -> list[int]:
        """The length of each axis."""
        return list(self._array.shape)

    def data_type(self) -> str:
        """Its type, such as `tensor(float)`."""
        if isinstance(self._value, list):
            return f"seq({tensor_type(_element(self._value[0]) if self._value else None)})"
        return tensor_type(_element(self._array))

    def element_type(self) -> int:
        """ONNX's number for the type of its elements."""
        return ONNX[_element(self._array)][1]

    def device_name(self) -> str:
        """`cpu`, `cuda` or `webgpu`."""
        return device_of(self._value).partition(":")[0].replace("wgpu", "webgpu")

    def data_ptr(self) -> int:
        """The address of its first element, on the CPU or on CUDA."""
        array = self._array
        return array.address() if isinstance(array, DeviceArray) else array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """The memory that its elements take."""
        return math.prod(self.shape()) * numpy_type(_element(self._array)).itemsize

    def is_sparse_tensor(self) -> bool:
        """Never, as Frit has no such values."""
        return False

    def has_value(self) -> bool:
        """Whether it is anything but an empty optional."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """Whether it is a tensor."""
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        """Whether it is a sequence of tensors."""
        return isinstance(self._value, list)

    as_sparse_tensor = ort_value_from_sparse_tensor = lacking("sparse tensors")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and isinstance(self._value, DeviceArray):
            raise InvalidArgument("a tensor on a GPU can't become a NumPy array without a copy")
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, number = device_of(self._array).partition(":")
        if kind == "wgpu":
            raise BufferError("DLPack can't pass a tensor on a WebGPU device")
        return (DLPACK_CPU, 0) if kind == "cpu" else (DLPACK_CUDA, int(number))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        array, device = self._array, self.__dlpack_device__()
        if copy or dl_device not in (None, device):
            raise BufferError("Frit passes a tensor only where it is, without a copy")
        # The consumer's stream need not wait, as Frit has written a tensor by the time that it gives it out.
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise BufferError("a read-only array can't be passed through DLPack")
        return _native.to_dlpack(array)

    def __repr__(self) -> str:
        if not self.is_tensor():
            return f"OrtValue({self._value!r})"
        return f"OrtValue({_element(self._array)}{self.shape()} on {device_of(self._value)})"
