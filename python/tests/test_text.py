"""Language models and text encoders, against transformers and sentence-transformers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import frit
from frit.ray import Embedder, Reranker

pytestmark = pytest.mark.torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["A cat sat.", "", "  Zürich liegt am See, 東京は大きい 🙂", "word " * 14]


def assert_close(found, expected):
    errors = np.linalg.norm(np.asarray(found) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.shape(found) == expected.shape and errors.max() < 2e-4, errors


@pytest.fixture(scope="module")
def smollm():
    return frit.LanguageModel(f"hf:{SMOLLM}")


def test_greedy_tokens_equal_transformers(smollm):
    import torch
    import transformers

    messages = [{"role": "user", "content": "Write three words in Chinese, and an emoji."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = oracle.generate(**prompt, max_new_tokens=40, do_sample=False)[0].tolist()
    stream = smollm.chat(messages, max_tokens=40)
    pieces = list(stream)
    assert stream.prompt_token_ids + stream.token_ids == expected
    assert "".join(pieces) == stream.text == tokenizer.decode(stream.token_ids, skip_special_tokens=True)


def test_streams_can_be_interleaved_closed_and_shaped(smollm):
    first, second = (smollm.generate("1, 2, 3,", max_tokens=20, stop=stop, logprobs=2) for stop in ["7", None])
    assert next(first) == next(second)
    second.close()
    assert (first.finish().text, first.finish_reason, list(second)) == (" 4, 5, 6, ", "stop", [])
    assert [row[0] for row in first.top_logprobs] == list(zip(first.token_ids, first.logprobs, strict=True))
    schema = {"type": "object", "properties": {"age": {"type": "integer", "maximum": 99, "minimum": 1}}}
    schema |= {"required": ["age"], "additionalProperties": False}
    answer = smollm.chat([{"role": "user", "content": "Invent an age."}], json_schema=schema).finish()
    assert 1 <= json.loads(answer.text)["age"] <= 99


def test_mistakes_are_named(smollm):
    with pytest.raises(TypeError, match="max_length"):
        smollm.generate("a", max_length=3)
    with pytest.raises(frit.InvalidArgument, match="9000 tokens.*8192"):
        smollm.generate([5] * 9000)
    for token in [-1, 2**32, 1.5]:
        for use in [smollm.tokenizer.decode, smollm.generate]:
            with pytest.raises(frit.InvalidArgument, match=f"{token} is not a token id"):
                use([5, token])
    with pytest.raises(frit.InvalidArgument):
        smollm.generate("a", max_tokens=-1)
    with pytest.raises(frit.Unsupported, match="image_url"):
        smollm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}])


def seeded_encoder(folder, model_type, tokenizer_name, **settings):
    """A tiny model with a real tokenizer, as transformers saves it."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=64)
    sizes = {"hidden_size": 20, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 34}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), max_position_embeddings=66, initializer_range=0.3, **sizes, **settings
    )
    kind = transformers.AutoModelForSequenceClassification if settings.get("num_labels") else transformers.AutoModel
    kind.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "modes", "pools_prompt"),
    [
        ("bert", "google-bert/bert-base-cased", "cls", True),
        ("roberta", "FacebookAI/roberta-base", ["max", "mean_sqrt_len_tokens", "lasttoken"], True),
        ("xlm-roberta", "FacebookAI/xlm-roberta-base", ["weightedmean", "mean"], False),
    ],
)
def test_embeddings_equal_sentence_transformers(tmp_path, model_type, tokenizer, modes, pools_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    network = modules.Transformer(seeded_encoder(tmp_path / "plain", model_type, tokenizer), max_seq_length=40)
    pooling = modules.Pooling(20, modes, include_prompt=pools_prompt)
    steps = [network, pooling, modules.Dense(pooling.pooling_output_dimension, 12), modules.Normalize()]
    oracle = SentenceTransformer(modules=steps, prompts={"query": "a query: "}, device="cpu")
    oracle.save(str(tmp_path / "whole"), create_model_card=False)

    encoder, texts = frit.TextEncoder(tmp_path / "whole"), [*TEXTS, "long " * 99]
    for prompt in [None, "query"]:
        assert_close(encoder.embed(texts, prompt_name=prompt, truncate=True), oracle.encode(texts, prompt_name=prompt))
    assert_close(
        encoder.embed(TEXTS[0], dimensions=5), oracle.encode(TEXTS[0], truncate_dim=5, normalize_embeddings=True)
    )
    with pytest.raises(frit.InvalidArgument, match=r"text 4: it has \d+ tokens, and the model takes 40"):
        encoder.embed(texts)


def test_scores_equal_a_cross_encoders(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = seeded_encoder(tmp_path, "roberta", "FacebookAI/roberta-base", num_labels=1, type_vocab_size=1)
    batch = {
        "query": np.array(["Who sat?", "b " * 50, "c", "d"]),
        "document": np.array([*TEXTS[:1], "e " * 40, *TEXTS[2:]]),
    }
    expected = CrossEncoder(folder, device="cpu").predict(
        list(zip(*(column.tolist() for column in batch.values()), strict=True))
    )
    assert_close(Reranker(folder, truncate=True)(batch)["score"], expected)


def test_an_export_gives_what_its_safetensors_do():
    expected = frit.TextEncoder("hf:sentence-transformers/all-MiniLM-L6-v2").embed(TEXTS)
    found = Embedder("hf:Xenova/all-MiniLM-L6-v2")({"text": np.array(TEXTS, object)})["embedding"]
    assert_close(found / np.linalg.norm(found, axis=1, keepdims=True), expected)


@pytest.mark.parametrize("page", ["language-models.md", "embeddings.md"])
def test_the_manuals_examples_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(block, {})  # noqa: S102
