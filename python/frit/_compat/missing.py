"""The names of onnxruntime's that Frit has nothing behind. They can be imported, and say so when they are used."""

from typing import Any, NoReturn

from .._errors import Unsupported, lacking

PLUGINS = "execution provider plug-ins"

# For each class, what Frit would need.
CLASSES = {
    "AdapterFormat": "LoRA adapters",
    "LoraAdapter": "LoRA adapters",
    "ModelCompiler": "EPContext models",
    "ModelPackage": "model packages",
    "ModelPackageComponentContext": "model packages",
    "ModelPackageContext": "model packages",
    "ModelPackageOptions": "model packages",
    "ModelPackageWriteMode": "model packages",
    "OrtCompileApiFlags": "EPContext models",
    "OrtEpAssignedNode": "partitioning among providers",
    "OrtEpAssignedSubgraph": "partitioning among providers",
    "OrtEpContextData": "EPContext models",
    "OrtEpContextDataBuffer": "EPContext models",
    "OrtExternalInitializerInfo": "EPContext models",
    "OrtSparseFormat": "sparse tensors",
    "OrtSyncStream": "streams that a caller can use",
    "OrtValueVector": "vectors of values: pass a dict",
    "SparseTensor": "sparse tensors",
}


class Placeholder(type):
    """A class that can be named, derived from and asked for members, as a module does while it is imported.

    Calling it, or one of its members, raises `Unsupported`.
    """

    _reason: str

    def __getattr__(cls, name: str) -> "Placeholder":
        if name.startswith("_"):
            raise AttributeError(name)
        member = placeholder(f"{cls.__name__}.{name}", cls._reason)
        # An enum's member must be the same object each time.
        setattr(cls, name, member)
        return member

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise Unsupported(f"{cls.__name__} can't be used: {cls._reason}")

    __getitem__ = __iter__ = __call__


def placeholder(name: str, reason: str) -> Placeholder:
    return Placeholder(name, (), {"_reason": reason})


NAMES: dict[str, Any] = {name: placeholder(name, f"Frit has no {what}") for name, what in CLASSES.items()} | {
    "register_execution_provider_library": lacking(PLUGINS),
    "unregister_execution_provider_library": lacking(PLUGINS),
}
