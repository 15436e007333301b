"""Small models for the tests, written in ONNX's text form."""

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray


def model(graph: str, opset: int = 23) -> bytes:
    return parsed(graph, opset).SerializeToString()


def parsed(graph: str, opset: int = 23) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": {opset}]>\n{graph}')


def normal(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layer(seed: int = 1) -> onnx.ModelProto:
    """`y` is relu(x w), for the 64 by 96 weight that `normal` gives this seed, and `total` sums its rows."""
    made = parsed("""layer (float[rows, 64] x) => (float[rows, 96] y, float[rows] total) <int64[1] last = {1}> {
        product = MatMul(x, w)
        y = Relu(product)
        total = ReduceSum<keepdims = 0>(y, last)
    }""")
    made.graph.initializer.append(onnx.numpy_helper.from_array(normal(64, 96, seed=seed), "w"))
    return made


def check_layer(y: NDArray[np.float32], x: NDArray[np.float32], seed: int = 1) -> None:
    np.testing.assert_allclose(y, np.maximum(x @ normal(64, 96, seed=seed), 0), rtol=1e-4, atol=1e-4)


LAYER = layer().SerializeToString()

# It negates `x` as many times as it is told, so a large count never ends.
LOOP = model("""negate (int64 count, float[4] x) => (float[4] y) <bool go = {1}> {
    y = Loop(count, go, x) <body = step (int64 index, bool on, float[4] old) => (bool still, float[4] new) {
        still = Identity(on)
        new = Neg(old)
    }>
}""")
ENDLESS = {"count": np.array(1 << 60), "x": normal(4)}
ONCE = {"count": np.array(1), "x": normal(4)}
