"""Times Frit and PyTorch in f16 on an NVIDIA GPU, over many models at a small and a large batch, and checks the answers.

usage: python -m scripts.benchmarks.wide.race FRIT WORK [NAME...] [--no-peer] [--save FILE]

The models are exported to WORK and compiled side by side. Then each is timed alone, as `scripts.benchmarks.gpu` does. FILE gets
the figures as JSON, with Frit's steps at the large batch as `frit explain --measure` gives them.
"""

import argparse
import contextlib
import json
import multiprocessing.synchronize
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks import gpu_peers
from scripts.benchmarks.gpu import PROCESSES, Frit, start
from scripts.benchmarks.wide.models import MODELS

RUNS = 40


def cases(name: str) -> dict[str, int]:
    return {f"{name}_b{batch}": batch for batch in (1, MODELS[name][1])}


def prepare(pipe: Connection, gpu: multiprocessing.synchronize.Lock, name: str, work: Path, has_peer: bool) -> None:
    """Exports and compiles one model, and times PyTorch when it is told to."""
    rivals = {}
    for case, batch in cases(name).items():
        workload = gpu_peers.seeded(lambda batch=batch: MODELS[name][0](batch))  # type: ignore[misc]
        if not (work / case / "model.onnx").exists():
            gpu_peers.write_case(workload, work / case)
        if has_peer:
            # cuDNN picks its algorithms by timing them, which others on the GPU would spoil.
            with gpu:
                rivals[case] = gpu_peers.Rival(workload, torch.float16)
            rivals[case].compile()
    pipe.send("ready")
    if has_peer:
        pipe.recv()
        pipe.send({case: rival.measure(RUNS) for case, rival in rivals.items()})


def time_pytorch(names: list[str], work: Path, has_peer: bool) -> dict[str, Any]:
    gpu = PROCESSES.Lock()
    figures: dict[str, Any] = {}
    pipes = [start(prepare, gpu, name, work, has_peer) for name in names]
    # A process that fails has printed why.
    for pipe in pipes:
        with contextlib.suppress(EOFError):
            pipe.recv()
    for pipe in pipes if has_peer else []:
        with contextlib.suppress(EOFError, BrokenPipeError):
            pipe.send("go")
            figures |= pipe.recv()
    for child in PROCESSES.active_children():
        child.terminate()
        child.join()
    return figures


def time_frit(entrants: dict[str, Frit], wants_steps: bool) -> None:
    with ThreadPoolExecutor(8) as pool:
        # A run without inputs ends once its kernels are compiled, and before any is timed.
        list(pool.map(lambda frit: frit.call("run"), entrants.values()))
    for case, frit in entrants.items():
        frit.figures.clear()
        frit.figures |= frit.bench(*frit.inputs, "--runs", RUNS)
        if wants_steps and not case.endswith("_b1"):
            frit.figures["steps"] = json.loads(frit.call("explain", *frit.inputs, "--measure", "--json") or "{}").get(
                "steps"
            )
        print(case, json.dumps(frit.figures), file=sys.stderr, flush=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda frit: frit.check(counts=False), entrants.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frit", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--save", type=Path)
    a = parser.parse_intermixed_args()
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    peers = time_pytorch(a.names, a.work, not a.no_peer)
    print("PyTorch:", json.dumps(peers), file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        entrants = {
            case: Frit(a.frit, a.work / case, "cuda", "f16", Path(scratch)) for name in a.names for case in cases(name)
        }
        time_frit(entrants, a.save is not None)
    if a.save:
        a.save.write_text(
            json.dumps({"pytorch": peers, "frit": {case: frit.figures for case, frit in entrants.items()}})
        )

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Model | Frit | PyTorch's best | Speed-up | Error (PyTorch's) |\n|---|--:|--:|--:|--:|")
    ratios, faults, nan = [], [], float("nan")
    for case, frit in entrants.items():
        peer, own, error = peers.get(case, {}), frit.figures.get("median_ms", nan), frit.figures.get("error", nan)
        best = min((time for key, time in peer.items() if key.endswith("_ms") and time), default=nan)
        print(f"| {case} | {own:.3f} | {best:.3f} | {best / own:.2f} | {error:.0e} ({peer.get('error', nan):.0e}) |")
        ratios += [best / own] * (best / own > 0)
        if not error <= max(2e-2, 1.5 * peer.get("error", 0)):
            faults.append(f"{case}: {frit.figures.get('failure', 'the answer is wrong')}")
    if ratios:
        print(
            f"\nOver {len(ratios)}, the geometric mean is {statistics.geometric_mean(ratios):.2f}, and the lowest {min(ratios):.2f}."
        )
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
