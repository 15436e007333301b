"""Time the CPU peers on ONNX cases, each in a process of its own, taking turns.

usage: python -m scripts.benchmarks.cpu_peers CASE ... [--frit PATH] [--threads N] [--set N] [--peers ort,openvino]
                           [--precision bf16] [--vary AXIS=LOW..HIGH]

Prints each peer's median latency in ms (the best of the rounds) and its error against the case's
expected outputs. With --frit, also Frit's, and how many times faster it is than the best f32 peer.
With --precision bf16, Frit races OpenVINO in that precision, and its own error is shown too.
With --vary, a named axis has another length in every run, and the latency is the mean over all its lengths. Frit then
makes up its inputs with other named axes of 1, so choose a data set that has those too.
"""

import argparse
import importlib
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from scripts.cases import Tensors, read_set, relative_error

Runner = Callable[[Tensors], list[np.ndarray]]
# `chain` is synthetic, and the peers have no kernels for `graphsage`. Either would flatter the mean.
NOT_IN_MEAN = ("chain", "graphsage")
RIVALS = {"f32": ("ort", "openvino"), "bf16": ("openvino_bf16",)}


def ort(model: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def openvino(model: Path, threads: int, precision: str = "f32") -> Runner:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True, share_outputs=True).values())


PEERS: dict[str, Callable[[Path, int], Runner]] = {
    "ort": ort,
    "openvino": openvino,
    "openvino_bf16": lambda model, threads: openvino(model, threads, "bf16"),
}


def peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def lengths(vary: str) -> tuple[str, list[int]]:
    """The axis, and each of its lengths once, in the order that `frit bench --vary` takes them."""
    axis, _, span = vary.rpartition("=")
    low, high = map(int, span.split(".."))
    count = high - low + 1
    jump = next(jump for jump in range(count * 618 // 1000, count + 1) if math.gcd(jump, count) == 1)
    return axis, [low + jump * turn % count for turn in range(1, count + 1)]


def stream(model: Path, feed: Tensors, vary: str) -> list[Tensors]:
    """A request for each length, made by repeating the inputs along the axis."""
    axis, all_lengths = lengths(vary)
    declared = onnx.load(model, load_external_data=False).graph.input
    names = {value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in declared}
    if not any(axis in dims for dims in names.values()):
        raise SystemExit(f"{model} has no axis named {axis}")

    def resized(name: str, length: int) -> np.ndarray:
        array = feed[name]
        for position in (position for position, dim in enumerate(names[name]) if dim == axis):
            array = array.take(np.arange(length), position, mode="wrap")
        return array

    return [{name: resized(name, length) for name in feed} for length in all_lengths]


def time_peer(peer: str, data: Path, threads: int, seconds: float, vary: str | None) -> dict[str, float]:
    """Python's own start-up and memory are left out, so that the figures compare with a native program's."""
    importlib.import_module("onnxruntime" if peer == "ort" else "openvino")
    idle = peak_mb()
    feed, expected = read_set(data)
    start = time.perf_counter()
    run = PEERS[peer](data.parent / "model.onnx", threads)
    outputs = run(feed)
    first = time.perf_counter() - start
    error = max(relative_error(a, e) for a, e in zip(outputs, expected.values()))
    samples: list[float] = []
    requests = stream(data.parent / "model.onnx", feed, vary) if vary else [feed]
    while len(samples) < len(requests) if vary else len(samples) < 3 or sum(samples) < seconds:
        start = time.perf_counter()
        run(requests[len(samples) % len(requests)])
        samples.append(time.perf_counter() - start)
    peak = peak_mb() - idle
    times = {"median_ms": statistics.median(samples), "mean_ms": statistics.mean(samples), "first_ms": first}
    return {name: value * 1e3 for name, value in times.items()} | {"error": error, "peak_mb": peak}


def latency(row: dict[str, float], args: argparse.Namespace) -> float:
    return row["mean_ms" if args.vary else "median_ms"]


def compare(case: Path, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    shared = [
        "--threads",
        str(args.threads),
        *(["--vary", args.vary] if args.vary else ["--seconds", str(args.seconds)]),
    ]
    commands = {
        peer: [sys.executable, "-m", __spec__.name, str(case), "--set", str(args.set), "--child", peer, *shared]
        for peer in args.peers.split(",")
    }
    if args.frit:
        data = case / f"test_data_set_{args.set}"
        requests = ["--runs", str(len(lengths(args.vary)[1]))] if args.vary else ["--inputs", str(data)]
        model = [str(case / "model.onnx"), "--precision", args.precision]
        commands["frit"] = [args.frit, "bench", *model, *requests, "--json", *shared]
    best: dict[str, dict[str, float]] = {}
    for _ in range(args.rounds):
        for peer, command in commands.items():
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode == 0:
                row = json.loads(done.stdout)
                best[peer] = min(row, best.get(peer, row), key=lambda row: latency(row, args))
    if "frit" in best and args.precision != "f32":
        best["frit"]["error"] = frit_error([args.frit, "run", *model], data)
    return best


def frit_error(command: list[str], data: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*command, "--inputs", data, "-o", f"{scratch}/out.npz"], capture_output=True, check=True)
        outputs = np.load(f"{scratch}/out.npz")
        return max(relative_error(outputs[name], expected) for name, expected in read_set(data)[1].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--frit", help="the frit executable")
    parser.add_argument("--peers", help=f"any of {','.join(PEERS)}")
    parser.add_argument("--precision", choices=RIVALS, default="f32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--set", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--vary", help="a named axis and its lengths, such as sequence_length=8..256")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.peers = args.peers or ",".join(RIVALS[args.precision])
    if args.child:
        data = args.cases[0] / f"test_data_set_{args.set}"
        print(json.dumps(time_peer(args.child, data, args.threads, args.seconds, args.vary)))
        return
    speedups = []
    for case in args.cases:
        best = compare(case, args)
        rivals = [latency(best[peer], args) for peer in RIVALS[args.precision] if peer in best]
        speedup = min(rivals) / latency(best["frit"], args) if rivals and "frit" in best else None
        if case.name not in NOT_IN_MEAN:
            speedups.append(speedup)
        if args.json:
            print(json.dumps({"case": case.name, "speedup": speedup} | best), flush=True)
            continue
        cells = [f"{case.name:16}"]
        for peer in args.peers.split(",") + (["frit"] if args.frit else []):
            row = best.get(peer)
            error = f" ({row['error']:.0e})" if row and "error" in row else ""
            cells.append(f"{peer} {latency(row, args):9.3f}{error}" if row else f"{peer} failed")
        print(" | ".join(cells + ([f"{speedup:.2f}x"] if speedup else [])), flush=True)
    raced = [speedup for speedup in speedups if speedup]
    if len(raced) > 1 and not args.json:
        mean = statistics.geometric_mean(raced)
        print(f"geometric mean {mean:.2f}x, lowest {min(raced):.2f}x, over {len(raced)} of {len(speedups)} cases")


if __name__ == "__main__":
    main()
