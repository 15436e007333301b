"""Times quantized forms of ResNet-50 and BERT at batch 128 against the same models in f16, on an NVIDIA GPU.

usage: python -m scripts.benchmarks.gpu_quantized FRIT WORK [--save FILE]

ONNX Runtime's tools quantize them, per channel. `static` quantizes around every operator, `products` only around the matmuls
by weights, and `dynamic` finds the activations' ranges in each run. `fp8` is `products` in E4M3, with one scale for each tensor.
An error is the distance from the f32 model's answer, and stands beside that of ONNX Runtime on the same file.
"""

import argparse
import json
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime import quantization

from scripts.benchmarks.gpu import PROCESSES, Frit
from scripts.cases import read_set, relative_error
from scripts.generators.quantized import Feeds

BATCH = 128
# The rows that calibrate, and that ONNX Runtime is run on.
SAMPLES = 8
FORMS = {"resnet50": ["static"], "bert": ["static", "products", "dynamic", "fp8"]}


def export(name: str, work: Path) -> None:
    from scripts.benchmarks import gpu_peers

    model, feed = gpu_peers.seeded(lambda: getattr(gpu_peers, name)(BATCH))
    gpu_peers.write_case((gpu_peers.Call(model, lambda model, x: model(x)).eval(), feed), work / name, {0: "batch"})


def fix_batch(file: Path) -> None:
    model = onnx.load(file, load_external_data=False)
    del model.graph.value_info[:]
    for port in [*model.graph.input, *model.graph.output]:
        port.type.tensor_type.shape.dim[0].dim_value = BATCH
    onnx.save(model, file)


def quantize(name: str, form: str, work: Path) -> float:
    """Gives ONNX Runtime's error."""
    source, folder = work / name, work / f"{name}.{form}"
    shutil.copytree(source / "test_data_set_0", folder / "test_data_set_0", dirs_exist_ok=True)
    feed, expected = (
        {key: rows[:SAMPLES] for key, rows in own.items()} for own in read_set(source / "test_data_set_0")
    )
    model, target = onnx.load(source / "model.onnx"), folder / "model.onnx"
    del model.graph.value_info[:]
    weights = {tensor.name for tensor in model.graph.initializer}
    products = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    if form == "dynamic":
        quantization.quantize_dynamic(model, target, nodes_to_quantize=products, per_channel=True)
    elif form == "fp8":
        quantization.quantize_static(
            model,
            target,
            Feeds([feed]),
            activation_type=quantization.QuantType.QFLOAT8E4M3FN,
            weight_type=quantization.QuantType.QFLOAT8E4M3FN,
            calibrate_method=quantization.CalibrationMethod.Distribution,
            nodes_to_quantize=products,
        )
    else:
        quantization.quantize_static(
            model,
            target,
            Feeds([feed]),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            nodes_to_quantize=products if form == "products" else None,
        )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return relative_error(onnxruntime.InferenceSession(target, options).run(None, feed)[0], *expected.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frit", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--save", type=Path, help="write the figures as JSON, with each step's time")
    a = parser.parse_args()
    with ProcessPoolExecutor(5, mp_context=PROCESSES) as pool:
        list(pool.map(export, FORMS, [a.work] * len(FORMS)))
        jobs = {f"{name}.{form}": pool.submit(quantize, name, form, a.work) for name in FORMS for form in FORMS[name]}
        errors = {case: job.result() for case, job in jobs.items()}
        list(pool.map(fix_batch, [a.work / case / "model.onnx" for case in [*FORMS, *errors]]))

    print("| Model | Milliseconds | Speed-up over f16 | Error (ONNX Runtime's) |\n|---|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        entrants = {case: Frit(a.frit, a.work / case, "cuda", "f16", Path(scratch)) for case in [*FORMS, *errors]}
        with ThreadPoolExecutor() as threads:
            # A run without inputs ends once its kernels are compiled, and before any is timed.
            list(threads.map(lambda frit: frit.call("run"), entrants.values()))
        for case, frit in entrants.items():
            frit.figures = frit.bench(*frit.inputs, "--runs", 40)
            frit.check(counts=False)
            if "failure" in frit.figures:
                raise SystemExit(f"{case}: {frit.figures['failure']}")
            time, whole = frit.figures["median_ms"], entrants[case.split(".")[0]].figures["median_ms"]
            peer = f" ({errors[case]:.1e})" if case in errors else ""
            print(f"| {case} | {time:.2f} | {whole / time:.2f} | {frit.figures['error']:.1e}{peer} |", flush=True)
            if a.save:
                frit.figures |= json.loads(frit.call("explain", *frit.inputs, "--measure", "--json") or "{}")
                a.save.write_text(json.dumps({case: frit.figures for case, frit in entrants.items()}))


if __name__ == "__main__":
    main()
