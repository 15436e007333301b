"""Runs a program whose every `import onnxruntime` gets Frit.

usage: python -m frit.as_onnxruntime SCRIPT [ARGS]
       python -m frit.as_onnxruntime -m MODULE [ARGS]
"""

import os
import subprocess
import sys

from ._replace import replace_in_children

__all__: list[str] = []


def _main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, end="", file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    if sys.flags.ignore_environment or (arguments[0].startswith("-") and arguments[0][:2] not in ("-m", "-c", "-")):
        print("frit.as_onnxruntime: Python's own options go before -m, and -E and -I would undo it", file=sys.stderr)
        return 2
    replace_in_children()
    # A new interpreter gives the program the `__main__`, `sys.argv` and `sys.path` that it would have had.
    own = sys.orig_argv[1 : -len(arguments)]
    command = [sys.executable, *_without_module(own), *arguments]
    if os.name == "posix":
        os.execv(sys.executable, command)
    return subprocess.call(command)


def _without_module(options: list[str]) -> list[str]:
    """The interpreter's options, from words that end in `-m MODULE`, `-um MODULE` or `-mMODULE`."""
    *before, last = options
    if not last.startswith("-"):
        *before, last = before
    flags = last.partition("m")[0]
    return before if flags == "-" else [*before, flags]


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
