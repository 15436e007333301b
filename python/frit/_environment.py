"""What onnxruntime keeps for a whole process: its version, logger, seed and threads."""

import logging
import operator
from collections.abc import Callable

from . import _native
from ._errors import InvalidArgument

LOGGER = logging.getLogger("frit")

# The threads of the sessions whose options say `use_per_session_threads = False`. With 0, Frit chooses.
global_threads = 0


def get_version_string() -> str:
    """The release of onnxruntime whose interface Frit follows."""
    return _native.ONNXRUNTIME_VERSION


def get_build_info() -> str:
    """Frit's version, and that one."""
    return _native.BUILD_INFO


def set_seed(seed: int) -> None:
    """Makes random operators repeatable in the sessions made from now on. The numbers are not onnxruntime's."""
    _native.set_seed(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Sets the threads of the sessions whose options say `use_per_session_threads = False`."""
    global global_threads
    if operator.index(intra_op_num_threads) < 0:
        raise InvalidArgument(f"the number of threads can't be {intra_op_num_threads}")
    global_threads = intra_op_num_threads


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the `frit` logger: 0 is verbose, 1 information, 2 warnings, 3 errors and 4 fatal errors."""
    if severity not in range(5):
        raise InvalidArgument(f"a severity is from 0 to 4, not {severity!r}")
    LOGGER.setLevel(logging.DEBUG + 10 * severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing, as Frit has no verbose levels."""


class _Callback(logging.Handler):
    def __init__(self, callback: Callable[[int, str, str, str, str], object]) -> None:
        super().__init__()
        self.callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        self.callback(record.levelno // 10 - 1, record.name, "", "", record.getMessage())


def set_default_logger_callback(
    callback: Callable[[int, str, str, str, str], object] | None, severity: int = 2
) -> None:
    """Has `callback(severity, category, logid, code_location, message)` hear the `frit` logger, until it is `None`."""
    if callback is not None:
        set_default_logger_severity(severity)
    for handler in [handler for handler in LOGGER.handlers if isinstance(handler, _Callback)]:
        LOGGER.removeHandler(handler)
    if callback is not None:
        LOGGER.addHandler(_Callback(callback))


def disable_telemetry_events() -> None:
    """Does nothing, as Frit has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing, as Frit has no telemetry."""
