"""Read and write the ONNX test layout: CASE/model.onnx and CASE/test_data_set_N/{input,output}_K.pb."""

import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

Tensors = dict[str, np.ndarray]

# ONNX Runtime and OpenVINO send usage statistics unless these are set before they load.
os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")


def write_set(folder: Path, inputs: Tensors, outputs: Tensors) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for kind, tensors in (("input", inputs), ("output", outputs)):
        for index, (name, array) in enumerate(tensors.items()):
            onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"{kind}_{index}.pb")


def read_set(folder: Path) -> tuple[Tensors, Tensors]:
    """Inputs and expected outputs by name; a tensor without a name takes the graph's."""
    graph = onnx.load(folder.parent / "model.onnx", load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}

    def read(kind: str, names: list[str]) -> Tensors:
        count = len(list(folder.glob(f"{kind}_*.pb")))
        protos = [onnx.load_tensor(folder / f"{kind}_{index}.pb") for index in range(count)]
        return {p.name or names[i]: numpy_helper.to_array(p) for i, p in enumerate(protos)}

    fed = [value.name for value in graph.input if value.name not in constants]
    return read("input", fed), read("output", [value.name for value in graph.output])


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The L2 norm of the difference over that of the expected tensor."""
    if actual.shape != expected.shape:
        return float("inf")
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(a - e) / max(float(np.linalg.norm(e)), 1e-30))
