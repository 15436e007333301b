"""Hold Frit's error on a quantized model to 1.25 times ONNX Runtime's, both against the model in f32.

usage: python -m scripts.checks.quantized FRIT QUANTIZED EXACT

QUANTIZED and EXACT are cases with the same inputs, whose expected outputs are ONNX Runtime's. A model that quantizes its
activations turns a difference in rounding into a whole step, so two right runtimes don't agree with each other.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from scripts.cases import read_set, relative_error

MOST_RATIO = 1.25


def main(frit: str, quantized: Path, exact: Path) -> None:
    for data in sorted(quantized.glob("test_data_set_*")):
        (_, peer), (_, expected) = read_set(data), read_set(exact / data.name)
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "outputs.npz")
            command = [frit, "run", str(quantized / "model.onnx"), "--inputs", str(data), "-o", str(results)]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            ours = dict(np.load(results))
        for name, answer in expected.items():
            error, peer_error = (relative_error(outputs[name], answer) for outputs in (ours, peer))
            print(f"{data}, {name}: an error of {error:.3g}, against ONNX Runtime's {peer_error:.3g}")
            if not error <= MOST_RATIO * peer_error:
                sys.exit(f"that is more than {MOST_RATIO} times as much")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])) if len(sys.argv) == 4 else sys.exit(__doc__)
