"""Inputs and outputs that are named ahead of a run, and may stay on a GPU."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._devices import device_name
from ._errors import InvalidArgument, lacking
from ._native import DeviceArray
from ._options import RunOptions
from ._types import element_name, numpy_type
from ._values import Array, OrtValue, Value, assign, device_of, moved, on_host

if TYPE_CHECKING:
    from ._session import InferenceSession


def _at(address: int, device: str, element_type: DTypeLike | int, shape: Sequence[int]) -> Array:
    element = element_name(element_type)
    if min(shape, default=0) < 0 or (not address and 0 not in shape):
        raise InvalidArgument(f"no tensor of shape {list(shape)} lies at address {address}")
    if device != "cpu":
        return DeviceArray.at_address(device, address, element, list(shape))
    dtype = numpy_type(element)
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`.

    Memory that is bound by its address must stay alive, and hold what it is said to, for as long as it is bound.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # For each output, the memory that it goes into, or the device that it is wanted on.
        self._targets: dict[str, Array | str] = {}
        self._outputs: list[Value] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        """Has runs read this array as it is at the time."""
        self._inputs[self._session._input(name).name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Has runs read this value as it is at the time."""
        self._inputs[self._session._input(name).name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int | None,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Has runs read the row-major tensor at an address."""
        array = _at(buffer_ptr, device_name(device_type, device_id or 0), element_type, shape)
        self.bind_ortvalue_input(name, OrtValue._of(array))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int | None = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Has runs put an output on a device: in new memory each time, or else at an address."""
        self._session._positions([name])
        device = device_name(device_type, device_id or 0)
        if buffer_ptr is None:
            self._targets[name] = device
        elif element_type is None or shape is None:
            raise InvalidArgument("an output that is bound to an address needs its element_type and shape")
        else:
            self._targets[name] = _at(buffer_ptr, device, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Has runs overwrite this value with an output."""
        self._session._positions([name])
        self._targets[name] = ortvalue._array

    def synchronize_inputs(self) -> None:
        """Does nothing, as a run waits for every stream before it reads memory that another framework has."""

    def synchronize_outputs(self) -> None:
        """Does nothing, as a run returns only once its outputs are written."""

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order that they were bound."""
        return [OrtValue._of(value) for value in self._outputs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the last run's outputs, in the order that they were bound."""
        return [value.copy() if isinstance(value, np.ndarray) else _fetched(value) for value in self._outputs]

    def clear_binding_inputs(self) -> None:
        """Forgets every input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets every output."""
        self._targets.clear()
        self._outputs = []

    get_outputs_as_ortvaluevector = lacking("vectors of values: use `get_outputs`")

    def _run(self, options: RunOptions | None) -> None:
        if not self._targets:
            raise InvalidArgument("no output is bound")
        places = [target if isinstance(target, str) else device_of(target) for target in self._targets.values()]
        values = self._session._compute(self._inputs, options, on_device=any(place != "cpu" for place in places))
        outputs = [values[position] for position in self._session._positions(list(self._targets))]
        for index, (name, target) in enumerate(self._targets.items()):
            value = outputs[index]
            try:
                if value is None or isinstance(value, list | tuple):
                    if places[index] != "cpu" or not isinstance(target, str):
                        raise InvalidArgument("it is not a tensor, so it can only be bound to new memory on the CPU")
                elif isinstance(target, str):
                    outputs[index] = moved(value, target)
                else:
                    assign(target, value)
                    outputs[index] = target
            except InvalidArgument as error:
                raise InvalidArgument(f"output {name!r}: {error}") from None
        self._outputs = outputs


def _fetched(value: Value) -> Value:
    return on_host(value) if isinstance(value, DeviceArray) else value
