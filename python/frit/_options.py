"""The options of sessions and runs, as onnxruntime has them."""

import dataclasses
import enum
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from . import _environment, _native
from ._devices import provider_pairs
from ._errors import InvalidArgument, lacking
from ._replace import is_replaced
from ._values import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    """`ORT_DISABLE_ALL` turns fusion off. The others are all the same to Frit."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """`ORT_PARALLEL` gets a warning: Frit schedules a model itself."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """It has no effect: Frit schedules a model itself."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclasses.dataclass(slots=True, kw_only=True)
class SessionOptions:
    """How a session is made. One that Frit ignores, and that would change results or speed, gets a warning."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _lengths: dict[str, int] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _denoted_lengths: dict[str, int] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _providers: list[tuple[str, dict[str, str]]] = dataclasses.field(default_factory=list, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry. `session.model_external_initializers_file_folder_path` says where external data is."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """An entry that was added."""
        if key not in self._entries:
            raise InvalidArgument(f"there is no configuration entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        """Gives the axes of this name one length, which `get_inputs` and `get_outputs` then show.

        Where Frit has replaced onnxruntime, runs must have that length, as they must there. Otherwise they may have any.
        """
        self._lengths[name] = _length(length)

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int) -> None:
        """Gives the open axes with a denotation, such as `DATA_BATCH`, one length, which runs must then have."""
        self._denoted_lengths[denotation] = _length(length)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Has sessions take a copy of this tensor in place of the model's initializer."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """The same for several. The files that the model names for them need not exist."""
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes | bytearray | memoryview], lengths: Sequence[int]
    ) -> None:
        """Supplies the model's external data files, by the names that it gives them."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(buffer)[:length]

    def add_provider(self, provider: str, provider_options: Mapping[str, Any]) -> None:
        """Adds a provider for the sessions that are given none."""
        self._providers += provider_pairs([provider], [provider_options])

    def has_providers(self) -> bool:
        """Whether one was added."""
        return bool(self._providers)

    def add_provider_for_devices(self, ep_devices: Sequence[Any], provider_options: Mapping[str, Any]) -> None:
        """As `add_provider`, for some of what `get_ep_devices` gives."""
        for name in dict.fromkeys(device.ep_name for device in ep_devices):
            self.add_provider(name, provider_options)

    register_custom_ops_library = lacking("custom operator libraries")
    set_ep_context_data_read_func = clear_ep_context_data_read_func = lacking("EPContext models")
    set_load_cancellation_flag = lacking("flag that cancels loading; Ctrl-C does")
    set_provider_selection_policy = set_provider_selection_policy_delegate = lacking("policies: list the providers")

    def _settings(self) -> dict[str, Any]:
        """What the native module takes."""
        shared = 0 if self.use_per_session_threads else _environment.global_threads
        return {
            "threads": shared or self.intra_op_num_threads,
            "disables_optimization": self.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL,
            "is_parallel": self.execution_mode == ExecutionMode.ORT_PARALLEL,
            "is_deterministic": bool(self.use_deterministic_compute),
            "profile_prefix": self.profile_file_prefix if self.enable_profiling else None,
            "optimized_model_path": self.optimized_model_filepath or None,
            "entries": self._entries,
            "named_lengths": self._lengths if is_replaced() else {},
            "denoted_lengths": self._denoted_lengths,
            "files": self._files,
            "initializers": self._initializers,
        }


def _length(length: int) -> int:
    if not 0 <= operator.index(length) < 1 << 63:
        raise InvalidArgument(f"an axis can't have the length {length}")
    return length


class RunOptions:
    """Options that any number of runs may share."""

    __slots__ = ("_native", "log_severity_level", "log_verbosity_level", "logid", "only_execute_path_to_fetches")

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False
        self._native = _native.RunOptions()

    @property
    def terminate(self) -> bool:
        """While it is set, from any thread, the runs with these options raise `Fail`."""
        return self._native.terminate()

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._native.set_terminate(bool(value))

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry. Only `memory.enable_memory_arena_shrinkage` has an effect: a run then frees its arena."""
        self._native.set_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """An entry that was added."""
        return self._native.entry(key)

    add_active_adapter = lacking("LoRA adapters")
