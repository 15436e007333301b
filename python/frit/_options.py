"""The options of sessions and runs, as onnxruntime has them."""

import dataclasses
import enum
import logging
from collections.abc import Sequence

from . import _native
from ._errors import InvalidArgument


class GraphOptimizationLevel(enum.IntEnum):
    """`ORT_DISABLE_ALL` turns fusion off. The others are all the same to Frit."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """It has no effect: Frit schedules a model itself."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """It has no effect: Frit schedules a model itself."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclasses.dataclass(slots=True, kw_only=True)
class SessionOptions:
    """How a session is made. The first two fields have an effect, and the rest tune parts that Frit does not have."""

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
    _files: dict[str, bytes] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """An entry that was added."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        """Has `get_inputs` and `get_outputs` show this length for a named axis. Runs may still have any."""
        self._lengths[name] = length

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes | bytearray | memoryview], lengths: Sequence[int]
    ) -> None:
        """Supplies the model's external data files, by the names that it gives them."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(buffer)[:length]


class RunOptions:
    """Options that any number of runs may share."""

    __slots__ = (
        "_entries",
        "_stop",
        "log_severity_level",
        "log_verbosity_level",
        "logid",
        "only_execute_path_to_fetches",
    )

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._stop = _native.Flag()

    @property
    def terminate(self) -> bool:
        """While it is set, from any thread, the runs with these options raise `Fail`."""
        return self._stop.get()

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.set(bool(value))

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry. Only `memory.enable_memory_arena_shrinkage` has an effect: a run then frees its arena."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """An entry that was added."""
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"there is no configuration entry {key!r}")
    return entries[key]


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the `frit` logger: 0 is verbose, 1 information, 2 warnings, 3 errors and 4 fatal errors."""
    if severity not in range(5):
        raise InvalidArgument(f"a severity is from 0 to 4, not {severity!r}")
    logging.getLogger("frit").setLevel(logging.DEBUG + 10 * severity)


def disable_telemetry_events() -> None:
    """Does nothing, as Frit has no telemetry."""
