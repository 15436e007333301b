"""Convolution, pooling, resizing, sampling and normalization."""

import math
from typing import Any

import numpy as np

from .recipe import Array, Case, Dice, Inputs, Weight, constant, recipe


def window(d: Dice, rank: int, dilated: bool = True) -> dict[str, Any]:
    """ONNX Runtime leaves dilations out of automatic padding, and wants pads smaller than the window."""
    taps = d.several(rank, 1, 3)
    auto_pad = d.pick(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    explicit = auto_pad in (None, "NOTSET")
    return {
        "kernel_shape": taps,
        "auto_pad": auto_pad,
        "strides": d.maybe([d.between(1, 3 if explicit else length) for length in taps]),
        "dilations": d.maybe(d.several(rank, 1, 2)) if dilated and explicit else None,
        "pads": d.maybe([d.between(0, length - 1) for length in taps * 2]) if explicit else None,
    }


def image(d: Dice, channels: int, rank: int) -> Array:
    return d.floats(d.between(1, 2), channels, *d.several(rank, 5, 9))


@recipe
def conv(d: Dice) -> Case:
    rank, groups, taken, made = d.between(1, 3), d.pick(1, 1, 2, 5), d.pick(1, 3), d.pick(1, 2, 7)
    attributes: dict[str, Any] = window(d, rank) | {"group": groups}
    w, bias = d.weight(groups * made, taken, *attributes["kernel_shape"]), d.maybe(d.weight(groups * made))
    return Case("Conv", d.pick(7, 11, 22), lambda: [image(d, groups * taken, rank), w, bias], attributes)


@recipe
def conv_transpose(d: Dice) -> Case:
    rank, groups, taken, made = d.between(1, 3), d.pick(1, 1, 3), d.pick(1, 3), d.pick(1, 2, 5)
    attributes: dict[str, Any] = window(d, rank) | {"group": groups}
    strides = attributes["strides"] or [1] * rank
    attributes["output_padding"] = d.maybe([d.between(0, stride - 1) for stride in strides])
    w, bias = d.weight(groups * taken, made, *attributes["kernel_shape"]), d.maybe(d.weight(groups * made))
    if d.between(0, 3) > 0:
        return Case("ConvTranspose", d.pick(7, 11, 22), lambda: [image(d, groups * taken, rank), w, bias], attributes)
    space = d.several(rank, 4, 6)
    shape = [(length - 1) * stride + d.between(-1, 1) for length, stride in zip(space, strides, strict=True)]
    attributes |= {"output_shape": shape, "pads": None}
    return Case("ConvTranspose", d.pick(11, 22), lambda: [d.floats(2, groups * taken, *space), w, bias], attributes)


def ceil_mode(d: Dice, attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes | {"ceil_mode": d.pick(0, 1) if attributes["auto_pad"] in (None, "NOTSET") else None}


@recipe
def max_pool(d: Dice) -> Case:
    rank, opset = d.between(1, 3), d.pick(8, 10, 12, 22)
    attributes = ceil_mode(d, window(d, rank)) if opset >= 10 else window(d, rank, dilated=False)
    attributes["storage_order"] = d.pick(0, 1)
    return Case("MaxPool", opset, lambda: [image(d, 3, rank)], attributes, (True, d.coin()))


@recipe
def average_pool(d: Dice) -> Case:
    rank, opset = d.between(1, 3), d.pick(7, 11, 19, 22)
    attributes = window(d, rank, dilated=opset >= 19) | {"count_include_pad": d.pick(0, 1)}
    if attributes["dilations"] and attributes["count_include_pad"]:
        # With ceil_mode as well, ONNX Runtime and the ONNX project's tests disagree.
        return Case("AveragePool", opset, lambda: [image(d, 3, rank)], attributes)
    return Case(
        "AveragePool", opset, lambda: [image(d, 3, rank)], ceil_mode(d, attributes) if opset > 7 else attributes
    )


@recipe
def lp_pool(d: Dice) -> Case:
    rank, opset = d.between(1, 3), d.pick(11, 18)
    attributes = window(d, rank, dilated=opset >= 18) | {"p": d.pick(None, 1, 3)}
    return Case("LpPool", opset, lambda: [image(d, 3, rank)], ceil_mode(d, attributes) if opset >= 18 else attributes)


@recipe
def global_pool(d: Dice) -> Case:
    rank, operator = d.between(1, 3), d.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    return Case(operator, 13, lambda: [image(d, 5, rank)])


def resize_attributes(d: Dice, opset: int) -> dict[str, Any]:
    mode = d.pick("nearest", "linear", "cubic")
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    transforms += ["tf_half_pixel_for_nn"] * (opset == 11 and mode == "nearest")
    transforms += ["half_pixel_symmetric"] * (opset >= 19 and mode != "nearest")
    return {
        "mode": mode,
        "coordinate_transformation_mode": d.pick(*transforms),
        "nearest_mode": d.pick(None, "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": d.maybe(-0.5),
        "exclude_outside": d.pick(0, 1) if mode == "cubic" else None,
        "extrapolation_value": d.maybe(7.0),
    }


@recipe
def resize(d: Dice) -> Case:
    opset = d.pick(11, 13, 18, 19)
    attributes = resize_attributes(d, opset)
    crops = attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"
    absent = constant([], np.float32) if opset == 11 else None
    roi = constant([0, 0, *d.floats(2, low=-0.2, high=0.4), 1, 1, *d.floats(2, low=0.6, high=1.2)], np.float32)
    scales = constant([1, 1, d.pick(0.5, 0.75, 1.5, 2, 3), d.pick(0.6, 1.7, 2, 4)], np.float32)
    by_scales = d.coin() and not crops

    def inputs() -> Inputs:
        x = d.floats(2, 3, *d.several(2, 4, 9))
        # ONNX Runtime copies a tensor whose size stays, whatever the coordinates say.
        sizes = np.array([2, 3, *(d.pick(1, 2, 3, 10, 12, 14, 17) for _ in range(2))])
        return [x, roi if crops else absent, *([scales] if by_scales else [absent, sizes])]

    return Case("Resize", opset, inputs, attributes)


@recipe
def resize_axes(d: Dice) -> Case:
    mode = d.pick("linear", "cubic")
    attributes = {
        "mode": mode,
        "axes": d.pick([2, 3], [3, 2]),
        "antialias": d.pick(0, 1),
        "keep_aspect_ratio_policy": d.pick("stretch", "not_larger", "not_smaller"),
    }
    sizes = constant([d.pick(3, 5, 16), d.pick(4, 17)])
    return Case("Resize", 18, lambda: [d.floats(1, 2, d.pick(7, 11), d.pick(9, 13)), None, None, sizes], attributes)


@recipe
def upsample(d: Dice) -> Case:
    attributes: dict[str, Any] = {"mode": d.pick("nearest", "linear")}
    opset = d.pick(7, 9, 10)
    scales = [1.0, 1.0, d.pick(1.0, 2.0, 1.5), d.pick(2.0, 3.0, 2.7)]
    if opset == 7:
        return Case("Upsample", 7, lambda: [image(d, 2, 2)], attributes | {"scales": scales})
    if opset == 10 and d.coin():
        scales[2:] = [d.pick(0.5, 0.6), d.pick(0.75, 0.4, 2.0)]
    operator = "Upsample" if opset == 9 else "Resize"
    return Case(operator, opset, lambda: [image(d, 2, 2), constant(scales, np.float32)], attributes)


@recipe
def grid_sample(d: Dice) -> Case:
    opset = d.pick(16, 20)
    rank = 2 if opset == 16 else d.pick(2, 3)
    attributes = {
        "mode": d.pick("nearest", *(("bilinear", "bicubic") if opset == 16 else ("linear", "cubic"))),
        "padding_mode": d.pick("zeros", "border", "reflection"),
        "align_corners": d.pick(0, 1),
    }

    def inputs() -> Inputs:
        x = image(d, 3, rank)
        return [x, d.floats(len(x), *d.several(rank, 1, 5), rank, low=-2.5, high=2.5)]

    return Case("GridSample", opset, inputs, attributes, domain=d.pick("", "com.microsoft") if opset == 16 else "")


@recipe
def affine_grid(d: Dice) -> Case:
    rank = d.pick(2, 3)

    def inputs() -> Inputs:
        return [d.floats(2, rank, rank + 1), np.array([2, 3, *d.several(rank, 2, 6)])]

    return Case("AffineGrid", 20, inputs, {"align_corners": d.pick(0, 1)})


@recipe
def roi_align(d: Dice) -> Case:
    opset = d.pick(10, 16)
    attributes = {
        "mode": d.pick("avg", "avg", "max"),
        "output_height": d.between(1, 4),
        "output_width": d.between(1, 4),
        "sampling_ratio": d.pick(0, 0, 1, 2),
        "spatial_scale": d.pick(None, 0.5),
        "coordinate_transformation_mode": d.pick(None, "output_half_pixel") if opset >= 16 else None,
    }

    def inputs() -> Inputs:
        x, count = image(d, 3, 2), d.between(1, 5)
        corners = d.floats(count, 2, low=-2, high=6)
        rois = np.concatenate([corners, corners + d.floats(count, 2, low=0.1, high=9)], axis=1)
        return [x, rois, d.integers(0, len(x) - 1, count)]

    return Case("RoiAlign", opset, inputs, attributes)


@recipe
def max_roi_pool(d: Dice) -> Case:
    def inputs() -> Inputs:
        x, count = image(d, 3, 2), d.between(1, 5)
        corners = d.floats(count, 2, low=0, high=6)
        batch = d.integers(0, len(x) - 1, count, 1, dtype=np.float32)
        return [x, np.concatenate([batch, corners, corners + d.floats(count, 2, low=0, high=9)], axis=1)]

    return Case("MaxRoiPool", 13, inputs, {"pooled_shape": d.several(2, 1, 3), "spatial_scale": d.maybe(0.5)})


def positions(space: list[int], taps: list[int], attributes: dict[str, Any]) -> list[int]:
    rank, pads = len(space), attributes["pads"]
    spans = [(taps[axis] - 1) * attributes["dilations"][axis] + 1 for axis in range(rank)]
    padded = [space[axis] + pads[axis] + pads[axis + rank] for axis in range(rank)]
    return [(padded[axis] - spans[axis]) // attributes["strides"][axis] + 1 for axis in range(rank)]


def steps(d: Dice, rank: int) -> dict[str, Any]:
    return {"strides": d.several(rank, 1, 2), "dilations": d.several(rank, 1, 2), "pads": d.several(2 * rank, 0, 2)}


@recipe
def deform_conv(d: Dice) -> Case:
    groups, offset_groups, taps, masked = d.pick(1, 2), d.pick(1, 3), d.several(2, 1, 3), d.coin()
    attributes = steps(d, 2) | {"group": groups, "offset_group": offset_groups}
    w, bias = d.weight(4, 6 // groups, *taps), d.maybe(d.weight(4))

    def inputs() -> Inputs:
        x = image(d, 6, 2)
        count, space = offset_groups * math.prod(taps), positions(list(x.shape[2:]), taps, attributes)
        mask = d.floats(len(x), count, *space) if masked else None
        return [x, w, 2 * d.floats(len(x), 2 * count, *space), bias, mask]

    return Case("DeformConv", 19, inputs, attributes)


@recipe
def col2im(d: Dice) -> Case:
    """ONNX Runtime misplaces the blocks of padded volumes."""
    rank = 2
    taps, attributes = d.several(rank, 1, 3), steps(d, rank)

    def inputs() -> Inputs:
        space = d.several(rank, 5, 8)
        columns = d.floats(2, 3 * math.prod(taps), math.prod(positions(space, taps, attributes)))
        return [columns, np.array(space), constant(taps)]

    return Case("Col2Im", 18, inputs, attributes)


@recipe
def blocks(d: Dice) -> Case:
    size = d.pick(2, 3)
    if d.coin():
        attributes = {"blocksize": size, "mode": d.pick("DCR", "CRD")}
        return Case("DepthToSpace", d.pick(11, 13), lambda: [image(d, 2 * size * size, 2)], attributes)
    return Case("SpaceToDepth", 13, lambda: [d.floats(2, 3, size * d.between(1, 4), size * 2)], {"blocksize": size})


@recipe
def non_max_suppression(d: Dice) -> Case:
    threshold: Weight | None = d.maybe(constant([0.2], np.float32))

    def inputs() -> Inputs:
        batch, count = d.between(1, 2), d.between(1, 40)
        limits = [np.array([d.between(0, 9)]), d.floats(1, low=0.05, high=0.6)]
        return [d.floats(batch, count, 4, low=0), d.floats(batch, 3, count), *limits, threshold]

    return Case("NonMaxSuppression", d.pick(10, 11), inputs, {"center_point_box": d.pick(0, 1)})


@recipe
def channel_normalization(d: Dice) -> Case:
    rank = d.between(1, 3)
    scale, bias, mean, variance = d.weight(6), d.weight(6), d.weight(6), d.weight(6, low=0.1, high=2)
    operator, opset, weights, attributes = d.pick(
        ("BatchNormalization", d.pick(7, 9, 15), [scale, bias, mean, variance], {}),
        ("InstanceNormalization", 13, [scale, bias], {}),
        ("GroupNormalization", 21, [scale, bias], {"num_groups": d.pick(1, 2, 6)}),
    )
    return Case(operator, opset, lambda: [image(d, 6, rank), *weights], {"epsilon": d.maybe(0.01), **attributes})


@recipe
def other_normalization(d: Dice) -> Case:
    options: list[tuple[str, dict[str, Any]]] = [
        ("LRN", {"size": d.pick(1, 3, 5), "alpha": 0.5, "beta": d.maybe(0.6), "bias": d.maybe(2.0)}),
        ("LpNormalization", {"p": d.pick(1, 2), "axis": d.between(-4, 3)}),
        ("MeanVarianceNormalization", {"axes": d.pick(None, [2, 3], [1, 2, 3])}),
    ]
    operator, attributes = d.pick(*options)
    return Case(operator, 13, lambda: [image(d, 4, 2)], attributes)


@recipe
def layer_normalization(d: Dice) -> Case:
    axis = d.pick(-1, -2, 1, 2)
    shape = [3, 5][axis % 3 - 1 :]
    scale, bias, attributes = d.weight(*shape), d.maybe(d.weight(*shape)), {"axis": axis, "epsilon": d.maybe(0.01)}
    if d.coin():
        operator, opset = d.pick(("RMSNormalization", 23), ("SimplifiedLayerNormalization", 17))
        return Case(operator, opset, lambda: [d.floats(d.between(1, 4), 3, 5), scale], attributes)
    outputs = (True, d.coin(), d.coin())
    return Case("LayerNormalization", 17, lambda: [d.floats(d.between(1, 4), 3, 5), scale, bias], attributes, outputs)
