"""A compiled model, with the interface of onnxruntime's `InferenceSession`."""

import copy
import operator
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from . import _native
from ._binding import IOBinding
from ._devices import CPU, Placement, ProviderOptions, Providers, compile_on_first
from ._errors import InvalidArgument
from ._model import ModelLike, ModelMetadata, NodeArg, Port, load
from ._native import DeviceArray
from ._options import GraphOptimizationLevel, RunOptions, SessionOptions
from ._values import DLPACK_CUDA, OrtValue, Value, convert, moved, on_host

Precision: TypeAlias = Literal["f32", "tf32", "bf16", "f16"]
T = TypeVar("T")

SHRINK_ARENA = "memory.enable_memory_arena_shrinkage"

# What onnxruntime takes by keyword to tune parts that Frit does not have.
IGNORED_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession:
    """A model that is compiled for a device. Any number of threads may run it at once, and it can be pickled.

    Args:
        path_or_bytes: An ONNX file or its bytes, a SAM 3 folder, or `hf:OWNER/REPO[/FILE]` from the Hugging Face hub.
        sess_options: The thread count, and whether to fuse.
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
        if self._options.enable_profiling or self._options.optimized_model_filepath:
            warnings.warn("Frit writes no profile and no optimized model: use `frit explain --measure`", stacklevel=2)
        if threads is None:
            threads = self._options.intra_op_num_threads or None
        for name, count in (("threads", threads), ("memory_limit", memory_limit)):
            if not isinstance(count, str | None) and not 0 < operator.index(count) < 1 << 64:
                raise InvalidArgument(f"{name} must be a positive number, not {count}")
        self._precision, self._threads, self._memory_limit = precision, threads, memory_limit
        self._load(path_or_bytes, self._options._files)
        if device is None:
            self._place(providers, provider_options)
        else:
            self._program = self._compile(Placement(device))
            self._placement = Placement(self._program.device())

    def _load(self, source: ModelLike, external: dict[str, bytes]) -> None:
        self._model, self._path = load(source, external)
        self._inputs = [Port(*port) for port in self._model.inputs()]
        self._overridable = [Port(*port) for port in self._model.overridable_inputs()]
        self._outputs = [Port(*port) for port in self._model.outputs()]
        self._ports = {port.name: port for port in self._inputs + self._overridable}
        self._output_positions = {port.name: position for position, port in enumerate(self._outputs)}
        # Whether arrays need no look from Python before a run.
        self._takes_arrays = not any(port.shape == [] or port.is_sequence or port.key for port in self._inputs)

    def _compile(self, placement: Placement) -> _native.Program:
        return self._model.compile(
            placement.device,
            self._precision or placement.precision,
            self._threads,
            self._options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            self._memory_limit or placement.number("gpu_mem_limit") or None,
        )

    def _place(self, providers: Providers | None, provider_options: ProviderOptions | None) -> None:
        self._placement, self._program = compile_on_first(self._compile, providers, provider_options)

    @property
    def device(self) -> str:
        """Where it runs, such as `cpu` or `cuda:0`."""
        return self._placement.device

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
            raise InvalidArgument(f"the model has no input {name!r}; its inputs are {_names(self._inputs)}")
        return self._ports[name]

    def _positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list, such as [{names!r}]")
        try:
            return [self._output_positions[name] for name in names]
        except KeyError as unknown:
            raise InvalidArgument(
                f"the model has no output {unknown}; its outputs are {_names(self._outputs)}"
            ) from None

    def _compute(self, feed: Mapping[str, Any], options: RunOptions | None, on_device: bool = False) -> list[Value]:
        """Every output: on the GPU if any input is there, or if that is asked for and the session runs on one."""
        if not isinstance(feed, Mapping):
            raise TypeError(f"the inputs must be a dict by name, not {type(feed).__name__}")
        if not isinstance(options, RunOptions | None):
            raise TypeError(f"run_options must be a frit.RunOptions, not {type(options)}")
        converted = {name: convert(value, self._input(name)) for name, value in feed.items() if value is not None}
        values = {name: value for name, value in converted.items() if value is not None}
        program, stop = self._program, options._stop if options else None
        for name, value in values.items():
            if isinstance(value, DeviceArray):
                on_device = True
                if value.device != self.device:
                    raise InvalidArgument(f"input {name!r} is on {value.device}, but the session is on {self.device}")

        arrays = {name: value for name, value in values.items() if not isinstance(value, list | tuple)}
        only_tensors = len(arrays) == len(values)
        outputs: list[Value] | None = None
        if on_device and only_tensors and self._can_keep_outputs():
            outputs = list(program.run_on_device([(name, moved(a, self.device)) for name, a in arrays.items()], stop))
        else:
            values |= {name: on_host(array) for name, array in arrays.items()}
            outputs = program.run_dense(values, stop) if only_tensors else None
        if outputs is None:
            outputs = program.run(values, stop)
        if options and options._entries.get(SHRINK_ARENA):
            program.release_memory()
        return outputs

    def _can_keep_outputs(self) -> bool:
        is_on_gpu = self.device not in ("cpu", "reference")
        has_objects = any(port.key or port.element == "object" for port in self._inputs + self._outputs)
        return is_on_gpu and not has_objects and not any(port.is_sequence or port.is_optional for port in self._outputs)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default."""
        return [port.describe(self._options._lengths) for port in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, as the model declares them."""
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
        provider, (_, _, number) = self._placement.provider, self.device.partition(":")
        options = {provider: dict(self._placement.options) | ({"device_id": number} if number else {})}
        options.setdefault(CPU, {})
        return options

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Compiles the model again, for other providers."""
        self._place(providers, provider_options)

    def disable_fallback(self) -> None:
        """Does nothing, as a run that fails is never repeated on another device."""

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_model", "_program")}
        # An ONNX model travels whole, as its files may have changed since, or be on another machine.
        contents, external = self._model.files() or (self._path, {})
        return state | {"_source": contents, "_external": external | self._options._files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in ("_source", "_external")})
        self._load(state["_source"], state.get("_external", self._options._files))
        self._program = self._compile(self._placement)

    def __repr__(self) -> str:
        return f"<InferenceSession from {_names(self._inputs)} to {_names(self._outputs)} on {self.device}>"


def _names(ports: list[Port]) -> str:
    shown = 12
    names = ", ".join(repr(port.name) for port in ports[:shown]) or "none"
    return names if len(ports) <= shown else f"{names} and {len(ports) - shown} more"


def _is_foreign_cuda(value: Any) -> bool:
    is_foreign = hasattr(value, "__dlpack_device__") and not isinstance(value, OrtValue)
    return is_foreign and value.__dlpack_device__()[0] == DLPACK_CUDA
