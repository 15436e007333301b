"""Check that packages give the same answers with Frit in onnxruntime's place, and compare their speeds.

It needs Frit's Python package, and the packages of scripts/requirements-packages.txt that the programs use.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from scripts.cases import relative_error

from . import models, programs

TOLERANCE = 2e-4
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "CI": "true"}
STARTS = {"onnxruntime": [], "frit": ["-m", "frit.as_onnxruntime"]}


def ask(worker: "subprocess.Popen[str]", runtime: str) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        sys.exit(f"the program failed on {runtime}")
    reply: dict[str, Any] = json.loads(line)
    if reply["runtime"] != runtime:
        sys.exit(f"the program ran on {reply['runtime']}, not on {runtime}")
    return reply


def error_of(ours: list[Any], theirs: list[Any]) -> float:
    """The largest among the arrays. It ends the check if anything else differs."""
    errors = [0.0]
    for mine, other in zip(ours, theirs, strict=True):
        if mine != other and (isinstance(other, str) or np.shape(mine) != np.shape(other)):
            sys.exit(f"Frit gives {str(mine)[:300]}, and onnxruntime {str(other)[:300]}")
        if not isinstance(other, str):
            errors.append(relative_error(np.array(mine, float), np.array(other, float)))
    return float(np.max(errors))


def check(name: str, folder: Path, rounds: int) -> bool:
    def start(words: list[str]) -> "subprocess.Popen[str]":
        command = [sys.executable, *words, "-m", programs.__name__, name, str(folder)]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=offline)

    with start(STARTS["onnxruntime"]) as theirs, start(STARTS["frit"]) as ours:
        error = error_of(ask(ours, "frit")["answer"], ask(theirs, "onnxruntime")["answer"])
        line = f"{name}: error {error:.1e}"
        seconds: dict[str, list[float]] = {"onnxruntime": [], "frit": []}
        for runtime, worker in [("onnxruntime", theirs), ("frit", ours)] * rounds:
            # The other's threads spin for a while after a run.
            time.sleep(0.2)
            seconds[runtime].append(ask(worker, runtime)["seconds"])
    if rounds:
        before, after = (statistics.median(times) for times in seconds.values())
        line += (
            f", {before * 1e3:.1f} ms on onnxruntime and {after * 1e3:.1f} on Frit: {before / after:.2f} times as fast"
        )
    print(line, flush=True)
    return error <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.checks.packages", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"by default, all: {', '.join(programs.PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=0, help="how often to time each, by turns")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - programs.PROGRAMS.keys():
        parser.error(f"there is no program {min(unknown)}")
    os.environ |= NO_TELEMETRY
    names = arguments.names or list(programs.PROGRAMS)
    for name in models.FOR_PROGRAM.keys() & names:
        models.FOR_PROGRAM[name](arguments.folder)
    if wrong := [name for name in names if not check(name, arguments.folder, arguments.rounds)]:
        sys.exit(f"the error of {', '.join(wrong)} is over {TOLERANCE}")


if __name__ == "__main__":
    main()
