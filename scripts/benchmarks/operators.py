"""Time Frit beside ONNX Runtime on many small cases, such as those of scripts.generators.operator_benchmarks.

The two take turns, and the better median of the rounds counts. The slowest cases are listed again at the end.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

from scripts.cases import read_set


def time_peer(case: Path, threads: int, seconds: float) -> float:
    """The session ends before Frit's turn, and with it the threads that would spin."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session, (feed, _) = onnxruntime.InferenceSession(case / "model.onnx", options), read_set(case / "test_data_set_0")
    session.run(None, feed)
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        session.run(None, feed)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def time_frit(frit: str, case: Path, threads: int, seconds: float) -> float:
    settings = ["--inputs", str(case / "test_data_set_0"), "--threads", str(threads), "--seconds", str(seconds)]
    output = subprocess.check_output([frit, "bench", str(case / "model.onnx"), *settings, "--json"])
    return float(json.loads(output)["median_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--frit", required=True, help="the frit executable")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.2)
    args = parser.parse_args()
    speedups = {}
    for case in args.cases:
        turn = (case, args.threads, args.seconds)
        peer, own = map(min, zip(*((time_peer(*turn), time_frit(args.frit, *turn)) for _ in range(args.rounds))))
        speedups[case.name] = peer / own
        print(f"{case.name:26} ort {peer:9.4f} | frit {own:9.4f} | {peer / own:6.2f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(speedups.values()):.2f}x over {len(speedups)} cases")
    slower = sorted((speedup, name) for name, speedup in speedups.items() if speedup < 1)
    print("slower:", ", ".join(f"{name} {speedup:.2f}" for speedup, name in slower) or "none")


if __name__ == "__main__":
    main()
