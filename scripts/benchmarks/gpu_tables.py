"""What gpu.py times, when an answer is right, and the tables for the performance page."""

import re
import statistics
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

WORKLOADS = ["chain", "bert_b1", "bert_b32", "resnet50_b1", "resnet50_b32", "gcn", "sam3_encoder"]
PRECISIONS = ["f32", "f16"]
WGPU = [(name, "f32") for name in ("bert_b1", "resnet50_b1", "sam3_encoder")]
WGPU += [(name, "f16") for name in ("bert_b32", "resnet50_b32", "sam3_encoder")]
OPEN, LENGTHS = "bert_open", range(8, 513)
METHODS = {"eager_ms": "eager", "graph_ms": "graph", "compiled_ms": "compiled"}

PAGE = Path(__file__).resolve().parents[2] / "docs" / "performance.md"
SECTION = re.compile(r"(?<=<!-- gpu -->\n).*(?=<!-- /gpu -->)", re.DOTALL)


def allowed_error(figures: Figures, name: str, precision: str) -> float:
    """As a share of the L2 norm of PyTorch's answer in f32."""
    if precision == "f32":
        return 2e-4
    rival = figures["stream"] if name == OPEN else figures["pytorch"][f"{name} {precision}"]
    return max(2e-2, 1.5 * float(rival["error"]))


def fault(figures: Figures, key: str) -> str | None:
    """Why one of Frit's entries does not count, if it does not."""
    entry, (name, precision, _) = figures["frit"][key], key.split()
    if "failure" in entry:
        return f"{key} fails: {entry['failure']}"
    allowed = allowed_error(figures, name, precision)
    return None if entry["error"] <= allowed else f"{key} is off by {entry['error']:.1e}, and may be by {allowed:.1e}"


def wrong(figures: Figures) -> list[str]:
    return [found for key in figures["frit"] if (found := fault(figures, key))]


def counted(figures: Figures, key: str) -> Figures | None:
    return figures["frit"][key] if key in figures["frit"] and not fault(figures, key) else None


def table(columns: list[str], rows: list[list[str]]) -> list[str]:
    lines = [f"| {' | '.join(cells)} |" for cells in [columns, *rows]]
    return [lines[0], "|---|" + "--:|" * (len(columns) - 1), *lines[1:], ""]


def speeds(figures: Figures) -> list[str]:
    rows, speedups = [], {}
    for key, rival in figures["pytorch"].items():
        name, precision = key.split()
        best, method = min((rival[figure], method) for figure, method in METHODS.items() if rival[figure])
        cells = [f"{name}, {precision}", "fails", f"{best:#.3g} ({method})", "", "", ""]
        if frit := counted(figures, f"{key} cuda"):
            speedups[key] = best / frit["median_ms"]
            flops = figures["frit"][f"{name} f32 cuda"].get("flops", 0)
            share = flops / frit["median_ms"] * 1e3 / figures["peaks"][precision]
            cells[1] = f"{frit['median_ms']:#.3g}"
            cells[3:] = [f"{speedups[key]:.2f}", f"{share:.0%}", f"{frit['error']:.0e} ({rival['error']:.0e})"]
        rows.append(cells)
    lines = table(["Workload", "Frit", "PyTorch's best", "Speed-up", "Share of peak", "Error (PyTorch's)"], rows)
    models = [key for key in figures["pytorch"] if not key.startswith("chain")]
    if models and all(key in speedups for key in models):
        mean = statistics.geometric_mean(speedups[key] for key in models)
        lines.append(f"Leaving chain aside, the geometric mean is {mean:.2f}.")
    losses = [" in ".join(key.split()) for key in figures["pytorch"] if speedups.get(key, 0) < 1]
    return [*lines, f"Frit loses on {', '.join(losses)}." if losses else "Frit loses on none.", ""]


def latencies(figures: Figures) -> list[str]:
    rows = []
    for precision in PRECISIONS:
        if frit := counted(figures, f"bert_b1 {precision} cuda"):
            rows.append([f"bert_b1, {precision}", *(f"{frit[key] / 1e3:.2f} s" for key in ("first_ms", "warm_ms"))])
    lines = table(["First answer", "Empty kernel cache", "Warm cache"], rows)
    if frit := counted(figures, f"{OPEN} f16 cuda"):
        rival = figures["stream"]
        rows = [
            [label, f"{frit[key]:#.3g}", f"{rival[key]:#.3g}", f"{rival[key] / frit[key]:.2f}"]
            for label, key in (("Mean", "mean_ms"), ("Median", "median_ms"))
        ]
        title = f"BERT in f16, once at each length from {LENGTHS[0]} to {LENGTHS[-1]}"
        lines += table([title, "Frit", "Eager PyTorch", "Speed-up"], rows)
    return lines


def portable(figures: Figures) -> list[str]:
    rows = []
    for name, precision in (case for case in WGPU if f"{case[0]} {case[1]} wgpu" in figures["frit"]):
        cuda, wgpu = (counted(figures, f"{name} {precision} {device}") for device in ("cuda", "wgpu"))
        if cuda and wgpu:
            times = wgpu["median_ms"], cuda["median_ms"]
            rows.append([f"{name}, {precision}", *(f"{time:#.3g}" for time in times), f"{times[0] / times[1]:.2f}"])
        else:
            rows.append([f"{name}, {precision}", "fails", "", ""])
    return table(["Frit", "wgpu", "cuda", "Ratio"], rows)


def tables(figures: Figures) -> str:
    peaks = " and ".join(f"{flops / 1e12:.0f} TFLOP/s in {key}" for key, flops in figures["peaks"].items())
    card = [f"{figures['card']}, against PyTorch {figures['torch']}. The card's peak is {peaks}.", ""]
    return "\n".join([*card, *speeds(figures), *latencies(figures), *portable(figures)])


def write_page(figures: Figures) -> None:
    PAGE.write_text(SECTION.sub(lambda _: tables(figures), PAGE.read_text()))
