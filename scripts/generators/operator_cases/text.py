"""The operators on strings."""

from typing import Any

import numpy as np
from onnx import TensorProto

from .recipe import Array, Case, Dice, Weight, constant, recipe

WORDS = ["a", "The", "the", "naïve", "ÉTÉ", "to_do", "42", "-", ""]


def words(d: Dice, *shape: int) -> Array:
    return np.asarray(np.array(WORDS, object)[d.integers(0, len(WORDS) - 1, *shape)], object)


def sentences(d: Dice, *shape: int) -> Array:
    joined = [d.pick(" ", ", ", "  ").join(words(d, d.between(0, 6))) for _ in range(int(np.prod(shape)))]
    return np.array(joined, object).reshape(shape)


@recipe
def string_moves(d: Dice) -> Case:
    def matrix() -> Array:
        return words(d, d.between(2, 5), 3)

    row = Weight(words(d, 1, 3))
    return d.pick(
        Case("Concat", 20, lambda: [matrix(), row], {"axis": 0}),
        Case("Equal", 20, lambda: [matrix(), row]),
        Case("Expand", 20, lambda: [matrix(), constant([2, 1, 1])]),
        Case("Gather", 20, lambda: [row, d.integers(-3, 2, d.between(1, 4))], {"axis": 1}),
        Case("ScatterElements", 20, lambda: [matrix(), constant([[1, 0, 1]]), row]),
        Case("Slice", 20, lambda: [matrix(), constant([-1]), constant([0]), constant([0]), constant([-2])]),
        Case("StringConcat", 20, lambda: [matrix(), row]),
        Case("Transpose", 20, lambda: [matrix()]),
        Case("Unique", 20, lambda: [matrix()], {"sorted": d.maybe(0), "axis": d.maybe(0)}, [True] * 4),
        Case("Where", 20, lambda: [d.floats(3) > 0, matrix(), row]),
    )


@recipe
def string_cast(d: Dice) -> Case:
    numerals = np.array(["7", "-12", "1e3", "0.25", "+INF", "-inf", "NaN"], object)
    return d.pick(
        Case("Cast", 20, lambda: [d.floats(9) * np.float32(10.0 ** d.between(-7, 10))], {"to": TensorProto.STRING}),
        Case("Cast", 20, lambda: [d.integers(-(2**62), 2**62, 4)], {"to": TensorProto.STRING}),
        Case("Cast", 20, lambda: [numerals[d.integers(0, 6, 5)]], {"to": TensorProto.FLOAT}),
        Case("Cast", 20, lambda: [numerals[d.integers(0, 1, 5)]], {"to": TensorProto.INT64}),
    )


@recipe
def string_categories(d: Dice) -> Case:
    known = ["the", "", "ÉTÉ"]
    options: list[tuple[str, dict[str, Any]]] = [
        ("OneHotEncoder", {"cats_strings": known}),
        ("OneHotEncoder", {"cats_strings": WORDS, "zeros": 0}),
        ("CategoryMapper", {"cats_strings": known, "cats_int64s": [4, 1, 2], "default_int64": d.maybe(9)}),
        ("LabelEncoder", {"keys_strings": known, "values_strings": ["x", "y", ""], "default_string": d.maybe("?")}),
        ("LabelEncoder", {"keys_strings": known, "values_floats": [0.5, 1.5, 2.5]}),
    ]
    operator, attributes = d.pick(*options)
    return Case(operator, 17, lambda: [words(d, d.between(1, 5), 2)], attributes, domain="ai.onnx.ml")


@recipe
def string_normalizer(d: Dice) -> Case:
    attributes = {
        "case_change_action": d.pick("NONE", "LOWER", "UPPER"),
        "is_case_sensitive": d.maybe(1),
        "locale": d.pick("C", "C.UTF-8"),
        "stopwords": d.maybe(["the", "été", "a"]),
    }
    rows = d.pick([], [1])
    return Case("StringNormalizer", 20, lambda: [words(d, *rows, d.between(1, 6))], attributes)


@recipe
def string_split(d: Dice) -> Case:
    attributes = {"delimiter": d.maybe(d.pick(" ", ", ")), "maxsplit": d.maybe(d.between(0, 2))}
    return Case("StringSplit", 20, lambda: [sentences(d, d.between(1, 3), 2)], attributes, [True, True])


PATTERNS = [r"\w+", r"\b\w\w+\b", r"\pL+", r"(?i)the|the, a", r"[^\s,]+", r"\d*\W?", r"^.{2,4}", r"[a-z]+$"]


@recipe
def regex_full_match(d: Dice) -> Case:
    return Case("RegexFullMatch", 20, lambda: [words(d, d.between(1, 9))], {"pattern": d.pick(*PATTERNS)})


@recipe
def tokenizer(d: Dice) -> Case:
    attributes: dict[str, Any] = {"mark": d.between(0, 1), "mincharnum": d.between(1, 2), "pad_value": "#"}
    if d.coin():
        attributes["tokenexp"] = d.pick(".", *PATTERNS)
    else:
        attributes["separators"] = d.pick([""], [" "], [", *", "[ _]"])
    columns = d.pick([], [2])
    return Case("Tokenizer", 17, lambda: [sentences(d, d.between(1, 3), *columns)], attributes, domain="com.microsoft")


@recipe
def string_ngrams(d: Dice) -> Case:
    attributes = {
        "mode": d.pick("TF", "IDF", "TFIDF"),
        "min_gram_length": d.between(1, 2),
        "max_gram_length": 2,
        "max_skip_count": d.between(0, 2),
        "pool_strings": ["a", "the", "42", "a", "the", "-", "a"],
        "ngram_counts": [0, 3],
        "ngram_indexes": [3, 0, 2, 4, 1],
        "weights": d.maybe([0.5, 1.5, 2.5, 3.5, 4.5]),
    }
    return Case("TfIdfVectorizer", 17, lambda: [words(d, d.between(1, 3), d.between(1, 30))], attributes)


@recipe
def murmur_hash(d: Dice) -> Case:
    attributes, is_text = {"seed": d.between(0, 99), "positive": d.between(0, 1)}, d.coin()
    return Case(
        "MurmurHash3",
        17,
        lambda: [sentences(d, d.between(1, 6)) if is_text else d.integers(-99, 99, 4, dtype=np.int32)],
        attributes,
        domain="com.microsoft",
    )
