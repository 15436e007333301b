"""In onnxruntime, another name for its native module."""

from frit._compat import names as _names

globals().update(_names.NATIVE_MODULE)
