"""A compiled model, with the interface of onnxruntime's `InferenceSession`."""

import copy
import operator
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from numpy.typing import DTypeLike

from . import _native
from ._binding import IOBinding
from ._devices import CPU, ProviderOptions, Providers, provider_pairs
from ._errors import InvalidArgument, lacking
from ._model import ModelLike, ModelMetadata, NodeArg, Port, load
from ._native import DeviceArray
from ._options import RunOptions, SessionOptions
from ._values import DLPACK_CUDA, OrtValue, Value, convert, moved, on_host

Precision: TypeAlias = Literal["f32", "tf32", "bf16", "f16"]
T = TypeVar("T")

# What onnxruntime takes by keyword to tune parts that Frit does not have.
IGNORED_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession:
    """A model that is compiled for a device. Any number of threads may run it at once, and it can be pickled.

    Args:
        path_or_bytes: An ONNX file or its bytes, a SAM 3 folder, or `hf:OWNER/REPO[/FILE]` from the Hugging Face hub.
        sess_options: The thread count, whether to fuse, and the like.
        providers: The first of these whose device opens is used, with a warning for each one before it.
        provider_options: A dict for each provider, unless they are given as pairs.
        device: `cpu`, `cuda[:N]`, `wgpu[:N]` or `reference`, in place of `providers`.
        precision: The least that is allowed. By default, the model's own types.
        threads: The CPU threads of one run. By default, the cores that the process may use.
        memory_limit: The most that the weights and one run may take, in bytes or as a text such as `2GiB`.
    """

    def __init__(
        self,
        path_or_bytes: ModelLike,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        device: str | None = None,
        precision: Precision | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        if unknown := kwargs.keys() - IGNORED_KEYWORDS:
            raise TypeError(f"InferenceSession has no argument {min(unknown)!r}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a frit.SessionOptions, not {type(sess_options)}")
        if device is not None and providers:
            raise InvalidArgument("give device or providers, not both")
        self._options = copy.deepcopy(sess_options) or SessionOptions()
        self._settings: dict[str, Any] = self._options._settings() | {
            "precision": precision,
            "memory_limit": memory_limit,
        }
        if threads is None:
            threads = self._settings["threads"] or None
        for name, count in (("threads", threads), ("memory_limit", memory_limit)):
            if not isinstance(count, str | None) and not 0 < operator.index(count) < 1 << 64:
                raise InvalidArgument(f"{name} must be a positive number, not {count}")
        self._settings["threads"] = threads or 0
        self._model, source = load(path_or_bytes, self._settings)
        self._path = source.absolute() if isinstance(source, Path) else None
        # Packages read these two, although onnxruntime calls them private.
        self._model_path = os.fspath(source) if isinstance(source, Path) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._inputs = [Port(*port) for port in self._model.inputs()]
        self._overridable = [Port(*port) for port in self._model.overridable_inputs()]
        self._ports = {port.name: port for port in self._inputs + self._overridable}
        # Whether arrays need no look from Python before a run.
        self._takes_arrays = not any(port.is_sequence or port.key for port in self._inputs)
        self._adopt(*(self._place(providers, provider_options) if device is None else self._model.compile(device, {})))

    def _place(self, providers: Providers | None, options: ProviderOptions | None) -> tuple[_native.Program, list[str]]:
        pairs = provider_pairs(providers, options) if providers else self._options._providers
        return self._model.compile_on_first(pairs)

    def _adopt(self, program: _native.Program, remarks: list[str]) -> None:
        self._program, self._device = program, program.device()
        self._outputs = [Port(*port) for port in program.outputs()]
        for remark in remarks:
            warnings.warn(remark, stacklevel=3)

    @property
    def device(self) -> str:
        """Where it runs, such as `cpu` or `cuda:0`."""
        return self._device

    @property
    def threads(self) -> int:
        """The CPU threads of one run."""
        return self._program.threads()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Computes the named outputs, or all of them.

        An input is an array of the declared type, a tensor with `__dlpack__`, an `OrtValue`, or numbers and lists of
        them. No thread may write it during the run. An output is a new NumPy array, a list of those for a sequence, or
        `None` for an empty optional. If an input is another framework's CUDA tensor, the outputs stay on the GPU as
        `OrtValue`s. Strings are arrays of `str` objects, and a map is a dict.
        """
        positions = self._positions(output_names) if output_names else None
        outputs: list[Any] | None = None
        if self._takes_arrays and run_options is None:
            outputs = self._program.run_dense(input_feed, None)
        if outputs is not None:
            return outputs if positions is None else [outputs[position] for position in positions]
        values = self._compute(input_feed, run_options)
        chosen = values if positions is None else [values[position] for position in positions]
        if not any(isinstance(value, DeviceArray) for value in chosen):
            return chosen
        stays = any(_is_foreign_cuda(value) for value in input_feed.values())
        return [OrtValue._of(value) if stays else OrtValue._of(value).numpy() for value in chosen]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the outputs are `OrtValue`s. They stay on the GPU if any input is there."""
        positions = self._positions(output_names) if output_names else range(len(self._outputs))
        values = self._compute(input_dict_ort_values, run_options)
        return [OrtValue._of(values[position]) for position in positions]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], T, str], object],
        user_data: T,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, and then calls `callback(outputs, user_data, error)`. The error is empty on success."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, error = self.run(output_names, feed, run_options), ""
            except Exception as failure:  # noqa: BLE001 (the callback gets it)
                outputs, error = [], str(failure)
            callback(outputs, user_data, error)

        threading.Thread(target=work, name="frit-run").start()

    def io_binding(self) -> IOBinding:
        """An empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Computes the bound outputs from the bound inputs."""
        if iobinding._session is not self:
            raise InvalidArgument("the binding belongs to another session")
        iobinding._run(run_options)

    def _input(self, name: str) -> Port:
        if name not in self._ports:
            self._program.check_input(str(name))
        return self._ports[name]

    def _positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list, such as [{names!r}]")
        return self._program.output_positions(list(names))

    def _compute(self, feed: Mapping[str, Any], options: RunOptions | None, on_device: bool = False) -> list[Value]:
        """Every output: on the GPU if any input is there, or if that is asked for and the session runs on one."""
        if not isinstance(feed, Mapping):
            raise TypeError(f"the inputs must be a dict by name, not {type(feed).__name__}")
        if not isinstance(options, RunOptions | None):
            raise TypeError(f"run_options must be a frit.RunOptions, not {type(options)}")
        converted = {name: convert(value, self._input(name)) for name, value in feed.items() if value is not None}
        values = {name: value for name, value in converted.items() if value is not None}
        program, native = self._program, options._native if options else None
        for name, value in values.items():
            if isinstance(value, DeviceArray):
                on_device = True
                if value.device != self.device:
                    raise InvalidArgument(f"input {name!r} is on {value.device}, but the session is on {self.device}")

        arrays = {name: value for name, value in values.items() if not isinstance(value, list | tuple)}
        only_tensors = len(arrays) == len(values)
        outputs: list[Value] | None = None
        if on_device and only_tensors and self._can_keep_outputs():
            for name, array in arrays.items():
                if not isinstance(array, DeviceArray) and program.takes_as_scalar(name, list(array.shape)):
                    arrays[name] = array.reshape(())
            on_gpu = [(name, moved(array, self.device)) for name, array in arrays.items()]
            outputs = list(program.run_on_device(on_gpu, native))
        else:
            values |= {name: on_host(array) for name, array in arrays.items()}
            outputs = program.run_dense(values, native) if only_tensors else None
        return program.run(values, native) if outputs is None else outputs

    def _can_keep_outputs(self) -> bool:
        is_on_gpu = self.device not in ("cpu", "reference")
        takes_objects = any(port.key or port.element == "object" for port in self._inputs)
        return is_on_gpu and not takes_objects and self._program.gives_only_numbers()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default."""
        return [port.describe(self._options._lengths) for port in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, with the shapes that the model declares or Frit infers."""
        return [port.describe(self._options._lengths) for port in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, which a run may replace."""
        return [port.describe(self._options._lengths) for port in self._overridable]

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says about itself."""
        return ModelMetadata(**self._model.metadata())

    def get_session_options(self) -> SessionOptions:
        """A copy of the options that it was made with."""
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        """The provider that it runs on, and then the CPU's, which takes any step that a GPU has no kernel for."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each of those."""
        (provider, given), (_, _, number) = self._program.provider(), self.device.partition(":")
        options = {provider: given | ({"device_id": number} if number else {})}
        options.setdefault(CPU, {})
        return options

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Compiles the model again, for other providers."""
        self._adopt(*self._place(providers, provider_options))

    # Packages read these too.
    _providers = property(get_providers)
    _provider_options = property(get_provider_options)
    _sess_options = property(get_session_options)
    _inputs_meta = property(get_inputs)
    _outputs_meta = property(get_outputs)
    _model_meta = property(get_modelmeta)

    def end_profiling(self) -> str:
        """Writes the Chrome trace that `enable_profiling` asked for, and gives its path. Without one, that is empty."""
        return os.fspath(self._program.end_profiling() or "")

    def get_profiling_start_time_ns(self) -> int:
        """When that trace begins, in nanoseconds since 1970."""
        return self._program.profiling_start()

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """As `OrtValue.ortvalue_from_shape_and_type`."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def enable_fallback(self) -> None:
        """Does nothing, as a run that fails is never repeated on another device."""

    def disable_fallback(self) -> None:
        """Does nothing, as a run that fails is never repeated on another device."""

    get_input_epdevices = get_input_memory_infos = get_output_memory_infos = lacking("fixed devices for values")
    get_provider_graph_assignment_info = lacking("partitioning among providers: see `frit explain`")
    get_tuning_results = set_tuning_results = lacking("tuning results to pass on: it keeps them in its kernel cache")
    release_captured_graph = lacking("captured graphs that a caller manages")
    run_with_ortvaluevector = lacking("vectors of values: use `run_with_ort_values`")
    set_ep_dynamic_options = lacking("provider options that change after loading")

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_model", "_program")}
        # An ONNX model travels whole, as its files may have changed since, or be on another machine.
        source, external = self._model.files() or (self._path, {})
        # A copy writes over no file of the original's.
        settings = self._settings | {"files": external | self._options._files, "optimized_model_path": None}
        placed = {"_source": source, "_placement": self._program.provider()[1]}
        return state | placed | {"_settings": settings, "_model_bytes": self._model_bytes and source}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in ("_source", "_placement")})
        self._model, _ = load(state["_source"], self._settings)
        self._program, _ = self._model.compile(self._device, state["_placement"])

    def __repr__(self) -> str:
        return f"<InferenceSession from {_names(self._inputs)} to {_names(self._outputs)} on {self.device}>"


def _names(ports: list[Port]) -> str:
    shown = 12
    names = ", ".join(repr(port.name) for port in ports[:shown]) or "none"
    return names if len(ports) <= shown else f"{names} and {len(ports) - shown} more"


def _is_foreign_cuda(value: Any) -> bool:
    is_foreign = hasattr(value, "__dlpack_device__") and not isinstance(value, OrtValue)
    return is_foreign and value.__dlpack_device__()[0] == DLPACK_CUDA
