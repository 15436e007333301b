"""PyTorch modules, compiled through `torch.onnx`. PyTorch is imported only when one is."""

import dataclasses
import itertools
import tempfile
import threading
import warnings
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from ._errors import InvalidArgument, Unsupported
from ._options import SessionOptions
from ._session import InferenceSession, Precision

# How many exports a module keeps. Each has its own copy of the weights.
EXPORTS = 8


@dataclasses.dataclass(frozen=True)
class _Export:
    session: InferenceSession
    # For each leaf of the arguments, the model's input, unless it is no tensor.
    inputs: list[str | None]
    # For each leaf of the result, the position of the model's output, unless it is None.
    outputs: list[int | None]
    result_structure: Any


class CompiledModule:
    """What `frit.compile` gives. It is called as the module is, and returns the same structure, with no gradients."""

    def __init__(self, module: Any, dynamic_shapes: Any, settings: Mapping[str, Any]) -> None:
        self._module, self._dynamic_shapes, self._settings = module, dynamic_shapes, dict(settings)
        self._exports: dict[Hashable, _Export] = {}

    @property
    def session(self) -> InferenceSession:
        """The session of the latest export."""
        return next(reversed(self._exports.values())).session

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        import torch
        from torch.utils import _pytree as pytree

        leaves, export = self._find(args, kwargs)
        feed = {name: leaf for name, leaf in zip(export.inputs, leaves, strict=True) if name is not None}
        values = export.session.run_with_ort_values(None, feed)
        home = _home(leaves)
        results = [None if at is None else torch.from_dlpack(values[at]).to(home) for at in export.outputs]
        return pytree.tree_unflatten(results, export.result_structure)

    def _find(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[list[Any], _Export]:
        """The arguments' leaves, and the export that serves them."""
        import torch
        from torch.utils import _pytree as pytree

        def outline(leaf: Any) -> tuple[Any, ...]:
            if not isinstance(leaf, torch.Tensor):
                return type(leaf), leaf
            return leaf.dtype, leaf.device, tuple(leaf.shape) if self._dynamic_shapes is None else leaf.ndim

        kwargs = dict(sorted(kwargs.items()))
        paths, _ = pytree.tree_flatten_with_path((args, kwargs))
        leaves = [leaf for _, leaf in paths]
        key = tuple((pytree.keystr(path), outline(leaf)) for path, leaf in paths)
        if (export := self._exports.get(key)) is None:
            with _exporting:
                if (export := self._exports.get(key)) is None:
                    export = self._export(args, kwargs, leaves)
                    self._exports = dict([*self._exports.items(), (key, export)][-EXPORTS:])
        return leaves, export

    def _export(self, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> _Export:
        import torch
        from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
        from torch.utils import _pytree as pytree

        if self._exports:
            advice = "; dynamic_shapes lets one export serve other sizes" if self._dynamic_shapes is None else ""
            warnings.warn(f"exporting the module again, for arguments unlike the example's{advice}", stacklevel=4)
        # The exporter would take a tensor that is given twice for one input.
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
        # Given no keywords, the exporter takes a dict at the end of the arguments for them.
        args = args if kwargs else (*args, {})
        program = torch.onnx.export(
            self._module, args, kwargs=kwargs, dynamo=True, dynamic_shapes=self._dynamic_shapes, verbose=False
        )
        signature = program.exported_program.graph_signature
        if changed := [spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]:
            raise InvalidArgument(
                f"the module changes {', '.join(map(str, changed))} as it runs, which a compiled one can't: "
                "call its eval() first, and keep it from writing its arguments and buffers"
            )
        session = _session(program, {**self._settings, "device": self._settings["device"] or str(_home(leaves))})

        def positions(arguments: list[Any], count: int) -> list[int | None]:
            """The exporter keeps the order of the tensors, and leaves out everything else."""
            counter = itertools.count()
            found = [None if isinstance(argument, ConstantArgument) else next(counter) for argument in arguments]
            if next(counter) != count:
                raise Unsupported("torch.onnx did not give the model one input or output for each tensor")
            return found

        ports = session.get_inputs()
        given = [spec.arg for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
        inputs = [None if at is None else ports[at].name for at in positions(given, len(ports))]
        outputs = positions([spec.arg for spec in signature.output_specs], len(session.get_outputs()))
        return _Export(session, inputs, outputs, program.exported_program.call_spec.out_spec)


# PyTorch's exporter changes state that the whole process shares.
_exporting = threading.Lock()


def _home(leaves: list[Any]) -> Any:
    """The device of the first tensor that is on a GPU, or else the CPU."""
    import torch

    return next((leaf.device for leaf in leaves if getattr(leaf, "is_cuda", False)), torch.device("cpu"))


def _session(program: Any, settings: Mapping[str, Any]) -> InferenceSession:
    # Saving, unlike serializing, puts weights that outgrow a protobuf message into a file of their own.
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "model.onnx"))
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    model, options = files.pop("model.onnx"), SessionOptions()
    options.add_external_initializers_from_files_in_memory(list(files), [*files.values()], [*map(len, files.values())])
    return InferenceSession(model, options, **settings)


def compile(
    module: Any,
    example_inputs: Any,
    *,
    dynamic_shapes: Any = None,
    device: str | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
) -> CompiledModule:
    """Compiles a `torch.nn.Module` for inference, with its weights as they are now. It needs `onnxscript`.

    Args:
        module: The module, in evaluation mode.
        example_inputs: A tensor, a tuple or list of positional arguments, or a dict of keyword arguments.
        dynamic_shapes: The axes that may have other lengths, as `torch.export.export` takes them. Without it, a call
            with other shapes exports the module again, as one with other types or constants always does.
        device: Where to run. By default, where the arguments are. Results come back there in any case.
        precision: As for `InferenceSession`.
        threads: As for `InferenceSession`.
    """
    compiled = CompiledModule(module, dynamic_shapes, {"device": device, "precision": precision, "threads": threads})
    if isinstance(example_inputs, Mapping):
        compiled._find((), example_inputs)
    else:
        compiled._find(tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {})
    return compiled
