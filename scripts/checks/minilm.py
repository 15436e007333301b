"""Check Frit against ONNX Runtime on the hub's MiniLM, which Frit downloads itself.

usage: python -m scripts.checks.minilm FRIT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from scripts.cases import Tensors, relative_error

REPOSITORY, FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
TOLERANCE = 2e-4


def frit_answer(frit: str, feed: Tensors) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        command = [frit, "run", f"hf:{REPOSITORY}/{FILE}", "--strict", "-o", f"{folder}/out.npz"]
        for name, array in feed.items():
            np.save(Path(folder, name), array)
            command += ["-i", f"{name}={folder}/{name}.npy"]
        subprocess.run(command, check=True)
        with np.load(Path(folder, "out.npz")) as outputs:
            return outputs["last_hidden_state"]


def onnxruntime_answer(feed: Tensors) -> np.ndarray:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(hf_hub_download(REPOSITORY, FILE, local_files_only=True), options).run(None, feed)[0]


def main(frit: str) -> None:
    rng = np.random.default_rng(0)
    for lengths in ([9], [61, 37, 1]):
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        feed = {"input_ids": rng.integers(1000, 20000, mask.shape), "attention_mask": mask, "token_type_ids": 0 * mask}
        error = relative_error(frit_answer(frit, feed), onnxruntime_answer(feed))
        print(f"texts of {lengths} tokens: error {error:.1e}")
        if not error <= TOLERANCE:
            sys.exit(f"that is over {TOLERANCE}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
