"""Time PyTorch on a GPU, and export the same models for Frit. Weights are seeded: no download.

usage: python -m scripts.benchmarks.gpu_peers time NAME f32|f16     one JSON line: eager, CUDA graph, torch.compile, error against f32
       python -m scripts.benchmarks.gpu_peers export NAME OUT       an ONNX case in f32, with PyTorch's answer

Inputs and outputs stay on the device. Each timed call ends with a synchronize. f32 means no TF32.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from scripts.cases import relative_error, write_set

Workload = tuple[torch.nn.Module, dict[str, torch.Tensor]]


class Call(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


def bert(batch: int) -> Workload:
    from transformers import BertConfig, BertModel

    model = Call(BertModel(BertConfig()), lambda m, ids: m(input_ids=ids).last_hidden_state)
    return model, {"input_ids": torch.randint(1000, 20000, (batch, 128))}


def bert_open() -> Workload:
    """BERT as a server runs it: with a mask, and exported for any batch and length."""
    from transformers import BertConfig, BertModel

    model = Call(BertModel(BertConfig()), lambda m, ids, mask: m(input_ids=ids, attention_mask=mask).last_hidden_state)
    mask = (torch.arange(77) < torch.tensor([[77], [50]])).long()
    return model, {"input_ids": torch.randint(1000, 20000, (2, 77)), "attention_mask": mask}


def resnet50(batch: int) -> Workload:
    import timm

    model = timm.create_model("resnet50", zero_init_last=False)
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    model.train()(torch.randn(4, 3, 224, 224))
    image = torch.randn(batch, 3, 224, 224)
    return model.to(memory_format=torch.channels_last), {"image": image.to(memory_format=torch.channels_last)}


def chain() -> Workload:
    layers = [torch.nn.Linear(128, 128, bias=False) for _ in range(64)]
    for layer in layers:
        torch.nn.init.normal_(layer.weight, std=0.125)
    return torch.nn.Sequential(*(m for layer in layers for m in (layer, torch.nn.ReLU()))), {"x": torch.randn(16, 128)}


def gcn() -> Workload:
    """Three layers of mean aggregation and matmul, at the size of ogbn-arxiv."""
    nodes, edges = 169_343, 1_166_243

    def call(layers: torch.nn.ModuleList, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        source, target = ends
        count = x.new_zeros(nodes).scatter_add(0, target, x.new_ones(edges)).clamp(min=1)[:, None]
        for layer in layers:
            messages = x.index_select(0, source)
            x = layer(torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(messages), messages) / count).relu()
        return x

    ends = torch.stack([torch.randint(nodes, (edges,)), (nodes * torch.rand(edges) ** 1.5).long().clamp(max=nodes - 1)])
    layers = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in range(3))
    return Call(layers, call), {"x": torch.randn(nodes, 128), "edge_index": ends}


def sam3_encoder() -> Workload:
    from transformers.models.sam3.configuration_sam3 import Sam3DETREncoderConfig
    from transformers.models.sam3.modeling_sam3 import Sam3DetrEncoder

    def call(encoder: torch.nn.Module, image: torch.Tensor, position: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return encoder(vision_features=[image], vision_pos_embeds=[position], text_features=text).last_hidden_state

    inputs = {
        "image": torch.randn(1, 256, 72, 72),
        "position": torch.randn(1, 256, 72, 72),
        "text": torch.randn(1, 32, 256),
    }
    return Call(Sam3DetrEncoder._from_config(Sam3DETREncoderConfig(), attn_implementation="sdpa"), call), inputs


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "chain": chain,
    "bert_b1": lambda: bert(1),
    "bert_b32": lambda: bert(32),
    "resnet50_b1": lambda: resnet50(1),
    "resnet50_b32": lambda: resnet50(32),
    "gcn": gcn,
    "sam3_encoder": sam3_encoder,
    "bert_open": bert_open,
}
OPEN_AXES = {"bert_open": {0: "batch", 1: "sequence"}}
DTYPES = {"f32": torch.float32, "f16": torch.float16}


def median_ms(run: Callable[[], object], runs: int = 100) -> float:
    samples = []
    for _ in range(runs + runs // 10):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e3)
    return round(statistics.median(samples[-runs:]), 3)


class Rival:
    """A workload on the GPU. Its three phases are apart so that several can compile at once and be timed alone."""

    def __init__(self, workload: Workload, dtype: torch.dtype) -> None:
        """Runs it eagerly, which has cuDNN time its algorithms."""
        model, feed = workload
        exact = model.cuda()(*(t.cuda() for t in feed.values())).cpu().numpy()
        self.model = model.to(dtype)
        self.inputs = [t.to("cuda", dtype) if t.is_floating_point() else t.cuda() for t in feed.values()]
        self.row: dict[str, object] = {"error": relative_error(self.model(*self.inputs).float().cpu().numpy(), exact)}
        self.compiled = torch.compile(self.model, mode="reduce-overhead", dynamic=False)

    def compile(self) -> None:
        start = time.perf_counter()
        self.compiled(*self.inputs)
        self.row["compile_s"] = round(time.perf_counter() - start, 1)

    def measure(self, runs: int = 100) -> dict[str, object]:
        self.row["eager_ms"] = median_ms(lambda: self.model(*self.inputs), runs)
        self.row["compiled_ms"] = median_ms(lambda: self.compiled(*self.inputs), runs)
        try:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.model(*self.inputs)
            self.row["graph_ms"] = median_ms(graph.replay, runs)
        except RuntimeError:  # the model's own code talks to the host, so it cannot be captured
            self.row["graph_ms"] = None
        return self.row


def seeded(builder: Callable[[], Workload]) -> Workload:
    """It also sets PyTorch up for inference in true f32."""
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    model, feed = builder()
    return model.eval(), feed


def build(name: str) -> Workload:
    return seeded(WORKLOADS[name])


def write_case(workload: Workload, folder: Path, open_axes: dict[int, str] | None = None) -> None:
    model, feed = workload
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model, tuple(feed.values()), folder / "model.onnx", input_names=list(feed), output_names=["out"],
        dynamic_shapes=open_axes and (tuple(open_axes for _ in feed),), opset_version=18, verbose=False,
    )  # fmt: skip
    # With its search on, cuDNN would keep what it finds while others use the GPU.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        answer = model.to(device)(*(tensor.to(device) for tensor in feed.values())).cpu().numpy()
    write_set(folder / "test_data_set_0", {key: tensor.numpy() for key, tensor in feed.items()}, {"out": answer})


def export(name: str, out: Path) -> None:
    write_case(build(name), out / name, OPEN_AXES.get(name))


def main(verb: str, name: str, argument: str) -> None:
    if verb == "export":
        export(name, Path(argument))
        return
    rival = Rival(build(name), DTYPES[argument])
    rival.compile()
    print(json.dumps({"model": name, "precision": argument, "gpu": torch.cuda.get_device_name()} | rival.measure()))


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("time", "export") or sys.argv[2] not in WORKLOADS:
        sys.exit(f"{__doc__}\nnames: {' '.join(WORKLOADS)}")
    main(*sys.argv[1:])
