"""Times Frit and llama.cpp in turn on the same GGUF files, and prints a table.

usage: python -m scripts.benchmarks.llama_cpp FRIT LLAMA_BENCH FILE... [--depth N] [--threads N]

llama.cpp gets the better of flash attention on and off. Build it with -DGGML_NATIVE=ON.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any


def output(*words: Any) -> Any:
    return json.loads(subprocess.run(list(map(str, words)), check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frit")
    parser.add_argument("llama_bench")
    parser.add_argument("files", type=Path, nargs="+")
    for name, default in [("prompt-tokens", 512), ("new-tokens", 64), ("depth", 0), ("threads", 2), ("runs", 3)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    a = parser.parse_args()

    print("| File | Prompt | llama.cpp | Ratio | Decoding | llama.cpp | Ratio | Peak memory less the file, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    ratios: dict[str, list[float]] = {"prompt": [], "decoding": []}
    for file in a.files:
        sizes = ["--prompt-tokens", a.prompt_tokens, "--new-tokens", a.new_tokens, "--depth", a.depth]
        own = output(a.frit, "bench", file, *sizes, "--threads", a.threads, "--runs", a.runs, "--json")
        sizes = ["-p", a.prompt_tokens, "-n", a.new_tokens, "-d", a.depth]
        peer = output(a.llama_bench, "-m", file, *sizes, "-t", a.threads, "-r", a.runs, "-fa", "0,1", "-o", "json")
        cells = [file.stem]
        for kind, key, count in [("prompt", "prompt_tokens_per_s", "n_prompt"), ("decoding", "tokens_per_s", "n_gen")]:
            if own[key] is None:
                cells += [""] * 3
                continue
            best = max(statistics.median(row["samples_ts"]) for row in peer if row[count])
            ratios[kind].append(own[key] / best)
            cells += [f"{own[key]:.1f}", f"{best:.1f}", f"{own[key] / best:.2f}"]
        print("|", " | ".join(cells), f"| {(own['peak_mb'] * 2**20 - file.stat().st_size) / 1e6:.0f} |", flush=True)
    means = [f"{kind} {statistics.geometric_mean(values):.2f}" for kind, values in ratios.items() if values]
    print("\nGeometric means:", ", ".join(means))


if __name__ == "__main__":
    main()
