"""Write random single-operator cases, with ONNX Runtime's unoptimized answers, for `frit verify`.

They reach what the ONNX project's tests leave out: old opsets, combinations of attributes, dynamic axes, constant
weights, and the com.microsoft domain. Draws that ONNX Runtime refuses are skipped.
"""

import argparse
import importlib
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from .recipe import RECIPES, Array, Case, Dice, Weight

FAMILIES = ("images", "sequences", "quantized", "microsoft", "classical", "legacy", "text")
DATA_SETS = 3
DRAWS_PER_CASE = 8
OTHER_DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3}

Feeds = dict[str, Array]


def declare(name: str, arrays: list[Array]) -> onnx.ValueInfoProto:
    """Axes that have the same lengths in every data set share a name."""
    axes = zip(*(array.shape for array in arrays), strict=True)
    shape: list[int | str] = [axis[0] if len(set(axis)) == 1 else "n" + "_".join(map(str, axis)) for axis in axes]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(arrays[0].dtype), shape)


def build(case: Case, dice: Dice) -> tuple[onnx.ModelProto, list[Feeds]]:
    data_sets = [case.inputs() for _ in range(DATA_SETS)]
    feeds: list[Feeds] = [{} for _ in data_sets]
    names, inputs, initializers = [], [], []
    feed_weights = dice.between(0, 4) == 0
    for position, values in enumerate(zip(*data_sets, strict=True)):
        first, name = values[0], f"x{position}"
        names.append("" if first is None else name)
        if isinstance(first, Weight) and not feed_weights:
            initializers.append(numpy_helper.from_array(first.value, name))
        elif first is not None:
            arrays = [first.value if isinstance(first, Weight) else np.asarray(value) for value in values]
            inputs.append(declare(name, arrays))
            for feed, array in zip(feeds, arrays, strict=True):
                feed[name] = array
    outputs = [f"y{position}" if wanted else "" for position, wanted in enumerate(case.outputs)]
    for listed in (names, outputs):
        while listed and not listed[-1]:
            listed.pop()
    node = helper.make_node(case.operator, names, outputs, domain=case.domain, **case.attributes)
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    opsets = [helper.make_opsetid(domain, version) for domain, version in {"": case.opset, **OTHER_DOMAINS}.items()]
    graph = helper.make_graph([node], case.operator, inputs, results, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def answers(model: onnx.ModelProto, feeds: list[Feeds]) -> list[list[Array]]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return [[np.asarray(output) for output in session.run(None, feed)] for feed in feeds]


def write(folder: Path, model: onnx.ModelProto, feeds: list[Feeds], expected: list[list[Array]]) -> None:
    for output, arrays in zip(model.graph.output, zip(*expected, strict=True), strict=True):
        output.CopyFrom(declare(output.name, list(arrays)))
    for number, (feed, outputs) in enumerate(zip(feeds, expected, strict=True)):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir(parents=True, exist_ok=True)
        for kind, tensors in (("input", list(feed.values())), ("output", outputs)):
            for index, tensor in enumerate(tensors):
                (data_set / f"{kind}_{index}.pb").write_bytes(numpy_helper.from_array(tensor).SerializeToString())
    onnx.save(model, folder / "model.onnx")


def generate(out: Path, name: str, count: int, seed: int) -> int:
    written, refusal = 0, ""
    for draw in range(count * DRAWS_PER_CASE):
        dice = Dice([seed, zlib.crc32(name.encode()), draw])
        model, feeds = build(RECIPES[name](dice), dice)
        try:
            expected = answers(model, feeds)
        except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors have no common base.
            refusal = str(error)
            continue
        write(out / f"{name}_{draw}", model, feeds, expected)
        written += 1
        if written == count:
            return written
    sys.exit(f"ONNX Runtime took only {written} draws of {name}: {refusal}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("recipes", nargs="*", help="all of them, by default")
    parser.add_argument("--count", type=int, default=16, help="cases for each recipe")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    for family in FAMILIES:
        importlib.import_module(f".{family}", __package__)
    print(sum(generate(args.out, name, args.count, args.seed) for name in args.recipes or RECIPES), "cases")


if __name__ == "__main__":
    main()
