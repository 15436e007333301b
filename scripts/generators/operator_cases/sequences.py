"""Recurrent layers, attention and signals."""

from typing import Any

import numpy as np

from .recipe import Case, Dice, Inputs, constant, recipe

# Each activation's number of parameters.
ACTIVATIONS = {"Tanh": 0, "Sigmoid": 0, "Softsign": 0, "HardSigmoid": 2, "ScaledTanh": 2}
UNBOUNDED_ACTIVATIONS = {"Relu": 0, "LeakyRelu": 1, "Affine": 2, "Elu": 1, "Softplus": 0}


def recurrent(d: Dice, operator: str, gates: int, functions: int, attributes: dict[str, Any]) -> Case:
    hidden, width, direction = d.pick(1, 3, 17), d.pick(2, 5), d.pick("forward", "reverse", "bidirectional")
    ways, states = 2 if direction == "bidirectional" else 1, 2 if operator == "LSTM" else 1
    attributes |= {"hidden_size": hidden, "direction": direction}
    if d.coin():
        # ONNX Runtime's RNN gives every activation its own alpha and beta, which the standard does not.
        choices = {"Tanh": 0, "Relu": 0, "Sigmoid": 0} if operator == "RNN" else ACTIVATIONS
        choices = choices | UNBOUNDED_ACTIVATIONS if operator != "RNN" and hidden == 1 else choices
        names = [d.pick(*choices) for _ in range(ways * functions)]
        attributes |= {
            "activations": names,
            "activation_alpha": [d.pick(0.3, 0.6) for name in names if choices[name] >= 1] or None,
            "activation_beta": [d.pick(0.4, 0.7) for name in names if choices[name] >= 2] or None,
        }
    weights = [d.weight(ways, gates * hidden, width), d.weight(ways, gates * hidden, hidden)]
    bias = d.maybe(d.weight(ways, 2 * gates * hidden))
    peepholes = d.maybe(d.weight(ways, 3 * hidden)) if operator == "LSTM" else None
    ragged, given = d.coin(), [d.coin() for _ in range(states)]

    def inputs() -> Inputs:
        length, batch = d.between(1, 5), d.between(1, 3)
        lengths = d.integers(0, length, batch, dtype=np.int32) if ragged else None
        initial = [d.floats(ways, batch, hidden) if present else None for present in given]
        return [d.floats(length, batch, width), *weights, bias, lengths, *initial, peepholes]

    return Case(operator, d.pick(7, 14), inputs, attributes, [d.coin(), True, operator == "LSTM" and d.coin()])


@recipe
def lstm(d: Dice) -> Case:
    return recurrent(d, "LSTM", 4, 3, {"input_forget": d.pick(0, 0, 1), "clip": d.maybe(0.7)})


@recipe
def gru(d: Dice) -> Case:
    return recurrent(d, "GRU", 3, 2, {"linear_before_reset": d.pick(0, 1), "clip": d.maybe(0.7)})


@recipe
def rnn(d: Dice) -> Case:
    return recurrent(d, "RNN", 1, 1, {"clip": d.maybe(0.7)})


@recipe
def attention(d: Dice) -> Case:
    shared, group, packed, cached = d.pick(1, 2), d.pick(1, 3), d.coin(), d.coin()
    mask_type, mask_rank = d.pick(None, np.float32, np.bool_), d.pick(2, 4)
    attributes = {"is_causal": d.pick(0, 1), "scale": d.maybe(0.3), "softcap": d.pick(None, None, 1.5)}
    if packed:
        attributes |= {"q_num_heads": shared * group, "kv_num_heads": shared}

    def inputs() -> Inputs:
        batch, length, past = d.between(1, 2), d.between(1, 6), d.between(1, 4) if cached else 0
        heads = [(shared * group, 8), (shared, 8), (shared, 5)]
        qkv = [d.floats(batch, length, n * e) if packed else d.floats(batch, n, length, e) for n, e in heads]
        mask = d.floats(*[batch, 1, length, past + length][-mask_rank:])
        mask[..., 0] = 1
        typed = None if mask_type is None else mask if mask_type == np.float32 else mask > 0
        return [*qkv, typed, *(d.floats(batch, n, past, e) for n, e in heads[1:] if cached)]

    return Case("Attention", 23, inputs, attributes, (True, cached, cached))


@recipe
def rotary_embedding(d: Dice) -> Case:
    rotated, packed = d.pick(0, 4), d.coin()
    tables = [d.weight(16, (rotated or 8) // 2) for _ in range(2)]

    def inputs() -> Inputs:
        batch, length = d.between(1, 2), d.between(1, 6)
        x = d.floats(batch, length, 24) if packed else d.floats(batch, 3, length, 8)
        return [x, *tables, d.integers(0, 15, batch, length)]

    attributes = {"interleaved": d.pick(0, 1), "rotary_embedding_dim": rotated, "num_heads": 3 if packed else None}
    return Case("RotaryEmbedding", 23, inputs, attributes)


@recipe
def dft(d: Dice) -> Case:
    opset, axis, parts, length = d.pick(17, 20), d.pick(1, 2), d.pick(1, 2), d.maybe(constant(d.between(2, 12)))
    inverse = d.pick(0, 1)
    attributes = {"inverse": inverse, "onesided": d.pick(0, 1) if parts == 1 and not inverse else 0}
    attributes |= {"axis": axis} if opset == 17 else {}

    def inputs() -> Inputs:
        signal = d.floats(2, *d.several(2, 2, 9), parts).astype(np.float64)
        return [signal, length, constant(axis) if opset == 20 else None]

    return Case("DFT", opset, inputs, attributes)


@recipe
def stft(d: Dice) -> Case:
    frame, step = d.pick(4, 7, 16), constant(d.between(1, 5))
    taper = d.maybe(constant(d.floats(frame), np.float64))

    def inputs() -> Inputs:
        return [d.floats(2, d.between(16, 40), 1).astype(np.float64), step, taper, constant(frame)]

    return Case("STFT", 17, inputs, {"onesided": d.pick(0, 1)})


@recipe
def unique(d: Dice) -> Case:
    dtype, attributes = d.pick(np.int64, np.float32), {"axis": d.pick(None, 0, 1, -1), "sorted": d.pick(0, 1)}
    return Case("Unique", 11, lambda: [d.integers(-1, 1, *d.several(2, 1, 6), dtype=dtype)], attributes, [True] * 4)


@recipe
def det(d: Dice) -> Case:
    size = d.between(1, 5)
    return Case("Det", 11, lambda: [d.floats(d.between(1, 3), size, size)])
