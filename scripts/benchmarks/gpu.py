"""Time Frit against PyTorch on an NVIDIA GPU, check Frit's answers, and put the tables into docs/performance.md.

PyTorch's workloads are exported and compiled side by side. Then everything is timed alone on the GPU, with inputs and
outputs that stay there and a wait after each run. The exit status is 1 if Frit fails a workload or gets one wrong.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from scripts.benchmarks.gpu_tables import LENGTHS, OPEN, PRECISIONS, WGPU, WORKLOADS, Figures, tables, write_page, wrong
from scripts.cases import relative_error

ROOT = Path(__file__).resolve().parents[2]
RUNS = 100
PROCESSES = multiprocessing.get_context("spawn")


def export(name: str, models: Path) -> None:
    from scripts.benchmarks import gpu_peers

    gpu_peers.export(name, models)


def rival(pipe: Connection, gpu: Lock, name: str, precision: str) -> None:
    """Compiles one workload, and times it when it is told to."""
    import torch

    from scripts.benchmarks import gpu_peers

    workload = gpu_peers.build(name)
    # cuDNN picks its algorithms by timing them, which others on the GPU would spoil.
    convolves = any(isinstance(module, torch.nn.Conv2d) for module in workload[0].modules())
    with gpu if convolves else nullcontext():
        entrant = gpu_peers.Rival(workload, gpu_peers.DTYPES[precision])
    entrant.compile()
    pipe.send("ready")
    pipe.recv()
    pipe.send(entrant.measure())


def stream_and_peaks(pipe: Connection) -> None:
    """Times eager BERT in f16 once at each length, and a large product in each precision."""
    import torch

    from scripts.benchmarks import gpu_peers

    entrant = gpu_peers.Rival(gpu_peers.build(OPEN), torch.float16)
    lengths = [LENGTHS[at] for at in torch.randperm(len(LENGTHS))]

    def request(length: int) -> float:
        ones = torch.ones(1, length, dtype=torch.int64, device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        entrant.model(ones, ones)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    def peak(dtype: torch.dtype, side: int) -> float:
        matrix = torch.randn(side, side, dtype=dtype, device="cuda")
        return 2 * side**3 / gpu_peers.median_ms(lambda: matrix @ matrix) * 1e3

    # PyTorch prepares kernels and plans for each new length, and is not charged for that.
    for length in lengths:
        request(length)
    pipe.send("ready")
    pipe.recv()
    times = [request(length) for length in lengths]
    peaks = {"f32": peak(torch.float32, 4096), "f16": peak(torch.float16, 8192)}
    stream = {"mean_ms": float(np.mean(times)), "median_ms": float(np.median(times))} | entrant.row
    pipe.send({"card": torch.cuda.get_device_name(), "torch": torch.__version__, "peaks": peaks, "stream": stream})


def start(work: Callable[..., None], *arguments: object) -> Connection:
    ours, theirs = PROCESSES.Pipe()
    PROCESSES.Process(target=work, args=(theirs, *arguments)).start()
    theirs.close()
    return ours


def time_pytorch(names: list[str], models: Path, note: Callable[[str], None]) -> Figures:
    """Also exports the models that are missing."""
    missing = [name for name in [*names, OPEN] if not (models / name / "model.onnx").exists()]
    exports = [PROCESSES.Process(target=export, args=(name, models)) for name in missing]
    for process in exports:
        process.start()
    gpu = PROCESSES.Lock()
    pipes = {f"{name} {precision}": start(rival, gpu, name, precision) for name in names for precision in PRECISIONS}
    pipes["machine"] = start(stream_and_peaks)
    try:
        for key, pipe in pipes.items():
            pipe.recv()
            note(f"PyTorch {key} is ready")
        for process in exports:
            process.join()
        figures = {}
        for key, pipe in pipes.items():
            pipe.send("go")
            figures[key] = pipe.recv()
            note(f"PyTorch {key}: {figures[key]}")
    except EOFError:
        sys.exit("one of PyTorch's processes failed")
    finally:
        for child in PROCESSES.active_children():
            child.terminate()
            child.join()
    return dict(figures.pop("machine")) | {"pytorch": figures}


class Frit:
    """One workload on one device, with a kernel cache of its own that starts empty."""

    def __init__(self, program: Path, case: Path, device: str, precision: str, scratch: Path) -> None:
        self.program, self.case, self.folder = program, case, Path(tempfile.mkdtemp(dir=scratch))
        self.settings = [case / "model.onnx", "--device", device, "--precision", precision]
        self.inputs = ["--inputs", case / "test_data_set_0"]
        self.figures: dict[str, Any] = {}

    def call(self, verb: str, *arguments: object) -> str | None:
        command = [str(word) for word in (self.program, verb, *self.settings, *arguments)]
        cache = {"FRIT_CACHE_DIR": str(self.folder / "cache")}
        done = subprocess.run(command, check=False, capture_output=True, text=True, env=os.environ | cache)
        if done.returncode != 0:
            self.figures["failure"] = done.stderr.strip()
        return done.stdout if done.returncode == 0 else None

    def bench(self, *arguments: object) -> dict[str, Any]:
        return dict(json.loads(self.call("bench", "--json", *arguments) or "{}"))

    def check(self, counts: bool) -> None:
        """Finds the error of the kernels that were timed, and perhaps their arithmetic."""
        if self.call("run", *self.inputs, "--strict", "-o", self.folder / "out.npy") is not None:
            expected = numpy_helper.to_array(onnx.load_tensor(self.case / "test_data_set_0" / "output_0.pb"))
            self.figures["error"] = relative_error(np.load(self.folder / "out.npy"), expected)
        if counts and (explanation := self.call("explain", *self.inputs, "--json")):
            self.figures["flops"] = sum(step["flops"] for step in json.loads(explanation)["steps"])


def time_frit(program: Path, names: list[str], models: Path, scratch: Path, note: Callable[[str], None]) -> Figures:
    entries = [(name, "cuda", precision) for name in names for precision in PRECISIONS]
    entries += [(OPEN, "cuda", "f16"), *((name, "wgpu", precision) for name, precision in WGPU if name in names)]
    entrants = {}
    for name, device, precision in entries:
        key = f"{name} {precision} {device}"
        frit = entrants[key] = Frit(program, models / name, device, precision, scratch)
        if name == OPEN:
            frit.figures |= frit.bench("--vary", f"sequence={LENGTHS[0]}..{LENGTHS[-1]}", "--runs", len(LENGTHS))
        else:
            frit.figures |= frit.bench(*frit.inputs, "--runs", RUNS)
        if name == "bert_b1" and device == "cuda":
            frit.figures["warm_ms"] = frit.bench(*frit.inputs, "--runs", 1).get("first_ms")
        note(f"Frit {key}: {frit.figures}")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: entrants[key].check(counts=key.endswith("f32 cuda")), entrants))
    return {"frit": {key: frit.figures for key, frit in entrants.items()}}


def compare(args: argparse.Namespace) -> Figures:
    began = time.perf_counter()

    def note(text: str) -> None:
        print(f"{time.perf_counter() - began:4.0f} s  {text}", file=sys.stderr, flush=True)

    if args.frit is None:
        subprocess.run(["cargo", "build", "--release", "-p", "frit-cli"], cwd=ROOT, check=True)
    program = (args.frit or Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / "frit").resolve()
    # There are about as many processes as cores, so each keeps to a few threads.
    os.environ.update(OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="1")
    figures = time_pytorch(args.only, args.models, note)
    with tempfile.TemporaryDirectory() as scratch:
        figures |= time_frit(program, args.only, args.models, Path(scratch), note)
    note("done")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frit", type=Path, help="the frit executable; by default a release build is made")
    parser.add_argument("--models", type=Path, default=ROOT / ".cache" / "gpu", help="where the exports are kept")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="time these, and write no page")
    parser.add_argument("--save", type=Path, help="also write the figures to this JSON file")
    parser.add_argument("--load", type=Path, help="take the figures from such a file, which needs no GPU")
    args = parser.parse_args()
    figures = json.loads(args.load.read_text()) if args.load else compare(args)
    if args.save:
        args.save.write_text(json.dumps(figures, indent=1))
    print(tables(figures))
    if all(f"{name} f32" in figures["pytorch"] for name in WORKLOADS):
        write_page(figures)
    if faults := wrong(figures):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
