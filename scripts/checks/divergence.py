"""Measures how far Frit and llama.cpp are from exact arithmetic on the same quantized weights.

usage: python -m scripts.checks.divergence FRIT LLAMA_PERPLEXITY FILE.gguf...

It prints the mean KL divergence of each from transformers, which decodes the file to f32. The text is the start of this
project's manual. llama.cpp scores only the second half of each window of 512 tokens, so that is what counts.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

WINDOW, WINDOWS, LIMIT = 512, 4, 1.15


def run(*words: Any) -> None:
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


def peer_scores(command: str, model: Path, folder: Path) -> tuple[NDArray[Any], torch.Tensor]:
    """The windows' ids, and llama.cpp's log-probabilities. Its file has those in 16 bits, down to 16 below the best."""
    pages = sorted(Path(__file__).parents[2].glob("docs/*.md"))
    (folder / "text").write_text("".join(page.read_text() for page in pages)[: 16 * WINDOW * WINDOWS])
    run(
        command,
        "-m",
        model,
        "-f",
        folder / "text",
        "-c",
        WINDOW,
        "-b",
        WINDOW,
        "--chunks",
        WINDOWS,
        "--kl-divergence-base",
        folder / "peer",
    )
    saved = (folder / "peer").read_bytes()
    _, vocabulary, _ = np.frombuffer(saved, np.int32, 3, offset=8)
    ids = np.frombuffer(saved, np.int32, WINDOW * WINDOWS, offset=20).reshape(WINDOWS, WINDOW)
    rows = np.frombuffer(saved, np.uint16, offset=20 + ids.nbytes).reshape(WINDOWS, WINDOW // 2 - 1, -1)
    scale, floor = np.moveaxis(rows[..., :4].copy().view(np.float32), -1, 0)
    return ids.astype(np.int64), torch.tensor(rows[..., 4 : 4 + vocabulary] * scale[..., None] + floor[..., None])


def divergence(exact: torch.Tensor, found: torch.Tensor) -> float:
    """Both get the floor of llama.cpp's file."""
    p, q = (torch.maximum(rows, rows.amax(-1, keepdim=True) - 16).double().log_softmax(-1) for rows in (exact, found))
    return float((p.exp() * (p - q)).sum(-1).mean())


@torch.no_grad()
def main(frit: str, peer: str, *files: str) -> None:
    ratios = []
    for model in map(Path, files):
        oracle = transformers.AutoModelForCausalLM.from_pretrained(
            model.parent, gguf_file=model.name, dtype=torch.float32
        )
        with tempfile.TemporaryDirectory() as name:
            folder, own, theirs = Path(name), [], []
            for ids, scores in zip(*peer_scores(peer, model, folder), strict=True):
                np.save(folder / "ids.npy", ids[None])
                run(frit, "run", model, "-i", f"input_ids={folder}/ids.npy", "-o", folder / "logits.npy")
                exact = oracle(torch.tensor(ids[None])).logits[0, WINDOW // 2 : -1]
                own.append(divergence(exact, torch.tensor(np.load(folder / "logits.npy")[0, WINDOW // 2 : -1])))
                theirs.append(divergence(exact, scores))
        ratios.append(np.mean(own) / np.mean(theirs))
        print(
            f"{model.name}: Frit {np.mean(own):.2e}, llama.cpp {np.mean(theirs):.2e}, ratio {ratios[-1]:.2f}",
            flush=True,
        )
    sys.exit(bool(max(ratios) > LIMIT))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
