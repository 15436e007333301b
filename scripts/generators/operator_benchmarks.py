"""Write single operators at the shapes that people use, as cases with ONNX Runtime's answers.

usage: python -m scripts.generators.operator_benchmarks OUT [NAME...]
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from scripts.cases import Tensors, write_set

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
rng = np.random.default_rng(0)


@dataclass
class Case:
    name: str
    body: str
    """ONNX text that computes `y`."""
    inputs: Tensors
    weights: Tensors = field(default_factory=dict)
    result: str = "float"

    def model(self) -> onnx.ModelProto:
        def port(name: str, x: np.ndarray) -> str:
            kind = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
            return f"{kind}{list(x.shape) or ''} {name}"

        ports = ", ".join(port(name, x) for name, x in self.inputs.items())
        model = onnx.parser.parse_model(f"{HEADER} {self.name} ({ports}) => ({self.result}[] y) {{ {self.body} }}")
        model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in self.weights.items())
        return model


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def uniform(*shape: int) -> np.ndarray:
    return rng.uniform(-0.95, 0.95, shape).astype(np.float32)


def integers(bound: int, *shape: int) -> np.ndarray:
    return rng.integers(0, bound, shape)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


def windows() -> Iterator[Case]:
    def conv(name: str, operator: str, x: tuple[int, ...], w: tuple[int, ...], scale: np.ndarray | float = 1.0) -> Case:
        return Case(name, f"y = {operator}(x, w)", {"x": normal(*x)}, {"w": normal(*w) * np.asarray(scale, np.float32)})

    # Half of the filters have decayed to nothing, as in some trained networks.
    faint = np.resize([1.0, 1e-40], (32, 1, 1, 1))
    yield conv("blur_three_channels", "Conv<group=3, pads=[15,15,15,15]>", (1, 3, 256, 256), (3, 1, 31, 31))
    yield conv("sobel", "Conv<pads=[1,1,1,1]>", (1, 1, 720, 1280), (2, 1, 3, 3))
    yield conv("fir_filter", "Conv<pads=[64,64]>", (1, 1, 48000), (1, 1, 129))
    yield conv("conv_to_rgb", "Conv<pads=[1,1,1,1]>", (1, 64, 256, 256), (3, 64, 3, 3))
    yield conv("stft_by_conv", "Conv<strides=[256]>", (1, 1, 32000), (1026, 1, 1024))
    yield conv("patch_embedding", "Conv<strides=[16,16]>", (1, 3, 224, 224), (384, 3, 16, 16))
    yield conv("depthwise_13", "Conv<group=96, pads=[6,6,6,6]>", (1, 96, 56, 56), (96, 1, 13, 13))
    yield conv("depthwise_sequence", "Conv<group=256, pads=[15,15]>", (1, 256, 500), (256, 1, 31))
    yield conv("dilated_conv", "Conv<dilations=[12,12], pads=[12,12,12,12]>", (1, 128, 33, 33), (128, 128, 3, 3))
    yield conv("conv_volume", "Conv<pads=[1,1,1,1,1,1]>", (1, 16, 32, 32, 32), (16, 16, 3, 3, 3))
    yield conv("subnormal_weights", "Conv<pads=[1,1,1,1], strides=[2,2]>", (1, 32, 64, 64), (32, 32, 3, 3), faint)
    yield conv("inverse_stft", "ConvTranspose<strides=[256]>", (1, 1026, 100), (1026, 1, 1024))
    yield conv("long_stride", "ConvTranspose<strides=[1250]>", (1, 64, 20), (64, 1, 5000))
    yield conv("upsample_to_mask", "ConvTranspose<strides=[2,2]>", (1, 24, 240, 240), (24, 1, 2, 2))
    yield conv("upsample_by_conv", "ConvTranspose<strides=[2,2], pads=[1,1,1,1]>", (1, 128, 32, 32), (128, 64, 4, 4))
    for name, operator, shape in [
        ("max_pool_one_channel", "MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>", (1, 1, 480, 640)),
        ("max_pool_13", "MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>", (1, 256, 20, 20)),
        ("max_pool_2", "MaxPool<kernel_shape=[2,2], strides=[2,2]>", (1, 64, 112, 112)),
        ("average_pool_rgb", "AveragePool<kernel_shape=[4,4], strides=[4,4]>", (1, 3, 512, 512)),
        ("moving_average", "AveragePool<kernel_shape=[25], pads=[12,12]>", (32, 7, 720)),
        ("global_pool", "GlobalAveragePool", (1, 256, 56, 56)),
        ("lrn", "LRN<size=5>", (1, 96, 55, 55)),
    ]:
        yield Case(name, f"y = {operator}(x)", {"x": normal(*shape)})


def functions() -> Iterator[Case]:
    trigonometric = ["Atan", "Asin", "Acos", "Tan", "Sin", "Sinh", "Cosh", "Asinh", "Atanh"]
    for operator in [*trigonometric, "Erf", "Softplus", "Mish", "Elu", "Round", "Sign"]:
        yield Case(operator.lower(), f"y = {operator}(x)", {"x": uniform(1_000_000)})
    yield Case("acosh", "y = Acosh(x)", {"x": uniform(1_000_000) + 2})
    pair = {"x": uniform(1_000_000) + 1, "z": uniform(1_000_000) + 1}
    yield Case("pow", "y = Pow(x, z)", pair)
    yield Case("fmod", "y = Mod<fmod=1>(x, z)", pair)
    doubles = {name: x.astype(np.float64) for name, x in pair.items()}
    yield Case("f64_arithmetic", "a = Mul(x, z) b = Sqrt(a) y = Div(b, z)", doubles, result="double")
    yield Case("f64_exp", "a = Exp(x) y = Log(a)", {"x": doubles["x"]}, result="double")
    yield Case("f64_tanh", "y = Tanh(x)", {"x": doubles["x"]}, result="double")
    longs = {"x": integers(1 << 40, 1_000_000), "z": integers(1000, 1_000_000) + 1}
    yield Case("i64_arithmetic", "a = Mul(x, z) b = Max(a, x) y = Sub(b, z)", longs, result="int64")
    yield Case("i64_mod", "y = Mod(x, z)", longs, result="int64")
    picture = {"x": integers(256, 1, 720, 1280, 3).astype(np.uint8)}
    body = "a = Cast<to=1>(x) b = Div(a, s) y = Transpose<perm=[0,3,1,2]>(b)"
    yield Case("picture_to_planes", body, picture, {"s": floats(255, 255, 255)})


def matmuls() -> Iterator[Case]:
    x, w = normal(256, 256), normal(256, 256)
    yield Case("f64_matmul", "y = MatMul(x, w)", {"x": x.astype(np.float64)}, {"w": w.astype(np.float64)}, "double")
    yield Case("i64_matmul", "y = MatMul(x, w)", {"x": integers(9, 256, 256)}, {"w": integers(9, 256, 64)}, "int64")
    yield Case("subnormal_matmul", "y = MatMul(x, w)", {"x": x}, {"w": w * np.resize(floats(1, 1e-40), 256)})
    yield Case("many_small_matmuls", "y = MatMul(x, z)", {"x": normal(20000, 4, 4), "z": normal(20000, 4, 4)})
    yield Case("points_by_matrix", "y = MatMul(x, w)", {"x": normal(200_000, 3)}, {"w": normal(3, 3)})
    yield Case("matrix_by_vector", "y = MatMul(x, z)", {"x": normal(2000, 2000), "z": normal(2000, 1)})
    yield Case(
        "einsum", 'y = Einsum<equation="bqc,bchw->bqhw">(x, z)', {"x": normal(1, 100, 64), "z": normal(1, 64, 96, 96)}
    )
    for name, operator, gates, width, steps, batch in [
        ("small_lstm", "LSTM", 4, 32, 500, 1),
        ("small_gru", "GRU", 3, 32, 500, 1),
        ("batched_lstm", "LSTM", 4, 256, 50, 16),
    ]:
        weights = {key: normal(1, gates * width, width) / np.float32(width) for key in "wr"}
        yield Case(name, f"y = {operator}<hidden_size={width}>(x, w, r)", {"x": normal(steps, batch, width)}, weights)


def reductions() -> Iterator[Case]:
    classes, logits = {"x": normal(1, 21, 512, 512)}, {"x": normal(8, 50000)}
    yield Case("arg_max_across_channels", "y = ArgMax<axis=1>(x)", classes, result="int64")
    yield Case("arg_max_of_pairs", "y = ArgMax<axis=1>(x)", {"x": normal(500_000, 2)}, result="int64")
    yield Case("softmax_across_channels", "y = Softmax<axis=1>(x)", classes)
    yield Case("softmax_of_few", "y = Softmax(x)", {"x": normal(300_000, 3)})
    yield Case("sum_of_few", "y = ReduceSum(x, a)", {"x": normal(300_000, 3)}, {"a": ints(1)})
    yield Case("log_sum_exp", "y = ReduceLogSumExp(x, a)", logits, {"a": ints(1)})
    yield Case(
        "f64_mean", "y = ReduceMean(x, a)", {"x": normal(1000, 1000).astype(np.float64)}, {"a": ints(0)}, "double"
    )
    yield Case("f64_softmax", "y = Softmax(x)", {"x": normal(1000, 200).astype(np.float64)}, result="double")
    yield Case("i64_sum", "y = ReduceSum(x, a)", {"x": integers(99, 1000, 1000)}, {"a": ints(1)}, "int64")
    yield Case("cumulative_sum", "y = CumSum(x, a)", logits, {"a": np.array(1)})
    yield Case("top_50", "y, i = TopK(x, k)", logits, {"k": ints(50)})
    yield Case("sort", "y, i = TopK(x, k)", logits, {"k": ints(50000)})
    yield Case("nearest_neighbors", "y, i = TopK<largest=0>(x, k)", {"x": normal(1024, 1024)}, {"k": ints(20)})
    body = "y = InstanceNormalization(x, s, b)"
    yield Case("instance_norm", body, {"x": normal(1, 32, 256, 256)}, {"s": normal(32), "b": normal(32)})


def moves() -> Iterator[Case]:
    picture, features = {"x": normal(1, 3, 720, 1280)}, {"x": normal(1, 64, 128, 128)}
    for mode in ("nearest", "linear", "cubic"):
        body = f'y = Resize<mode="{mode}">(x, "", "", s)'
        yield Case(f"shrink_{mode}", body, picture, {"s": ints(1, 3, 384, 640)})
        yield Case(f"enlarge_{mode}", body, features, {"s": ints(1, 64, 256, 256)})
    yield Case("grid_sample", "y = GridSample(x, g)", features | {"g": uniform(1, 128, 128, 2)})
    yield Case("warp_picture", "y = GridSample(x, g)", picture | {"g": uniform(1, 512, 512, 2)})
    corners = uniform(100, 2) * 30 + 40
    boxes = {"r": np.concatenate([corners, corners + 40], 1), "b": integers(1, 100)}
    yield Case(
        "roi_align", "y = RoiAlign<output_height=7, output_width=7, sampling_ratio=2>(x, r, b)", features | boxes
    )
    yield Case("reflect_pad", 'y = Pad<mode="reflect">(x, p)', features, {"p": ints(0, 0, 3, 3, 0, 0, 3, 3)})
    yield Case("pixel_shuffle", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', features)
    yield Case("tile", "y = Tile(x, r)", {"x": normal(100_000, 2)}, {"r": ints(1, 8)})
    yield Case("embedding", "y = Gather(w, x)", {"x": integers(50000, 20000)}, {"w": normal(50000, 16)})
    yield Case("gather_columns", "y = Gather<axis=1>(x, i)", {"x": normal(2000, 500), "i": integers(500, 200)})
    yield Case(
        "gather_elements", "y = GatherElements<axis=1>(x, i)", {"x": normal(1000, 500), "i": integers(500, 1000, 500)}
    )
    yield Case("gather_points", "y = GatherND(x, i)", {"x": normal(500, 500), "i": integers(500, 200_000, 2)})
    points = np.stack(np.divmod(rng.permutation(250_000)[:100_000], 500), 1)
    yield Case("scatter_points", "y = ScatterND(x, i, u)", {"x": normal(500, 500), "i": points, "u": normal(100_000)})
    yield Case("one_hot", "y = OneHot(x, d, v)", {"x": integers(100, 10000)}, {"d": np.array(100), "v": floats(0, 1)})
    yield Case("non_zero", "y = NonZero(x)", {"x": normal(1000, 1000) > 1}, result="int64")
    yield Case("compress", "y = Compress<axis=0>(x, c)", {"x": normal(100_000, 6), "c": normal(100_000) > 0})
    yield Case("unique", "y = Unique(x)", {"x": integers(5000, 100_000)}, result="int64")
    corners = uniform(1, 5000, 2) * 300
    boxes = {"b": np.concatenate([corners, corners + 60], 2), "s": uniform(1, 1, 5000)}
    yield Case("nms", "y = NonMaxSuppression(b, s, n, t)", boxes, {"n": ints(300), "t": floats(0.5)}, "int64")
    frames = {"hop": np.array(128), "w": np.hanning(512).astype(np.float32)}
    yield Case("stft", "y = STFT(x, hop, w)", {"x": normal(1, 48000, 1)}, frames)
    collect = """empty = SequenceEmpty()
        rows = Loop<body = step (int64 i, bool go, seq(float[64]) so_far) => (bool on, seq(float[64]) more) {
            on = Identity(go)  more = SequenceInsert(so_far, x) }>(trips, "", empty)
        y = ConcatFromSequence<axis=0>(rows)"""
    yield Case("collect_in_a_loop", collect, {"x": normal(64), "trips": np.array(2000)})
    iterate = """y = Loop<body = step (int64 i, bool go, float[64] a) => (bool on, float[64] b) {
            on = Identity(go)  t = Tanh(a)  b = Add(t, x) }>(trips, "", x)"""
    yield Case("short_loop_body", iterate, {"x": normal(64), "trips": np.array(2000)})


def forest(trees: int, leaves: int, features: int, balanced: bool) -> str:
    """Boosted trees that grow level by level, as XGBoost's do, or leaf by leaf, as LightGBM's do."""
    rows = []
    for tree in range(trees):
        children: dict[int, int] = {}
        open_nodes = [0]
        while len(open_nodes) < leaves:
            node = open_nodes.pop(0 if balanced else rng.integers(len(open_nodes)))
            children[node] = 2 * len(children) + 1
            open_nodes += [children[node], children[node] + 1]
        rows += [(tree, node, children.get(node, 0)) for node in range(2 * leaves - 1)]
    owner, number, child = np.array(rows).T
    leaf = child == 0
    lists = {
        "nodes_treeids": owner,
        "nodes_nodeids": number,
        "nodes_featureids": integers(features, len(leaf)),
        "nodes_values": rng.standard_normal(len(leaf)).round(3),
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": child,
        "nodes_falsenodeids": np.where(leaf, 0, child + 1),
        "target_treeids": owner[leaf],
        "target_nodeids": number[leaf],
        "target_ids": 0 * number[leaf],
        "target_weights": rng.standard_normal(leaf.sum()).round(3),
    }
    attributes = ", ".join(f"{key} = {values.tolist()}".replace("'", '"') for key, values in lists.items())
    return f"y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, {attributes}>(x)"


def tables() -> Iterator[Case]:
    for name, trees, leaves, balanced in [
        ("forest_100", 100, 64, True),
        ("forest_1000", 1000, 64, True),
        ("ragged_forest", 300, 255, False),
    ]:
        body = forest(trees, leaves, 40, balanced)
        yield Case(f"{name}_one_row", body, {"x": normal(1, 40)})
        yield Case(f"{name}_many_rows", body, {"x": normal(10000, 40)})
    keys = list(range(5000))
    body = f"y = ai.onnx.ml.LabelEncoder<keys_int64s={keys}, values_int64s={keys[::-1]}>(x)"
    yield Case("many_labels", body, {"x": integers(5000, 5000)}, result="int64")
    body = f"y = ai.onnx.ml.OneHotEncoder<cats_int64s={keys[:200]}>(x)"
    yield Case("one_hot_encoder", body, {"x": integers(200, 5000)})
    vectors, weights = (normal(count).astype(float).round(3).tolist() for count in (500 * 20, 500))
    body = f"""y = ai.onnx.ml.SVMRegressor<kernel_type="RBF", kernel_params=[0.05, 0.0, 3.0], n_supports=500,
        support_vectors={vectors}, coefficients={weights}, rho=[0.5]>(x)"""
    yield Case("svm", body, {"x": normal(1000, 20)})


def main(out: Path, names: list[str]) -> None:
    import onnxruntime

    for family in (windows, functions, matmuls, reductions, moves, tables):
        for case in family():
            if names and case.name not in names:
                continue
            model = case.model()
            (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, case.inputs)
            write_set(out / case.name / "test_data_set_0", case.inputs, {"y": y})
            onnx.save(model, out / case.name / "model.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:]) if len(sys.argv) > 1 else sys.exit(__doc__)
