"""Writes a tiny seeded language model of each architecture, with awkward settings, and what transformers makes of it.

usage: python -m scripts.generators.language_models OUT LLAMA_CPP [NAME...]

Each case gets a Hugging Face folder, llama.cpp's conversion of it where GGUF can hold its settings, and `expected.npz`.
`scripts/llama_cpp_source.sh` fetches LLAMA_CPP.
"""

import argparse
import dataclasses
import importlib
import json
import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

PROMPT = "Pack my box with five dozen liquor jugs, said the quick brown fox (twice: 12 + 30)."
NEW_TOKENS = 20
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
VOCABULARY = 257 + len(SPECIAL)

COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 257,
    "eos_token_id": 258,
    "pad_token_id": None,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """`fits_gguf` says whether llama.cpp's converter keeps all of its settings."""

    model_type: str
    settings: dict[str, Any]
    fits_gguf: bool = True


def rope(kind: str, **parameters: Any) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": 900.0, **parameters}


def long_rope(after: int) -> dict[str, Any]:
    parameters = rope("longrope", short_factor=[1.0, 1.3, 2.0], long_factor=[1.5, 4.0, 9.0], partial_rotary_factor=0.75)
    return {"rope_parameters": parameters, "original_max_position_embeddings": after}


SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128, beta_fast=16.0)
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "final_logit_softcapping": 3.0}
CASES = {
    "llama": Case("llama", {"rope_parameters": LLAMA3, "head_dim": 12, "attention_bias": True, "mlp_bias": True}),
    "llama_linear": Case("llama", {"rope_parameters": rope("linear", factor=2.5), "tie_word_embeddings": True}),
    "llama_dynamic": Case("llama", {"rope_parameters": rope("dynamic", factor=2.0), "hidden_act": "gelu"}, False),
    "mistral": Case("mistral", {"sliding_window": None, "head_dim": 10, "num_key_value_heads": 1}),
    "mistral_window": Case("mistral", {"sliding_window": 37}, False),
    "smollm3": Case("smollm3", {"num_hidden_layers": 5}),
    "qwen2": Case("qwen2", {"rope_parameters": YARN}),
    "qwen2_window": Case("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, False),
    "qwen3": Case("qwen3", {"head_dim": 20, "tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    "qwen3_moe": Case("qwen3_moe", {**EXPERTS, "norm_topk_prob": True, "head_dim": 8}),
    "qwen3_moe_mixed": Case("qwen3_moe", {**EXPERTS, "mlp_only_layers": [0]}, False),
    "gemma3": Case(
        "gemma3_text",
        {
            "num_hidden_layers": 7,
            "head_dim": 12,
            "query_pre_attn_scalar": 12,
            "sliding_window": 11,
            "final_logit_softcapping": 4.0,
            "rope_parameters": {SLIDING: rope("default", rope_theta=50.0), FULL: rope("linear", factor=8.0)},
        },
    ),
    "gemma3_scalar": Case(
        "gemma3_text",
        {"head_dim": 8, "query_pre_attn_scalar": 3, "layer_types": [FULL, SLIDING], "sliding_window": 4},
        False,
    ),
    "phi3": Case("phi3", {**long_rope(40), "sliding_window": 50}),
    # Its text outgrows the original context while it is generated.
    "phi3_crossing": Case("phi3", long_rope(len(PROMPT) + NEW_TOKENS // 2)),
    "granite": Case(
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "lfm2": Case(
        "lfm2",
        {
            "num_hidden_layers": 4,
            "layer_types": ["conv", FULL, "conv", "conv"],
            "block_multiple_of": 8,
            "conv_L_cache": 4,
        },
    ),
    "lfm2_bias": Case("lfm2", {"layer_types": [FULL, "conv"], "block_multiple_of": 8, "conv_bias": True}, False),
    "qwen3_5": Case(
        "qwen3_5_text",
        {
            "num_hidden_layers": 4,
            "head_dim": 24,
            "linear_key_head_dim": 10,
            "linear_value_head_dim": 6,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "rope_parameters": rope("default", partial_rotary_factor=0.5, mrope_section=[2, 2, 2]),
        },
    ),
    "gemma4": Case(
        "gemma4_text",
        {
            **GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": VOCABULARY,
        },
    ),
    "gemma4_moe": Case(
        "gemma4_text",
        {
            **GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 14,
        },
    ),
}


def byte_tokenizer() -> Any:
    """A token for each byte, one merge, and a few control tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*alphabet, "qq"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("q", "q")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=SPECIAL[0], eos_token=SPECIAL[1])


def seeded_model(case: Case) -> Any:
    """Every weight is far from its usual start, so that leaving one out shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.model_type, **(COMMON | case.settings))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **eager).eval()
    for tensor in model.state_dict().values():
        if tensor.ndim > 1:
            tensor.normal_(std=1.2 * tensor.shape[-1] ** -0.5)
        else:
            tensor.add_(0.25 * torch.randn_like(tensor))
    return model


def convert(folder: Path, target: Path, **options: Any) -> None:
    """Runs llama.cpp's converter in this process. It knows only real vocabularies, so it is told what this one is."""
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    own = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    told = {"get_vocab_base_pre": lambda *_: "gpt-2", "set_vocab": lambda self: self._set_vocab_gpt2(), "no_mtp": True}
    type("Converter", (own,), told | {"model_arch": own.model_arch})(
        folder, gguf.LlamaFileType.ALL_F32, target, **options
    ).write()


@torch.no_grad()
def write_case(folder: Path, case: Case, is_split: bool) -> None:
    model, tokenizer = seeded_model(case), byte_tokenizer()
    model.save_pretrained(folder, max_shard_size="100KB" if is_split else "1GB")
    tokenizer.save_pretrained(folder)
    ids, steps = tokenizer.encode(PROMPT), []
    for _ in range(NEW_TOKENS):
        steps.append(model(torch.tensor([ids])).logits[0, -1])
        ids.append(int(steps[-1].argmax()))
    # Dynamic RoPE changes only beyond the context, which a single pass may exceed.
    whole = torch.tensor([ids * (6 if "dynamic" in folder.name else 1)])
    logits = model(whole).logits
    np.savez(
        folder / "expected.npz",
        prompt=PROMPT,
        new_ids=ids[-NEW_TOKENS:],
        steps=torch.stack(steps),
        ids=whole,
        logits=logits,
    )
    if case.fits_gguf:
        convert(folder, folder / "model.gguf", split_max_tensors=12 if is_split else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("names", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    logging.disable(logging.WARNING)
    for name in arguments.names:
        write_case(arguments.out / name, CASES[name], is_split=name == "qwen2")


if __name__ == "__main__":
    main()
