"""Time Frit and its CPU peers, and put the table and the chart into docs/performance.md.

usage: python -m scripts.benchmarks.cpu_tables CASE ... --frit PATH --peak GFLOPS

The peak is what `cargo bench -p frit-simd --bench gemm` measures, for all the threads together.
"""

import argparse
import html
import json
import math
import re
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmarks.cpu_peers import NOT_IN_MEAN, RIVALS, compare

DOCS = Path(__file__).resolve().parents[2] / "docs"
TABLE = re.compile(r"(?<=<!-- cpu -->\n).*(?=<!-- /cpu -->)", re.DOTALL)


@dataclass
class Result:
    name: str
    flops: float
    figures: dict[str, dict[str, float]]

    @property
    def speedup(self) -> float:
        rivals = [self.figures[peer]["median_ms"] for peer in RIVALS["f32"] if peer in self.figures]
        return min(rivals) / self.figures["frit"]["median_ms"]

    def cell(self, runtime: str, figure: str) -> str:
        if runtime not in self.figures:
            return "fails"
        value = self.figures[runtime][figure]
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def flops(frit: str, case: Path) -> float:
    command = [frit, "explain", str(case / "model.onnx"), "--inputs", str(case / "test_data_set_0"), "--json"]
    steps = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)["steps"]
    return float(sum(step["flops"] for step in steps))


def table(results: list[Result], peak: float) -> str:
    columns = ["Frit", "ONNX Runtime", "OpenVINO", "Speed-up", "Share of peak", "First answer", "Peak MB"]
    lines = [f"| Model | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
    for result in results:
        share = result.flops / (result.figures["frit"]["median_ms"] * 1e6) / peak
        cells = [result.name, *(result.cell(runtime, "median_ms") for runtime in ("frit", *RIVALS["f32"]))]
        cells += [f"{result.speedup:.2f}", f"{share:.0%}"]
        cells += [f"{result.cell('frit', key)} ({result.cell('ort', key)})" for key in ("first_ms", "peak_mb")]
        lines.append(f"| {' | '.join(cells)} |")
    dense = [result.speedup for result in results if result.name not in NOT_IN_MEAN]
    mean = statistics.geometric_mean(dense)
    lines += [
        "",
        f"Without {' and '.join(NOT_IN_MEAN)}, the geometric mean is {mean:.2f}. The peak is {peak:.0f} GFLOP/s.",
        "",
    ]
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """A bar for each model, on a logarithmic axis that starts where Frit equals the better peer."""
    origin, row, height = 190, 24, 24 * len(results) + 50
    scale = 380 / max(1.0, *(math.log2(result.speedup) for result in results))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20">Speed over the better of ONNX Runtime and OpenVINO (logarithmic)</text>',
    ]
    for index, result in enumerate(sorted(results, key=lambda result: -result.speedup)):
        top, width = 36 + row * index, scale * math.log2(result.speedup)
        color = "#2a6f97" if width >= 0 else "#c44536"
        parts += [
            f'<text x="10" y="{top + 13}">{html.escape(result.name)}</text>',
            f'<rect x="{origin + min(width, 0):.0f}" y="{top}" width="{abs(width):.0f}" height="17" fill="{color}"/>',
            f'<text x="{origin + max(width, 0) + 6:.0f}" y="{top + 13}">{result.speedup:.2f}</text>',
        ]
    return "\n".join([*parts, f'<path d="M{origin} 30V{height - 12}" stroke="black"/>', "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--frit", required=True, help="the frit executable")
    parser.add_argument("--peak", required=True, type=float, help="the machine's GFLOP/s on that many threads")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.set_defaults(peers=",".join(RIVALS["f32"]), precision="f32", set=0, seconds=1.0, vary=None)
    args = parser.parse_args()
    results = []
    for case in args.cases:
        results.append(Result(case.name, flops(args.frit, case), compare(case, args)))
        print(f"{case.name:16} {results[-1].speedup:.2f}x", flush=True)
    page = DOCS / "performance.md"
    page.write_text(TABLE.sub(lambda _: table(results, args.peak), page.read_text()))
    (DOCS / "performance.svg").write_text(chart(results))


if __name__ == "__main__":
    main()
