"""Run the ONNX operator tests, and compare the outcome with tests/conformance.txt, the list of those that pass.

It fails if a listed case does not pass, if any case crashes, or if one that is not excused gives a wrong answer.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PASSING = Path(__file__).resolve().parents[2] / "tests" / "conformance.txt"

# ONNX leaves their answers open: they draw random numbers.
EXCUSED = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frit", help="the frit executable")
    parser.add_argument("suite", help="the folder that scripts.generators.onnx_tests wrote")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="the processes that share the cases")
    parser.add_argument("--update", action="store_true", help="add the cases that now pass to the list")
    args = parser.parse_args()

    cases = sorted(Path(args.suite).iterdir())

    def verify(job: int) -> list[str]:
        share = cases[job :: args.jobs] if args.jobs > 1 else [args.suite]
        command = [args.frit, "verify", *share, "--json", "--device", args.device, "--timeout", "60"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout.splitlines()

    with ThreadPoolExecutor(args.jobs) as pool:
        lines = [line for share in pool.map(verify, range(args.jobs)) for line in share]
    outcomes = {outcome["case"]: outcome for outcome in map(json.loads, lines)}
    listed = set(PASSING.read_text().split())
    faults = [f"{case}: did not run" for case in sorted(listed - outcomes.keys())]
    for case, outcome in outcomes.items():
        allowed = outcome["status"] == "refused" or outcome["status"] == "wrong" and EXCUSED.fullmatch(case)
        if outcome["status"] != "passed" and (case in listed or not allowed):
            faults.append(f"{case}: {outcome['status']}: {outcome['message']}")

    new = {case for case, outcome in outcomes.items() if outcome["status"] == "passed"} - listed
    if args.update:
        PASSING.write_text("".join(f"{case}\n" for case in sorted(listed | new)))
    counts = Counter(outcome["status"] for outcome in outcomes.values())
    print(f"of {len(outcomes)} cases:", ", ".join(f"{status} {count}" for status, count in counts.most_common()))
    if new:
        print(f"{len(new)} that pass", "were added to the list" if args.update else "are not listed: run with --update")
    if faults or not outcomes:
        sys.exit("\n".join(faults) or "no case ran")


if __name__ == "__main__":
    main()
