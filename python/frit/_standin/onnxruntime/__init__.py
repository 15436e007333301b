"""Frit, under onnxruntime's name. `frit._replace` puts this package on the search path."""

import importlib.util as _util
import pathlib as _pathlib
import sys as _sys

if _util.find_spec("frit") is None:
    # This is a child process, whose parent found Frit on a path of its own.
    _sys.path.append(str(_pathlib.Path(__file__).parents[3]))

from frit._compat import names as _names
from frit._compat import tools as _tools

from . import capi as capi
from .capi import onnxruntime_validation as onnxruntime_validation

globals().update(_names.PACKAGE)
_tools.offer(__path__)
