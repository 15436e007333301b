"""Times Frit's own kernels for a large matmul and for causal attention in f16, beside PyTorch's, on an NVIDIA GPU.

usage: python -m scripts.benchmarks.gpu_kernels FRIT

Both sides get random operands, and their figure is that of the kernel alone. Frit may not use cuBLASLt.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from triton.testing import do_bench_cudagraph

SIDE = 8192
HEADS = (4, 16, 4096, 128)


def frit_ms(
    frit: str, node: onnx.NodeProto, inputs: dict[str, torch.Tensor], weights: dict[str, torch.Tensor]
) -> float:
    """That of the model's slowest step. The others convert its inputs and its output."""
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, x.shape) for name, x in inputs.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, None)
    constants = [numpy_helper.from_array(x.cpu().numpy(), name) for name, x in weights.items()]
    graph = helper.make_graph([node], "kernel", ports, [output], constants)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), f"{folder}/model.onnx")
        np.savez(f"{folder}/inputs.npz", **{name: x.cpu().numpy() for name, x in inputs.items()})
        flags = ["--inputs", f"{folder}/inputs.npz", "--device", "cuda", "--precision", "f16", "--measure", "--json"]
        command, environment = [frit, "explain", f"{folder}/model.onnx", *flags], os.environ | {"FRIT_CUBLASLT": "off"}
        steps = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)["steps"]
    return max(float(step["ms"]) for step in steps)


def report(name: str, flops: float, own_ms: float, peer: Callable[[], object]) -> None:
    own, theirs = (flops / ms / 1e9 for ms in (own_ms, do_bench_cudagraph(peer, return_mode="median")))
    print(f"| {name} | {own:.0f} | {theirs:.0f} | {own / theirs:.0%} |", flush=True)


def main(frit: str) -> None:
    print(f"{torch.cuda.get_device_name()}\n\n| TFLOP/s | Frit | PyTorch | Ratio |\n|---|--:|--:|--:|")
    torch.backends.cuda.preferred_blas_library("cublaslt")
    x, w = torch.randn(2, SIDE, SIDE, dtype=torch.float16, device="cuda")
    own = frit_ms(frit, helper.make_node("MatMul", ["x", "w"], ["y"]), {"x": x}, {"w": w})
    report("matmul", 2 * SIDE**3, own, lambda: x @ w.T)

    q, k, v = torch.randn(3, *HEADS, dtype=torch.float16, device="cuda")
    own = frit_ms(frit, helper.make_node("Attention", list("qkv"), ["y"], is_causal=1), {"q": q, "k": k, "v": v}, {})
    # Only the unmasked half counts.
    flops = 2 * q.numel() * HEADS[2]
    report("attention", flops, own, lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))


if __name__ == "__main__":
    main(sys.argv[1])
