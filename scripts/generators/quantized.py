"""Quantizes cases of the zoo with ONNX Runtime's `quantize_static`: per channel, and calibrated on their own inputs.

usage: python -m scripts.generators.quantized CASE... [--form u8|s8|operators]

Each goes beside its case, as CASE.u8 for example. `u8` and `s8` are QDQ files with such activations, and `operators` has
QLinearConv and its kin. The expected outputs are those of ONNX Runtime with its optimizer off.
"""

import argparse
import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime import quantization

from scripts.cases import Tensors, read_set, write_set


class Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: list[Tensors]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Tensors | None:
        return next(self.feeds, None)


def quantize(case: Path, form: str) -> None:
    feeds, folder = [read_set(data)[0] for data in sorted(case.glob("test_data_set_*"))], Path(f"{case}.{form}")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        onnx.save(onnx.load(case / "model.onnx"), f"{work}/whole.onnx")
        quantization.quant_pre_process(f"{work}/whole.onnx", f"{work}/model.onnx", skip_symbolic_shape=True)
        quantization.quantize_static(
            f"{work}/model.onnx",
            folder / "model.onnx",
            Feeds(feeds),
            quant_format=quantization.QuantFormat.QOperator if form == "operators" else quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QInt8 if form == "s8" else quantization.QuantType.QUInt8,
            per_channel=True,
        )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    names = [output.name for output in session.get_outputs()]
    for index, feed in enumerate(feeds):
        write_set(folder / f"test_data_set_{index}", feed, dict(zip(names, session.run(None, feed), strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--form", choices=["u8", "s8", "operators"], default="u8")
    arguments = parser.parse_args()
    for each in arguments.cases:
        quantize(each, arguments.form)
