"""The `frit` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's handler would wait for the command to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a folder called `frit` in the working directory from standing in for the package.
    return _native.command(sys.argv[1:], sys.executable, ["-P", "-m", "frit"])


if __name__ == "__main__":
    sys.exit(main())
