"""Write the tiny decoders that test the KV cache, one for each way in which models spell it.

usage: python -m scripts.generators.decoders tests/decoders

Each has two layers of four query heads and two key heads of width 8, and a vocabulary of 11.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

LAYERS = 2
WEIGHTS = {"embedding": (11, 32), "positions": (400, 32)}
WEIGHTS |= {f"{name}{n}": (32, size) for n in range(LAYERS) for name, size in (("wq", 32), ("wk", 16), ("wv", 16))}
MASK = "int64[batch, total] attention_mask,"

# Positions come from the mask, as in transformers' `generate`.
POSITIONS = """
    seen = CumSum(attention_mask, one)
    tokens = Shape <start = 1> (input_ids)
    first = Neg(tokens)
    recent = Slice(seen, first, far, axis_1)
    placed = Gather(positions, recent)
    words = Gather(embedding, input_ids)
    x0 = Add(words, placed)
"""

# The mask as transformers exports it: the padding is looked up in the flattened mask, and joined with a triangle.
BIAS = """
    shape = Shape(attention_mask)
    sequences = Gather(shape, zero)
    total = Gather(shape, one)
    count = Squeeze(tokens)
    start = Sub(total, count)
    keys = Range(zero, total, one)
    queries = Range(start, total, one)
    column = Unsqueeze(queries, axis_1)
    causal = LessOrEqual(keys, column)
    rows = Range(zero, sequences, one)
    row_starts = Mul(rows, total)
    offsets = Reshape(row_starts, by_sequence)
    places = Add(offsets, keys)
    flat = Reshape(attention_mask, any)
    unpadded = Gather(flat, places)
    is_token = Cast <to = 9> (unpadded)
    allowed = And(causal, is_token)
    bias = Where(allowed, nothing, lowest)
"""

HEADS = """
    {x}_split{n} = Reshape({x}{n}, heads)
    {x}_heads{n} = Transpose <perm = [0, 2, 1, 3]> ({x}_split{n})
"""

CONCAT = """
    present_key{n} = Concat <axis = 2> (past_key{n}, k_heads{n})
    present_value{n} = Concat <axis = 2> (past_value{n}, v_heads{n})
    keys_apart{n} = Unsqueeze(present_key{n}, axis_2)
    keys_twice{n} = Expand(keys_apart{n}, twice)
    keys{n} = Reshape(keys_twice{n}, repeated)
    values_apart{n} = Unsqueeze(present_value{n}, axis_2)
    values_twice{n} = Expand(values_apart{n}, twice)
    values{n} = Reshape(values_twice{n}, repeated)
    turned{n} = Transpose <perm = [0, 1, 3, 2]> (keys{n})
    scores{n} = MatMul(q_heads{n}, turned{n})
    masked{n} = Add(scores{n}, bias)
    weights{n} = Softmax(masked{n})
    mixed{n} = MatMul(weights{n}, values{n})
    joined{n} = Transpose <perm = [0, 2, 1, 3]> (mixed{n})
    y{n} = Reshape(joined{n}, hidden)
"""

LENGTHS = """
    counted = ReduceSum <keepdims = 0> (attention_mask, axis_1)
    last = Sub(counted, one)
    seqlens_k = Cast <to = 6> (last)
    shape = Shape(attention_mask)
    total = Gather(shape, one)
    total_sequence_length = Cast <to = 6> (total)
"""

GROUPED = """
    y{n}, present_key{n}, present_value{n} = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (
        q{n}, k{n}, v{n}, past_key{n}, past_value{n}, seqlens_k, total_sequence_length)
"""

WRITE_INDICES = """
    last = Cast <to = 7> (seqlens_k)
    filled = Add(last, one)
    tokens = Shape <start = 1> (input_ids)
    starts = Sub(filled, tokens)
"""

SCATTER = """
    present_key{n} = TensorScatter(past_key{n}, k_heads{n}, starts)
    present_value{n} = TensorScatter(past_value{n}, v_heads{n}, starts)
    mixed{n} = Attention <is_causal = 1> (q_heads{n}, present_key{n}, present_value{n}, "", "", "", filled)
    joined{n} = Transpose <perm = [0, 2, 1, 3]> (mixed{n})
    y{n} = Reshape(joined{n}, hidden)
"""

CONSTANTS = {"zero": 0, "one": 1, "axis_1": [1], "axis_2": [2], "far": [2**62], "any": [-1], "hidden": [0, 0, 32]}
CONSTANTS |= {"heads": [0, 0, -1, 8], "by_sequence": [-1, 1, 1, 1], "twice": [1, 1, 2, 1, 1], "repeated": [0, 4, -1, 8]}


def decoder(inputs: str, prelude: str, attention: str, outputs: str = "") -> onnx.ModelProto:
    caches = [f"{kind}{n}" for n in range(LAYERS) for kind in ("key", "value")]
    past = ", ".join(f"float[batch, 2, past, 8] past_{cache}" for cache in caches)
    present = ", ".join(f"float[batch, 2, ?, 8] present_{cache}" for cache in caches)
    body = prelude if "x0 =" in prelude else prelude + "x0 = Gather(embedding, input_ids)\n"
    for n in range(LAYERS):
        body += "".join(f"{x}{n} = MatMul(x{n}, w{x}{n})\n" for x in "qkv")
        body += "".join(HEADS.format(x=x, n=n) for x in "qkv" if "_heads" in attention)
        body += attention.format(n=n) + f"x{n + 1} = Add(x{n}, y{n})\n"
    model = parser.parse_model(f"""
        <ir_version: 11, opset_import: ["" : 24, "com.microsoft" : 1]>
        decoder (int64[batch, new] input_ids, {inputs} {past}) => (float[batch, new, 32] states, {outputs} {present})
        {{ {body} states = Identity(x{LAYERS}) }}
    """)
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in WEIGHTS.items()}
    # A table that repeats keeps the file small.
    arrays["positions"] = arrays["positions"][:, :1]
    arrays |= {name: np.array(value, np.int64) for name, value in CONSTANTS.items()}
    arrays |= {"nothing": np.array(0, np.float32), "lowest": np.array(np.finfo(np.float32).min)}
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(arrays[name], name) for name in arrays if name in used)
    return model


def main(folder: Path) -> None:
    lengths = "int32[batch] seqlens_k,"
    models = {
        "concat": decoder(MASK, POSITIONS + BIAS, CONCAT),
        "concat_with_weights": decoder(MASK, POSITIONS + BIAS, CONCAT, "float[batch, 4, new, ?] weights0,"),
        "grouped_query": decoder(MASK, LENGTHS, GROUPED),
        "grouped_query_with_lengths": decoder(f"{lengths} int32 total_sequence_length,", "", GROUPED),
        "tensor_scatter": decoder(lengths, WRITE_INDICES, SCATTER),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
