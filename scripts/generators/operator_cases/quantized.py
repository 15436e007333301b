"""Quantized operators of the default domain, and their relatives in com.microsoft."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from .images import ceil_mode, window
from .recipe import Case, Dice, Inputs, Weight, recipe

MICROSOFT = "com.microsoft"


def parameters(d: Dice, dtype: DTypeLike, about: float = 0.02) -> list[Weight]:
    """One scale and one zero point."""
    return [d.scale(about=about), Weight(d.codes(dtype, 1).reshape(()))]


def operand_types(d: Dice) -> tuple[DTypeLike, DTypeLike]:
    options: list[tuple[DTypeLike, DTypeLike]] = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
    return d.pick(*options)


@recipe
def quantize_linear(d: Dice) -> Case:
    opset, dtype, axis = d.pick(10, 13, 21), d.pick(np.uint8, np.int8), d.pick(1, -1)
    attributes: dict[str, Any] = {}
    shape: list[int] = []
    batch = None
    if opset >= 13 and d.coin():
        attributes, shape = {"axis": axis}, [7]
    elif opset >= 21:
        batch, attributes = 2, {"axis": axis, "block_size": 3}
        shape = [2, 3, 7] if axis == 1 else [2, 7, 3]
    weights = [d.scale(*shape, about=0.005), d.maybe(d.weight_codes(dtype, *shape))]
    domain = d.pick("", MICROSOFT) if opset == 13 else ""

    def x() -> list[int]:
        return [batch or d.between(1, 4), 7, 7]

    if d.coin():
        return Case("QuantizeLinear", opset, lambda: [d.floats(*x()), *weights], attributes, domain=domain)
    return Case("DequantizeLinear", opset, lambda: [d.codes(dtype, *x()), *weights], attributes, domain=domain)


@recipe
def dynamic_quantize_linear(d: Dice) -> Case:
    def inputs() -> Inputs:
        return [d.floats(*d.several(2, 1, 9)) * d.pick(0, 1, 30) + d.pick(0, 0, 2, -2)]

    return Case("DynamicQuantizeLinear", 11, inputs, outputs=[True] * 3)


@recipe
def integer_matmul(d: Dice) -> Case:
    (left, right), depth, columns = operand_types(d), d.between(1, 40), d.between(1, 20)
    each = d.pick([], [columns])
    b, b_scale, b_zero = d.weight_codes(right, depth, columns), d.scale(*each), d.weight_codes(right, *each)
    (a_scale, a_zero), bias = parameters(d, left), d.maybe(d.weight(columns))
    options: list[tuple[str, str, Inputs]] = [
        ("MatMulInteger", "", [b, d.maybe(a_zero), d.maybe(b_zero)]),
        ("QLinearMatMul", "", [a_scale, a_zero, b, b_scale, b_zero, *parameters(d, left, 0.2)]),
        ("MatMulIntegerToFloat", MICROSOFT, [b, a_scale, b_scale, d.maybe(a_zero), d.maybe(b_zero), bias]),
    ]
    operator, domain, weights = d.pick(*options)
    return Case(operator, 13, lambda: [d.codes(left, *d.several(2, 1, 5), depth), *weights], domain=domain)


@recipe
def dynamic_quantize_matmul(d: Dice) -> Case:
    dtype, depth, columns = d.pick(np.uint8, np.int8), d.between(1, 40), d.between(1, 20)
    each = d.pick([], [columns])
    b = [d.weight_codes(dtype, depth, columns), d.scale(*each), d.maybe(d.weight_codes(dtype, *each))]
    bias = d.maybe(d.weight(columns))
    return Case("DynamicQuantizeMatMul", 13, lambda: [d.floats(d.between(1, 5), depth), *b, bias], domain=MICROSOFT)


@recipe
def qgemm(d: Dice) -> Case:
    (left, right), flip_a, flip_b, each = operand_types(d), d.coin(), d.coin(), d.pick([], [6])
    b = [d.weight_codes(right, *([6, 9] if flip_b else [9, 6])), d.scale(*each), d.weight_codes(right, *each)]
    c = d.maybe(Weight(d.integers(-999, 999, 6, dtype=np.int32)))
    weights = [*parameters(d, left), *b, c, *(parameters(d, left, 0.2) if d.coin() else [])]

    def inputs() -> Inputs:
        rows = d.between(1, 5)
        return [d.codes(left, *([9, rows] if flip_a else [rows, 9])), *weights]

    attributes = {"transA": int(flip_a), "transB": int(flip_b), "alpha": d.maybe(0.7)}
    return Case("QGemm", 13, inputs, attributes, domain=MICROSOFT)


@recipe
def integer_conv(d: Dice) -> Case:
    (left, right), rank, groups = operand_types(d), d.between(1, 2), d.pick(1, 2)
    attributes: dict[str, Any] = window(d, rank) | {"group": groups}
    w, w_zero = d.weight_codes(right, 4, 3, *attributes["kernel_shape"]), d.weight_codes(right)
    (x_scale, x_zero), bias = parameters(d, left), d.maybe(Weight(d.integers(-999, 999, 4, dtype=np.int32)))
    linear = [x_scale, x_zero, w, d.scale(*d.pick([], [4])), w_zero, *parameters(d, left, 0.2), bias]
    options: list[tuple[str, Inputs]] = [("ConvInteger", [w, d.maybe(x_zero), w_zero]), ("QLinearConv", linear)]
    operator, weights = d.pick(*options)
    return Case(operator, 13, lambda: [d.codes(left, 2, 3 * groups, *d.several(rank, 5, 8)), *weights], attributes)


@recipe
def qlinear_unary(d: Dice) -> Case:
    dtype = d.pick(np.uint8, np.int8)
    pool = ceil_mode(d, window(d, 2, dilated=False)) | {"channels_last": d.pick(0, 1)}
    options: list[tuple[str, dict[str, Any]]] = [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": d.maybe(0.2)}),
        ("QLinearGlobalAveragePool", {"channels_last": d.pick(0, 1)}),
        ("QLinearAveragePool", pool),
    ]
    operator, attributes = d.pick(*options)
    weights = [*parameters(d, dtype), *parameters(d, dtype)]
    return Case(operator, 13, lambda: [d.codes(dtype, 2, *d.several(3, 5, 7)), *weights], attributes, domain=MICROSOFT)


@recipe
def qlinear_softmax(d: Dice) -> Case:
    dtype = d.pick(np.uint8, np.int8)
    result = [Weight(np.array(1 / 256, np.float32)), Weight(np.array(-128 if dtype == np.int8 else 0, dtype))]
    weights, attributes = [*parameters(d, dtype), *result], {"axis": d.pick(1, -1), "opset": d.pick(11, 13)}
    return Case(
        "QLinearSoftmax", 13, lambda: [d.codes(dtype, d.between(1, 3), 4, 5), *weights], attributes, domain=MICROSOFT
    )


@recipe
def qlinear_binary(d: Dice) -> Case:
    dtype, operator = d.pick(np.uint8, np.int8), d.pick("QLinearAdd", "QLinearMul", "QLinearConcat", "QLinearWhere")
    first, second, result = (parameters(d, dtype) for _ in range(3))

    def inputs() -> Inputs:
        rows = d.between(1, 5)
        operands: Inputs = [d.codes(dtype, rows, 7), *first, d.codes(dtype, 1, 7), *second]
        if operator == "QLinearConcat":
            return [*result, *operands]
        return [*([d.floats(rows, 7) > 0] if operator == "QLinearWhere" else []), *operands, *result]

    return Case(operator, 13, inputs, {"axis": 0 if operator == "QLinearConcat" else None}, domain=MICROSOFT)


@recipe
def matmul_nbits(d: Dice) -> Case:
    bits, size, depth, columns = d.pick(2, 4, 4, 8), d.pick(16, 32), d.pick(16, 40, 64, 96), d.between(1, 20)
    count, about = -(-depth // size), 0.3 / 2**bits
    b, scales = Weight(d.codes(np.uint8, columns, count, size * bits // 8)), d.scale(columns, count, about=about)
    packed = Weight(d.codes(np.uint8, columns, -(-count * bits // 8)))
    zeros = d.pick(None, packed, d.weight(columns, count, low=0, high=2**bits - 1))
    if d.coin():
        scales, zeros = Weight(scales.value.ravel()), zeros and Weight(zeros.value.ravel())
    groups = Weight(d.integers(0, count - 1, depth, dtype=np.int32)) if bits == 4 and depth == 64 else None
    weights = [b, scales, zeros, d.maybe(groups), d.maybe(d.weight(columns))]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": size}
    return Case(
        "MatMulNBits", 17, lambda: [d.floats(*d.several(2, 1, 4), depth), *weights], attributes, domain=MICROSOFT
    )


@recipe
def matmul_bnb4(d: Dice) -> Case:
    size, depth, columns = d.pick(16, 64), d.pick(15, 32, 40), d.between(1, 9)
    weights = [Weight(d.codes(np.uint8, -(-depth * columns // 2))), d.scale(-(-depth * columns // size), about=0.3)]
    attributes = {"K": depth, "N": columns, "block_size": size, "quant_type": d.pick(0, 1)}
    return Case("MatMulBnb4", 17, lambda: [d.floats(d.between(1, 4), depth), *weights], attributes, domain=MICROSOFT)


@recipe
def gather_block_quantized(d: Dice) -> Case:
    bits, count = d.pick(2, 4, 8), d.between(1, 4)
    data, scales = Weight(d.codes(np.uint8, 9, count * 2 * bits)), d.scale(9, count)
    zeros = d.maybe(Weight(d.codes(np.uint8, 9, -(-count * bits // 8))))
    return Case(
        "GatherBlockQuantized",
        17,
        lambda: [data, d.integers(-9, 8, *d.several(2, 1, 4)), scales, zeros],
        {"bits": bits, "block_size": 16},
        domain=MICROSOFT,
    )


@recipe
def dynamic_quantize_lstm(d: Dice) -> Case:
    dtype, direction = d.pick(np.uint8, np.int8), d.pick("forward", "reverse", "bidirectional")
    ways, each = 2 if direction == "bidirectional" else 1, d.pick([], [12])
    weights = [d.weight_codes(dtype, ways, 5, 12), d.weight_codes(dtype, ways, 3, 12), d.maybe(d.weight(ways, 24))]
    zeros = Weight(np.full([ways, *each], 64 if dtype == np.uint8 else 0, dtype))
    scales = [d.scale(ways, *each, about=0.005), zeros, d.scale(ways, *each, about=0.005), zeros]
    return Case(
        "DynamicQuantizeLSTM",
        13,
        lambda: [d.floats(d.between(1, 4), d.between(1, 2), 5), *weights, None, None, None, None, *scales],
        {"hidden_size": 3, "direction": direction},
        [True] * 3,
        MICROSOFT,
    )


@recipe
def gather_nibbles(d: Dice) -> Case:
    dtype, gathered, blocked = d.pick(ml_dtypes.int4, ml_dtypes.uint4), d.pick(0, 1), d.pick(0, 1)
    shape, blocks = [20, 40], [20, 40]
    blocks[blocked] = -(-shape[blocked] // 16)
    data, zeros = (Weight(d.integers(-8, 7, *lengths).astype(dtype)) for lengths in (shape, blocks))
    weights = [d.scale(*blocks), d.maybe(zeros)]
    attributes = {"block_size": 16, "gather_axis": gathered, "quantize_axis": blocked}

    def inputs() -> Inputs:
        return [data, d.integers(-20, 19, *d.several(2, 1, 4)), *weights]

    return Case("GatherBlockQuantized", 21, inputs, attributes, domain=MICROSOFT)
