"""Time the CPU peers on ONNX cases, each in a process of its own, taking turns.

usage: python cpu_peers.py CASE ... [--frit PATH] [--threads N] [--set N] [--peers ort,openvino]

Prints each peer's median latency in ms (the best of the rounds) and its error against the case's
expected outputs. With --frit, also Frit's, and how many times faster it is than the best f32 peer.
"""

import argparse
import importlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cases import Tensors, read_set, relative_error

Runner = Callable[[], list[np.ndarray]]
F32_PEERS = ("ort", "openvino")


def ort(model: Path, feed: Tensors, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def openvino(model: Path, feed: Tensors, threads: int, precision: str = "f32") -> Runner:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feed, share_inputs=True, share_outputs=True).values())


PEERS: dict[str, Callable[[Path, Tensors, int], Runner]] = {
    "ort": ort,
    "openvino": openvino,
    "openvino_bf16": lambda model, feed, threads: openvino(model, feed, threads, "bf16"),
}


def peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def time_peer(peer: str, data: Path, threads: int, seconds: float) -> dict[str, float]:
    """Python's own start-up and memory are left out, so that the figures compare with a native program's."""
    importlib.import_module("onnxruntime" if peer == "ort" else "openvino")
    idle = peak_mb()
    feed, expected = read_set(data)
    start = time.perf_counter()
    run = PEERS[peer](data.parent / "model.onnx", feed, threads)
    outputs = run()
    first = time.perf_counter() - start
    error = max(relative_error(a, e) for a, e in zip(outputs, expected.values()))
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) < seconds:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    peak = peak_mb() - idle
    return {"median_ms": statistics.median(samples) * 1e3, "first_ms": first * 1e3, "error": error, "peak_mb": peak}


def race(case: Path, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    shared = ["--threads", str(args.threads), "--seconds", str(args.seconds)]
    commands = {
        peer: [sys.executable, __file__, str(case), "--set", str(args.set), "--child", peer, *shared]
        for peer in args.peers.split(",")
    }
    if args.frit:
        data = case / f"test_data_set_{args.set}"
        commands["frit"] = [args.frit, "bench", str(case / "model.onnx"), "--inputs", str(data), "--json", *shared]
    best: dict[str, dict[str, float]] = {}
    for _ in range(args.rounds):
        for peer, command in commands.items():
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode == 0:
                row = json.loads(done.stdout)
                best[peer] = min(row, best.get(peer, row), key=lambda r: r["median_ms"])
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--frit", help="the frit executable")
    parser.add_argument("--peers", default="ort,openvino", help=f"any of {','.join(PEERS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--set", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        data = args.cases[0] / f"test_data_set_{args.set}"
        print(json.dumps(time_peer(args.child, data, args.threads, args.seconds)))
        return
    speedups = []
    for case in args.cases:
        best = race(case, args)
        rivals = [best[peer]["median_ms"] for peer in F32_PEERS if peer in best]
        speedup = min(rivals) / best["frit"]["median_ms"] if rivals and "frit" in best else None
        speedups.append(speedup)
        if args.json:
            print(json.dumps({"case": case.name, "speedup": speedup} | best), flush=True)
            continue
        cells = [f"{case.name:16}"]
        for peer in args.peers.split(",") + (["frit"] if args.frit else []):
            row = best.get(peer)
            error = f" ({row['error']:.0e})" if row and "error" in row else ""
            cells.append(f"{peer} {row['median_ms']:9.3f}{error}" if row else f"{peer} failed")
        print(" | ".join(cells + ([f"{speedup:.2f}x"] if speedup else [])), flush=True)
    raced = [speedup for speedup in speedups if speedup]
    if len(raced) > 1 and not args.json:
        mean = statistics.geometric_mean(raced)
        print(f"geometric mean {mean:.2f}x, lowest {min(raced):.2f}x, over {len(raced)} of {len(speedups)} cases")


if __name__ == "__main__":
    main()
