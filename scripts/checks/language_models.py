"""Compares each architecture with transformers: from its folder and from GGUF, in one pass and token by token.

usage: python -m scripts.checks.language_models FRIT CASES [--device D] [NAME...]

`scripts.generators.language_models` writes CASES.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 2e-4


def distance(found: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def centered(rows: NDArray[Any]) -> NDArray[Any]:
    """Log-probabilities and logits differ by a number in each row."""
    return np.asarray(rows - rows.mean(axis=-1, keepdims=True))


def errors(frit: str, model: Path, expected: Any, device: str) -> tuple[float, float]:
    """The errors of one pass, and of decoding."""

    def run(command: str, *flags: Any) -> str:
        words = [frit, command, model, "--device", device, "--threads", 2, *flags]
        return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/ids.npy", expected["ids"])
        # Only the delta rule has no kernel.
        strict = [] if "qwen3_5" in str(model) else ["--strict"]
        run("run", "-i", f"input_ids={folder}/ids.npy", "-o", f"{folder}/logits.npy", *strict)
        whole = distance(np.load(f"{folder}/logits.npy"), expected["logits"])

    count, vocabulary = expected["steps"].shape
    greedy = [expected["prompt"], "--raw", "--json", "--temperature", 0, "--max-tokens", count]
    plain, scored = json.loads(run("generate", *greedy)), json.loads(run("generate", *greedy, "--logprobs", vocabulary))
    ids = scored["token_ids"]
    if plain["token_ids"] != ids or ids != expected["new_ids"][: len(ids)].tolist() or len(ids) < count // 2 + 2:
        return whole, float("inf")
    rows = np.array([[score for _, score in sorted(row)] for row in scored["top_logprobs"]])
    return whole, distance(centered(rows), centered(expected["steps"][: len(ids)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frit")
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_intermixed_args()

    def check(job: tuple[Path, Path]) -> bool:
        folder, model = job
        label = f"{folder.name:16} {'folder' if model == folder else 'GGUF':6}"
        try:
            whole, decoding = errors(arguments.frit, model, np.load(folder / "expected.npz"), arguments.device)
        except subprocess.CalledProcessError as failure:
            print(label, failure.stderr.strip(), flush=True)
            return False
        print(f"{label} one pass {whole:.1e}, token by token {decoding:.1e}", flush=True)
        return whole <= TOLERANCE and decoding <= TOLERANCE

    folders = [arguments.cases / name for name in arguments.names] or sorted(arguments.cases.iterdir())
    jobs = [(folder, model) for folder in folders for model in [folder, *sorted(folder.glob("*.gguf"))[:1]]]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = sum(pool.map(check, jobs))
    print(f"{passed} of {len(jobs)} agree with transformers within {TOLERANCE} on {arguments.device}")
    sys.exit(not jobs or passed < len(jobs))


if __name__ == "__main__":
    main()
