"""Operators and attributes that the standard has dropped, and ONNX Runtime's forerunners of standard operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .recipe import Array, Case, Dice, Inputs, constant, recipe


def contrib(operator: str, inputs: Callable[[], Inputs], outputs: int = 1, **attributes: Any) -> Case:
    return Case(operator, 17, inputs, attributes, (True,) * outputs, "com.microsoft")


def picture(d: Dice) -> Array:
    return d.floats(d.between(1, 2), 3, d.between(5, 7), d.between(5, 7), low=-4, high=4)


@recipe
def experimental_maps(d: Dice) -> Case:
    choices: list[tuple[str, dict[str, Any]]] = [
        ("Affine", {"alpha": 1.5, "beta": -2.0}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 0.5]}),
        ("ParametricSoftplus", {"alpha": 0.5, "beta": d.pick(2.0, -1.0, 40.0)}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
    ]
    operator, attributes = d.pick(*choices)
    return Case(operator, d.pick(7, 9), lambda: [picture(d)], attributes)


@recipe
def experimental_crop(d: Dice) -> Case:
    return Case("Crop", 7, lambda: [picture(d)], {"border": d.several(4, 0, 2), "scale": d.maybe(d.several(2, 1, 3))})


@recipe
def dynamic_slice(d: Dice) -> Case:
    axes = d.maybe(constant(d.pick([3, 2], [1, -1])))
    return Case("DynamicSlice", 9, lambda: [picture(d), d.integers(-3, 2, 2), d.integers(-2, 9, 2), axes])


@recipe
def old_mean_variance_normalization(d: Dice) -> Case:
    attributes = {"across_channels": d.pick(0, 1), "normalize_variance": d.pick(0, 1)}
    return Case("MeanVarianceNormalization", d.pick(7, 8), lambda: [picture(d)], attributes)


@recipe
def inverse(d: Dice) -> Case:
    batch = d.pick([], [2], [2, 3])

    def inputs() -> Inputs:
        size = d.between(1, 6)
        # The large elements lie off the diagonal, so that rows have to be exchanged.
        return [d.floats(*batch, size, size) + 7 * np.eye(size, dtype=np.float32)[d.rng.permutation(size)]]

    return contrib("Inverse", inputs)


@recipe
def contrib_shapes(d: Dice) -> Case:
    axis, edge = constant(d.between(-5, 4), np.int32), d.maybe(constant(d.between(-2, 2)))
    pads, fill = constant([0, 0, *d.several(2, 0, 2)] * 2), d.maybe(constant([2.5], np.float32))
    return d.pick(
        contrib("ExpandDims", lambda: [picture(d), axis]),
        contrib("GatherND", lambda: [picture(d)[0], d.integers(0, 2, d.between(1, 4), 2, dtype=np.int32)]),
        contrib("Pad", lambda: [picture(d), pads, fill], mode=d.pick("constant", "reflect", "edge")),
        contrib("Trilu", lambda: [picture(d), edge], upper=d.pick(None, 0, 1)),
        contrib("UnfoldTensor", lambda: [picture(d)], dim=d.pick(None, 1, 2), size=d.between(1, 3), step=d.maybe(2)),
    )


@recipe
def contrib_numbers(d: Dice) -> Case:
    dtype = d.pick(np.float32, np.int32)
    step = d.maybe(constant(2, dtype))

    def shorts(*shape: int) -> Array:
        return d.integers(-9000, 9000, *shape, dtype=np.int16)

    return d.pick(
        contrib("MatMulInteger16", lambda: [shorts(d.between(1, 3), 5), shorts(5, 4)]),
        contrib("Range", lambda: [d.integers(-3, 2, dtype=dtype), d.integers(0, 9, dtype=dtype), step]),
        contrib("Unique", lambda: [d.integers(-3, 3, d.between(1, 12), dtype=np.float32)], 3),
    )


@recipe
def crop_and_resize(d: Dice) -> Case:
    size = constant(d.several(2, 1, 4), np.int32)

    def inputs() -> Inputs:
        x, count = picture(d), d.between(1, 4)
        return [x, d.floats(count, 4, low=-0.2, high=1.2), d.integers(0, len(x) - 1, count, dtype=np.int32), size]

    return contrib("CropAndResize", inputs, mode=d.pick(None, "nearest"), extrapolation_value=d.maybe(9.0))


@recipe
def gated_maps(d: Dice) -> Case:
    scale, factor = d.weight(d.pick(4, 8)), d.maybe(d.weight())

    def tensors(last_width: int) -> list[Array]:
        rows = d.between(1, 4)
        return [d.floats(2, rows, width) for width in (8, 8, last_width)]

    def normalized() -> Inputs:
        x, gate, _ = tensors(1)
        return [x, scale, gate]

    return d.pick(
        contrib("GatedAdd", lambda: tensors(1)),
        contrib("GatedRMSNorm", normalized, activation=d.maybe("sigmoid"), epsilon=d.maybe(0.1)),
        contrib("ScaledSiLU", lambda: [picture(d), factor], alpha=d.maybe(1.7)),
    )
