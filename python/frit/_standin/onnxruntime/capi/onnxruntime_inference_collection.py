"""In onnxruntime, the Python classes around its native module."""

from frit._compat import names as _names

globals().update(_names.INFERENCE_COLLECTION)
