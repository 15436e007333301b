"""Time what a call from Python adds to a run, with the installed package.

usage: python -m scripts.benchmarks.call_overhead MODEL.onnx   (a model with fixed sizes and one float input, such as the zoo's chain)

It takes turns between `session.run` and `frit bench`, which makes the same run from Rust in the same build. As a bound
that no noise in the model's own time can hide, it also times whole calls of one Relu on the same input.
"""

import json
import statistics
import subprocess
import sys
import time

import numpy as np
import onnx.parser

import frit

ROUNDS, RUNS = 7, 1000


def from_python(model: str | bytes) -> float:
    session = frit.InferenceSession(model, threads=1)
    (port,) = session.get_inputs()
    feed = {port.name: np.random.default_rng(0).standard_normal([int(str(axis)) for axis in port.shape], np.float32)}
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def from_rust(model: str) -> float:
    command = [sys.executable, "-m", "frit", "bench", model, "--threads", "1", "--runs", str(RUNS), "--json"]
    return 1e3 * json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["median_ms"]


def main(model: str) -> None:
    python, rust = map(min, zip(*((from_python(model), from_rust(model)) for _ in range(ROUNDS)), strict=True))
    print(f"from Python {python:.1f} µs, from Rust {rust:.1f} µs: the call adds {python - rust:.1f} µs")
    shape = frit.InferenceSession(model).get_inputs()[0].shape
    relu = f'<ir_version: 8, opset_import: ["": 17]> g (float{shape} x) => (float{shape} y) {{ y = Relu(x) }}'
    print(f"a whole call of one Relu takes {from_python(onnx.parser.parse_model(relu).SerializeToString()):.1f} µs")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
