"""Puts Frit in the place of the onnxruntime package.

The folder `_standin` holds a package of that name, with the metadata of an installed one. At the front of the module
search path, it serves `import`, `importlib.util.find_spec` and `importlib.metadata` alike, and `PYTHONPATH` takes it
to child processes.
"""

import importlib
import os
import sys
from pathlib import Path

from ._errors import Fail

STANDIN = str(Path(__file__).resolve().with_name("_standin"))


def replace_onnxruntime() -> None:
    """Has every later `import onnxruntime` get Frit, in this process and in the ones that it starts.

    Call it before importing anything that imports onnxruntime.
    """
    if sys.modules.get("onnxruntime") is not None and not is_replaced():
        raise Fail(
            "onnxruntime has been imported already: call frit.replace_onnxruntime() on the program's first line, "
            "or start it with `python -m frit.as_onnxruntime`"
        )
    replace_in_children()
    sys.path[:] = [STANDIN, *(entry for entry in sys.path if entry != STANDIN)]
    # From here on, no change to the search path can bring the real package back.
    importlib.import_module("onnxruntime")


def is_replaced() -> bool:
    """Whether this process has imported the stand-in."""
    return (getattr(sys.modules.get("onnxruntime"), "__file__", None) or "").startswith(STANDIN)


def replace_in_children() -> None:
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([STANDIN, *(entry for entry in inherited if entry != STANDIN)])
