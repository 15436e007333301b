"""The fused operators of optimized transformer exports."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .images import image, window
from .recipe import Array, Case, Dice, Inputs, Weight, recipe


def fused(
    operator: str, inputs: Callable[[], Inputs], attributes: dict[str, Any], outputs: tuple[bool, ...] = (True,)
) -> Case:
    return Case(operator, 17, inputs, attributes, outputs, "com.microsoft")


def key_mask(d: Dice, kind: str | None, batch: int, queries: int, keys: int) -> Array | None:
    """Some queries may be left with no key, as when padding is on the left."""
    if kind == "ends":
        return d.integers(1, keys, batch, dtype=np.int32)
    if kind == "ends_and_starts":
        ends = d.integers(1, keys, batch, dtype=np.int32)
        return np.concatenate([ends, ends // 2])
    if kind is None:
        return None
    return d.integers(0, 1, *([batch, keys] if kind == "keys" else [batch, queries, keys]), dtype=np.int32)


def attention_attributes(d: Dice, heads: int) -> dict[str, Any]:
    causal, value = d.pick(0, 1), d.maybe(-3.0e38)
    return {"num_heads": heads, "unidirectional": causal, "scale": d.maybe(0.3), "mask_filter_value": value}


@recipe
def packed_attention(d: Dice) -> Case:
    heads, cached, biased = d.pick(1, 3), d.coin(), d.coin()
    sizes = [4 * heads, 4 * heads, (4 if cached else d.pick(4, 6)) * heads]
    attributes = attention_attributes(d, heads) | {"qkv_hidden_sizes": sizes if sizes[2] != sizes[0] else None}
    mask = d.pick(None, "ends", "keys", "pairs", None if attributes["unidirectional"] else "ends_and_starts")
    weights = [d.weight(10, sum(sizes)), d.weight(sum(sizes))]

    def inputs() -> Inputs:
        batch, length, past = d.between(1, 3), d.between(1, 6), d.between(0, 4) if cached else 0
        return [
            d.floats(batch, length, 10),
            *weights,
            key_mask(d, mask, batch, length, past + length),
            d.floats(2, batch, heads, past, 4) if cached else None,
            d.floats(1, heads, length, length) if biased and not cached else None,
        ]

    return fused("Attention", inputs, attributes, (True, cached))


@recipe
def quantized_attention(d: Dice) -> Case:
    dtype, each, cached, mask = d.pick(np.uint8, np.int8), d.pick([], [24]), d.coin(), d.pick(None, "ends", "keys")
    weights = [d.weight_codes(dtype, 10, 24), d.weight(24), d.scale(about=0.005), d.scale(*each, about=0.004)]
    zeros = [Weight(np.array(120, np.uint8)), d.maybe(d.weight_codes(dtype, *each))]

    def inputs() -> Inputs:
        batch, length, past = d.between(1, 3), d.between(1, 6), d.between(1, 4) if cached else 0
        masks = key_mask(d, mask, batch, length, past + length)
        cache = d.floats(2, batch, 2, past, 4) if cached else None
        return [d.codes(np.uint8, batch, length, 10), *weights, masks, *zeros, cache]

    return fused("QAttention", inputs, attention_attributes(d, 2), (True, cached))


@recipe
def multi_head_attention(d: Dice) -> Case:
    heads, form, mask = d.pick(1, 3), d.pick("self", "cached", "cross", "split"), d.pick(None, "ends", "keys", "pairs")
    attributes = attention_attributes(d, heads)
    attributes["unidirectional"] *= form in ("self", "cached")
    bias, biased, cached = d.maybe(d.weight(12 * heads)), d.coin(), form == "cached"

    def inputs() -> Inputs:
        batch, length, past = d.between(1, 3), d.between(1, 6), d.between(0, 4) if cached else 0
        keys = d.between(1, 6) if form in ("cross", "split") else length
        shape = [batch, heads, keys, 4] if form == "split" else [batch, keys, 4 * heads]
        return [
            d.floats(batch, length, 4 * heads),
            d.floats(*shape),
            d.floats(*shape),
            bias,
            key_mask(d, mask, batch, length, past + keys),
            d.floats(batch, 1, length, past + keys) if biased else None,
            *(d.floats(batch, heads, past, 4) for _ in range(2 * cached)),
        ]

    return fused("MultiHeadAttention", inputs, attributes, (True, cached, cached, d.coin()))


@recipe
def decoder_attention(d: Dice) -> Case:
    """One step of Whisper's decoder, over the encoder's keys or over a KV cache of 7 tokens."""
    heads, cached, masked, shown = d.pick(1, 3), d.coin(), d.coin(), d.coin()
    operator = d.pick("DecoderMaskedMultiHeadAttention", "MultiHeadAttention")
    bias, beams = d.maybe(d.weight(12 * heads)), d.pick(1, 3) if cached else 1

    def inputs() -> Inputs:
        batch, past = d.between(1, 2) * beams, d.between(1, 6)
        shape = [batch, 1, 4 * heads] if cached else [batch, heads, past + 1, 4]
        qkv = [d.floats(batch, 1, 4 * heads), d.floats(*shape), d.floats(*shape)]
        mask = key_mask(d, "keys" if masked and beams == 1 else None, batch, 1, past + 1)
        cache = [d.floats(batch, heads, 7, 4) if cached else None for _ in range(2)]
        length = np.array([past], np.int32) if cached else None
        ancestors = d.integers(0, beams - 1, batch // beams, beams, 7, dtype=np.int32) if beams > 1 else None
        if operator == "MultiHeadAttention":
            return [*qkv, bias, mask, None, *cache, length, ancestors]
        return [*qkv, mask, None, *cache, length, np.array([beams], np.int32) if cached else None, ancestors, bias]

    attributes = {"num_heads": heads, "scale": d.maybe(0.3)}
    if operator != "MultiHeadAttention":
        attributes |= {"past_present_share_buffer": int(cached), "output_qk": int(shown)}
    return fused(operator, inputs, attributes, (True, cached, cached, shown))


@recipe
def group_query_attention(d: Dice) -> Case:
    shared, group, packed, rotary = d.pick(1, 2), d.pick(1, 3), d.coin(), d.coin()
    attributes = {
        "num_heads": shared * group,
        "kv_num_heads": shared,
        "scale": d.maybe(0.3),
        "softcap": d.pick(None, None, 1.5),
        "local_window_size": d.pick(None, -1, 3),
        "do_rotary": int(rotary),
        "causal": d.pick(None, None, 0),
        "rotary_interleaved": d.pick(0, 1),
        "smooth_softmax": d.pick(None, None, None, 1),
    }
    tables = [d.weight(32, 8) if rotary else None for _ in range(2)]
    sinks, biased, placed = d.pick(None, None, d.weight(shared * group)), d.coin(), rotary and d.coin()

    def inputs() -> Inputs:
        steps = [(2, d.between(2, 6), 0), (3, 1, d.between(1, 6)), (1, d.between(2, 4), d.between(1, 6))]
        batch, length, past = d.pick(*steps)
        qkv = [d.floats(batch, length, 16 * heads) for heads in (shared * group, shared, shared)]
        total = past + length
        # While decoding, sequences may have fewer tokens than the cache has room for.
        last = d.integers(0 if length == 1 else total - 1, total - 1, batch, dtype=np.int32)
        last[0] = total - 1
        return [
            *([np.concatenate(qkv, axis=2), None, None] if packed else qkv),
            *(d.floats(batch, shared, past, 16) for _ in range(2)),
            last,
            np.array(total, np.int32),
            *tables,
            np.tile(np.arange(past, total), (batch, 1)) + (past > 0) if placed else None,
            d.floats(batch, 1, length, total) if biased else None,
            sinks,
        ]

    return fused("GroupQueryAttention", inputs, attributes, (True, True, True))


@recipe
def borrowed_cache_attention(d: Dice) -> Case:
    """A layer that reads another's KV cache, and brings no keys of its own."""
    shared, group, rotary = d.pick(1, 2), d.pick(1, 3), d.coin()
    tables = [d.weight(32, 8) if rotary else None for _ in range(2)]

    def inputs() -> Inputs:
        batch, length, past = d.pick((2, d.between(2, 6), 0), (3, 1, d.between(1, 6)), (1, 3, d.between(1, 6)))
        total = past + length
        return [
            d.floats(batch, length, 16 * shared * group),
            *(d.floats(batch, 0, 16 * shared) for _ in range(2)),
            *(d.floats(batch, shared, total, 16) for _ in range(2)),
            np.full(batch, total - 1, np.int32),
            np.array(total, np.int32),
            *tables,
        ]

    attributes = {"num_heads": shared * group, "kv_num_heads": shared, "local_window_size": d.pick(None, 3)}
    return fused("GroupQueryAttention", inputs, attributes | {"do_rotary": int(rotary)}, (True, True, True))


@recipe
def fused_rotary_embedding(d: Dice) -> Case:
    rotated, packed, offset = d.pick(0, 4), d.coin(), d.coin()
    tables = [d.weight(16, (rotated or 8) // 2) for _ in range(2)]

    def inputs() -> Inputs:
        batch, length = d.between(1, 2), d.between(1, 6)
        x = d.floats(batch, length, 24) if packed else d.floats(batch, 3, length, 8)
        return [x, d.integers(0, 9, *([1] if offset else [batch, length])), *tables]

    attributes = {"interleaved": d.pick(0, 1), "rotary_embedding_dim": rotated, "num_heads": 3 if rotated else None}
    return fused("RotaryEmbedding", inputs, attributes)


@recipe
def embed_layer_normalization(d: Dice) -> Case:
    segments, masked, placed, quantized = d.coin(), d.coin(), d.coin(), d.between(0, 3) == 0
    shapes = [[11, 6], [9, 6], [2, 6] if segments else None, [6], [6]]
    weights = [shape and (Weight(d.codes(np.uint8, *shape)) if quantized else d.weight(*shape)) for shape in shapes]
    scales = [d.scale() if shape else None for shape in shapes]
    zeros = [d.weight_codes(np.uint8) if shape else None for shape in shapes]

    def inputs() -> Inputs:
        batch, length = d.between(1, 3), d.between(1, 9)
        words, kinds, places = (d.integers(0, last, batch, length, dtype=np.int32) for last in (10, 1, 8))
        mask = (np.arange(length) < d.integers(1, length, batch, 1)).astype(np.int32)
        last: Inputs = [*scales, *zeros] if quantized else [places if placed else None]
        return [words, kinds if segments else None, *(w or None for w in weights), mask if masked else None, *last]

    operator = "QEmbedLayerNormalization" if quantized else "EmbedLayerNormalization"
    return fused(operator, inputs, {"epsilon": d.maybe(0.01)}, (True, True, not quantized and d.coin()))


@recipe
def skip_layer_normalization(d: Dice) -> Case:
    simplified, skip_rank = d.coin(), d.pick(2, 3)
    weights = [d.weight(7), *(d.maybe(d.weight(7)) for _ in range(1 if simplified else 2))]

    def inputs() -> Inputs:
        shape = [d.between(1, 3), d.between(1, 5), 7]
        return [d.floats(*shape), d.floats(*shape[-skip_rank:]), *weights]

    operator = "SkipSimplifiedLayerNormalization" if simplified else "SkipLayerNormalization"
    return fused(operator, inputs, {"epsilon": d.maybe(0.01)}, (True, False, False, d.coin()))


@recipe
def gelu(d: Dice) -> Case:
    options: list[tuple[str, Weight | None, dict[str, Any]]] = [
        ("Gelu", None, {}),
        ("FastGelu", d.maybe(d.weight(9)), {}),
        ("BiasGelu", d.weight(9), {}),
        ("QuickGelu", None, {"alpha": d.maybe(1.0)}),
    ]
    operator, bias, attributes = d.pick(*options)
    return fused(operator, lambda: [4 * d.floats(*d.several(2, 1, 4), 9), bias], attributes)


@recipe
def fused_matmul(d: Dice) -> Case:
    attributes = {name: d.pick(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}

    def operand(side: str, batch: list[int], rows: int, columns: int) -> Array:
        rows, columns = (columns, rows) if attributes["trans" + side] else (rows, columns)
        return d.floats(*([rows, *batch] if attributes["transBatch" + side] else [*batch, rows]), columns)

    def inputs() -> Inputs:
        batch, (m, k, n) = d.several(2, 1, 3), d.several(3, 1, 7)
        return [operand("A", batch, m, k), operand("B", batch, k, n)]

    return fused("FusedMatMul", inputs, {"alpha": d.maybe(0.4), **attributes})


@recipe
def fused_gemm(d: Dice) -> Case:
    activation, flipped = d.pick("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid"), d.coin()
    weights = [d.weight(*([5, 7] if flipped else [7, 5])), d.maybe(d.weight(5))]
    attributes = {
        "activation": activation,
        "activation_alpha": 0.3 if activation in ("LeakyRelu", "HardSigmoid") else None,
        "activation_beta": 0.4 if activation == "HardSigmoid" else None,
        "alpha": d.maybe(0.5),
        "beta": d.maybe(2.0),
        "transB": int(flipped),
    }
    return fused("FusedGemm", lambda: [d.floats(d.between(1, 5), 7), *weights], attributes)


@recipe
def fused_conv(d: Dice) -> Case:
    parameters = {"Relu": None, "Tanh": None, "LeakyRelu": [0.2], "Clip": [-0.3, 0.4], "HardSigmoid": [0.3, 0.4]}
    activation, summed = d.pick(*parameters), d.coin()
    attributes = {"kernel_shape": [1, 1]} if summed else window(d, 2)
    weights = [d.weight(4, 4, *attributes["kernel_shape"]), d.maybe(d.weight(4))]

    def inputs() -> Inputs:
        x = image(d, 4, 2)
        return [x, *weights, d.floats(*x.shape) if summed else None]

    return fused(
        "FusedConv", inputs, {"activation": activation, "activation_params": parameters[activation], **attributes}
    )


@recipe
def causal_conv(d: Dice) -> Case:
    taps, dilation, cached = d.between(2, 4), d.pick(1, 2), d.coin()
    weights = [d.weight(5, 1, taps), d.maybe(d.weight(5))]

    def inputs() -> Inputs:
        return [d.floats(2, 5, d.between(1, 7)), *weights, d.floats(2, 5, (taps - 1) * dilation) if cached else None]

    return fused("CausalConvWithState", inputs, {"activation": d.maybe("silu"), "dilation": dilation}, (True, True))


@recipe
def linear_attention(d: Dice) -> Case:
    queries, keys, values = d.pick((2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4), (4, 1, 2))
    rule, decays, cached = d.pick("linear", "gated", "delta", "gated_delta"), values * d.pick(1, 4), d.coin()

    def inputs() -> Inputs:
        batch, length = d.between(1, 2), d.between(1, 5)
        return [
            *(d.floats(batch, length, width) / 2 for width in (4 * queries, 4 * keys, 3 * values)),
            d.floats(batch, values, 4, 3) if cached else None,
            d.floats(batch, length, decays, high=0) if "gated" in rule else None,
            d.floats(batch, length, values, low=0) if "delta" in rule else None,
        ]

    attributes = {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule, "scale": d.maybe(0.3)}
    return fused("LinearAttention", inputs, attributes, (True, True))


def experts(d: Dice, operator: str, layer: Callable[[int, int], Inputs], attributes: dict[str, Any]) -> Case:
    """Four experts. `layer` gives a layer's inputs up to its bias, and then its zero points or None."""
    activation = d.pick("relu", "gelu", "silu", "identity", "swiglu", "swiglu")
    attributes |= {"activation_type": activation, "k": d.between(1, 3)}
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": d.pick(1, 2), "swiglu_limit": d.maybe(0.5)}
        attributes |= {"activation_alpha": d.maybe(1.702), "activation_beta": d.maybe(1.0)}
    inner = 128 if activation == "swiglu" else 64
    (*first, first_zeros), (*second, second_zeros) = layer(inner, 32), layer(32, 64)
    weights = [*first, d.maybe(d.weight(4, inner)), *second, d.maybe(d.weight(4, 32))]
    weights += [None, None, None, first_zeros, second_zeros]

    def inputs() -> Inputs:
        tokens = d.between(1, 9)
        return [d.floats(1, tokens, 32), d.floats(tokens, 4), *weights]

    return fused(operator, inputs, attributes)


@recipe
def moe(d: Dice) -> Case:
    attributes = {"normalize_routing_weights": d.pick(0, 1)}
    return experts(d, "MoE", lambda made, taken: [d.weight(4, made, taken), None], attributes)


@recipe
def quantized_moe(d: Dice) -> Case:
    # ONNX Runtime quantizes the activations for blocks of eight-bit weights.
    (bits, size), is_centered = d.pick((4, None), (4, 16), (8, None)), d.coin()

    def layer(made: int, taken: int) -> Inputs:
        scales = d.scale(4, made, *([taken // size] if size else []), about=0.3 / 2**bits)
        zeros = d.codes(np.uint8, *scales.value.shape[:-1], scales.value.shape[-1] * bits // 8)
        return [Weight(d.codes(np.uint8, 4, made, taken * bits // 8)), scales, None if is_centered else Weight(zeros)]

    return experts(d, "QMoE", layer, {"expert_weight_bits": bits, "block_size": size, "normalize_routing_weights": 1})
