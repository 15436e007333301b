"""Build the model zoo: models that people deploy, as ONNX cases with ONNX Runtime's answers.

usage: python -m scripts.generators.zoo OUT [NAME ...]

A NAME such as timm.resnet18 gives that network with seeded weights. test_data_set_0 of each case is the benchmark shape; the later sets try other shapes.
"""

import functools
import shutil
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

from scripts.cases import Tensors, write_set

Builder = Callable[[Path], list[Tensors]]
Dim = torch.export.Dim
rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def text(batch: int, length: int, token_types: bool = False) -> Tensors:
    """Random tokens; every row but the first is padded."""
    mask = np.ones((batch, length), np.int64)
    for row in range(1, batch):
        mask[row, rng.integers(length // 2, length) :] = 0
    feed = {"input_ids": rng.integers(1000, 20000, (batch, length)), "attention_mask": mask}
    return feed | {"token_type_ids": np.zeros_like(mask)} if token_types else feed


class Pick(torch.nn.Module):
    """Call a transformers model with named inputs and keep some of its outputs."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors)))
        return tuple(result[name] for name in self.outputs)


def export(module: torch.nn.Module, path: Path, feed: Tensors, outputs: list[str], dynamic: object = None) -> None:
    torch.onnx.export(
        module.eval(),
        tuple(torch.from_numpy(array) for array in feed.values()),
        path,
        input_names=list(feed),
        output_names=outputs,
        dynamic_shapes=dynamic,
        opset_version=18,
        verbose=False,
    )


def export_hf(model: torch.nn.Module, path: Path, feed: Tensors, outputs: list[str], axes: dict[int, str]) -> None:
    dynamic = (tuple(axes for _ in feed),) if axes else None
    export(Pick(model, list(feed), outputs), path, feed, outputs, dynamic)


def minilm(path: Path, file: str = "model.onnx") -> list[Tensors]:
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)
    return [text(1, 128, True), text(1, 9, True), text(8, 61, True)]


def bert(path: Path) -> list[Tensors]:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("google-bert/bert-base-uncased")
    export_hf(model, path, text(2, 16), ["last_hidden_state"], {0: "batch", 1: "length"})
    return [text(1, 128), text(3, 37)]


def resnet50(path: Path) -> list[Tensors]:
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    export(model, path, {"image": normal(2, 3, 224, 224)}, ["logits"], ({0: "batch"},))
    return [{"image": normal(batch, 3, 224, 224)} for batch in (1, 3)]


def seeded_network(path: Path, name: str) -> list[Tensors]:
    """One of timm's, with seeded weights and batch statistics fitted to noise."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # A residual branch starts with a scale of zero, which would leave it no weights.
            torch.nn.init.ones_(layer.weight)
            layer.momentum = 1.0
    model.train()(torch.from_numpy(normal(8, 3, 224, 224)))
    export(model, path, {"image": normal(2, 3, 224, 224)}, ["logits"], ({0: "batch"},))
    return [{"image": normal(batch, 3, 224, 224)} for batch in (1, 3)]


def vit(path: Path) -> list[Tensors]:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export_hf(model, path, {"pixel_values": normal(2, 3, 224, 224)}, ["logits"], {0: "batch"})
    return [{"pixel_values": normal(batch, 3, 224, 224)} for batch in (1, 2)]


def whisper_encoder(path: Path) -> list[Tensors]:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("openai/whisper-tiny").encoder
    feed = {"input_features": normal(1, 80, 3000) * np.float32(0.4)}
    export_hf(model, path, feed, ["last_hidden_state"], {})
    return [feed]


def detr(path: Path) -> list[Tensors]:
    from transformers import AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    feed = {"pixel_values": normal(1, 3, 480, 640)}
    export_hf(model, path, feed, ["logits", "pred_boxes"], {})
    return [feed]


def smollm_decode(path: Path) -> list[Tensors]:
    """One step of a language model whose key/value cache goes in and comes out."""
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    config = model.config
    slots = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            ids, mask, positions, *past = tensors
            cache = DynamicCache(zip(past[::2], past[1::2]), config=config)
            out = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
            return out.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    def feed(new: int, past: int) -> Tensors:
        shape = (1, config.num_key_value_heads, past, config.hidden_size // config.num_attention_heads)
        return {
            "input_ids": rng.integers(1000, 20000, (1, new)),
            "attention_mask": np.ones((1, past + new), np.int64),
            "position_ids": np.arange(past, past + new)[None],
        } | {f"past_key_values.{slot}": normal(*shape) * np.float32(0.3) for slot in slots}

    dynamic = (({1: Dim.DYNAMIC},) * 3 + ({2: Dim.DYNAMIC},) * len(slots),)
    export(Step(), path, feed(3, 5), ["logits"] + [f"present.{slot}" for slot in slots], dynamic)
    return [feed(1, 128), feed(17, 0), feed(1, 17)]


def piper(path: Path) -> list[Tensors]:
    """Speech synthesis: the output's length depends on the data. Both noise scales are zero."""
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copy(hf_hub_download("rhasspy/piper-voices", file), path)
    scales = np.array([0, 1, 0], np.float32)
    return [
        {"input": rng.integers(10, 120, (1, n)), "input_lengths": np.array([n]), "scales": scales} for n in (100, 23)
    ]


def graphsage(path: Path) -> list[Tensors]:
    """Message passing as graph libraries export it (gather, scatter, matmul), with seeded weights."""

    class Sage(torch.nn.Module):
        def __init__(self, widths: list[int]) -> None:
            super().__init__()
            pairs = list(pairwise(widths))
            self.neighbors = torch.nn.ModuleList(torch.nn.Linear(*pair) for pair in pairs)
            self.own = torch.nn.ModuleList(torch.nn.Linear(*pair, bias=False) for pair in pairs)

        def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
            source, target = edge_index
            for layer, (neighbors, own) in enumerate(zip(self.neighbors, self.own)):
                x = x.relu() if layer else x
                messages = x.index_select(0, source)
                count = x.new_zeros(x.shape[0]).scatter_add(0, target, x.new_ones(target.shape[0]))
                total = torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(messages), messages)
                x = neighbors(total / count.clamp(min=1)[:, None]) + own(x)
            return x

    def feed(nodes: int, edges: int) -> Tensors:
        ends = np.stack([rng.integers(0, nodes, edges), (nodes * rng.random(edges) ** 2).astype(np.int64)])
        return {"x": normal(nodes, 128), "edge_index": ends}

    torch.manual_seed(0)
    export(Sage([128, 128, 128, 40]), path, feed(50, 200), ["out"], ({0: "nodes"}, {1: "edges"}))
    return [feed(20_000, 200_000), feed(301, 997)]


def chain(path: Path) -> list[Tensors]:
    """64 small layers of matmul and ReLU: what a runtime spends between its kernels."""
    nodes, weights = [], []
    for layer in range(64):
        weights.append(numpy_helper.from_array(normal(128, 128) * np.float32(0.125), f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"h{layer}"]))
        nodes.append(helper.make_node("Relu", [f"h{layer}"], [f"x{layer + 1}"]))
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [16, 128]) for name in ("x0", "x64"))
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return [{"x0": normal(16, 128)}]


ZOO: dict[str, Builder] = {
    "chain": chain,
    "minilm": minilm,
    "minilm_int8": lambda path: minilm(path, "model_quantized.onnx"),
    "bert": bert,
    "resnet50": resnet50,
    "mobilenet": lambda path: seeded_network(path, "mobilenetv3_large_100"),
    "vit": vit,
    "whisper_encoder": whisper_encoder,
    "detr": detr,
    "smollm_decode": smollm_decode,
    "piper": piper,
    "graphsage": graphsage,
}


def build(builder: Builder, folder: Path) -> None:
    import onnxruntime as ort

    global rng
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    feeds = builder(folder / "model.onnx")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(folder / "model.onnx", options)
    names = [output.name for output in session.get_outputs()]
    for index, feed in enumerate(feeds):
        write_set(folder / f"test_data_set_{index}", feed, dict(zip(names, session.run(None, feed))))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"{__doc__}\nnames: {' '.join(ZOO)}")
    for name in sys.argv[2:] or ZOO:
        builder = ZOO.get(name) or functools.partial(seeded_network, name=name.removeprefix("timm."))
        build(builder, Path(sys.argv[1]) / name)
        print("built", name, flush=True)
