"""Models in the .ort format, as onnxruntime writes them."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import frit
from models import LAYER, LOOP, ONCE, normal, parsed

MIXED = """mixed (float[N, 4] x, seq(float[?]) list, string[1] word) => (float[N, ?] y, string[1] longer)
    <string[1] end = {"é"}> {
    leaky = LeakyRelu<alpha = 0.25>(x)
    turned = Transpose<perm = [1, 0]>(leaky)
    scaled = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(turned)
    joined = ConcatFromSequence<axis = -1>(list)
    y = Einsum<equation = "ij,k->jk">(scaled, joined)
    longer = StringConcat(word, end)
}"""


def with_classical_operators(graph: str) -> bytes:
    made = parsed(graph)
    made.opset_import.add(domain="ai.onnx.ml", version=1)
    return made.SerializeToString()


CASES = {
    "layer": (LAYER, {"x": normal(5, 64)}),
    "loop": (LOOP, ONCE),
    "mixed": (
        with_classical_operators(MIXED),
        {"x": normal(3, 4), "list": [normal(2), normal(1)], "word": np.array(["caf"], object)},
    ),
}


def converted(contents: bytes, folder: Path) -> Path:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "model.ort")
    onnxruntime.InferenceSession(contents, options)
    return folder / "model.ort"


@pytest.mark.parametrize("name", CASES)
def test_it_is_the_same_model(name: str, tmp_path: Path) -> None:
    contents, feed = CASES[name]
    path = converted(contents, tmp_path)
    theirs = onnxruntime.InferenceSession(path)
    for ours in (frit.InferenceSession(path), frit.InferenceSession(path.read_bytes())):
        assert [str(port) for port in ours.get_inputs()] == [str(port) for port in theirs.get_inputs()]
        for mine, other in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert mine.tolist() == other.tolist() or np.allclose(mine, other, rtol=1e-4, atol=1e-4)


def test_damage_is_an_error_that_names_no_bug(tmp_path: Path) -> None:
    whole, rng, refused = converted(LOOP, tmp_path).read_bytes(), np.random.default_rng(0), 0
    with pytest.raises(frit.InvalidProtobuf, match="truncated"):
        frit.InferenceSession(whole[: len(whole) // 2])
    for place in rng.integers(8, len(whole), 1000):
        try:
            frit.InferenceSession(whole[:place] + rng.bytes(1) + whole[place + 1 :], memory_limit="64MiB")
        except frit.Error as error:
            assert "bug" not in str(error)
            refused += 1
    assert refused > 50
