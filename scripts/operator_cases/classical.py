"""The ai.onnx.ml operators that need no strings."""

from typing import Any

import numpy as np
from recipe import Case, Dice, recipe

FEATURES = 4


def classical(d: Dice, operator: str, attributes: dict[str, Any], outputs: int = 1) -> Case:
    return Case(operator, 17, lambda: [d.floats(d.between(1, 9), FEATURES)], attributes, [True] * outputs, "ai.onnx.ml")


def numbers(d: Dice, count: int) -> list[float]:
    return [float(value) for value in d.floats(count)]


@recipe
def preprocessing(d: Dice) -> Case:
    count = d.pick(1, FEATURES)
    options: list[tuple[str, dict[str, Any]]] = [
        ("Scaler", {"offset": numbers(d, count), "scale": numbers(d, count)}),
        ("Normalizer", {"norm": d.pick("MAX", "L1", "L2")}),
        ("Binarizer", {"threshold": d.maybe(0.3)}),
    ]
    return classical(d, *d.pick(*options))


@recipe
def imputer(d: Dice) -> Case:
    missing = d.pick(1.0, float("nan"))
    attributes = {"imputed_value_floats": numbers(d, d.pick(1, FEATURES)), "replaced_value_float": missing}
    return Case(
        "Imputer",
        17,
        lambda: [np.where(d.floats(3, FEATURES) > 0, missing, d.floats(3, FEATURES)).astype(np.float32)],
        attributes,
        domain="ai.onnx.ml",
    )


@recipe
def categories(d: Dice) -> Case:
    options: list[tuple[str, dict[str, Any]]] = [
        ("OneHotEncoder", {"cats_int64s": [4, 1, 2]}),
        ("LabelEncoder", {"keys_int64s": [4, 1, 2], "values_int64s": [7, 8, 9], "default_int64": d.maybe(5)}),
        ("LabelEncoder", {"keys_int64s": [4, 1, 2], "values_floats": numbers(d, 3), "default_float": d.maybe(0.5)}),
    ]
    operator, attributes = d.pick(*options)
    return Case(operator, 17, lambda: [d.integers(0, 5, d.between(1, 5), 2)], attributes, domain="ai.onnx.ml")


@recipe
def linear_model(d: Dice) -> Case:
    count = d.between(2, 4)
    attributes = {"coefficients": numbers(d, count * FEATURES), "intercepts": numbers(d, count)}
    if d.coin():
        return classical(d, "LinearRegressor", {"targets": count, **attributes})
    labels = {"classlabels_ints": [7, 3, 9, 4][:count], "post_transform": d.pick("NONE", "SOFTMAX", "LOGISTIC")}
    return classical(d, "LinearClassifier", {**labels, **attributes}, 2)


def forest(d: Dice, prefix: str, targets: int, low: float) -> dict[str, Any]:
    """Full trees of random depths. Each leaf has a weight for each target."""
    nodes, leaves = [], []
    for tree in range(d.between(1, 4)):
        branches = 2 ** d.between(0, 3) - 1
        for node in range(2 * branches + 1):
            mode = d.pick("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT") if node < branches else "LEAF"
            children = (2 * node + 1, 2 * node + 2) if node < branches else (0, 0)
            nodes.append((tree, node, mode, d.between(0, FEATURES - 1), float(d.floats()), *children))
            if node >= branches:
                leaves += [(tree, node, target, float(d.floats(low=low, high=0.4))) for target in range(targets)]
    node_fields = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{name}" for name in node_fields]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*leaves, strict=True)], strict=True))


@recipe
def tree_regressor(d: Dice) -> Case:
    targets = d.between(1, 3)
    attributes = {
        "n_targets": targets,
        "aggregate_function": d.pick("SUM", "AVERAGE", "MIN", "MAX"),
        "base_values": d.maybe(numbers(d, targets)),
    }
    return classical(d, "TreeEnsembleRegressor", forest(d, "target", targets, -0.4) | attributes)


@recipe
def tree_classifier(d: Dice) -> Case:
    classes = d.pick(2, 3, 4)
    scored, boosted = 1 if classes == 2 else classes, d.coin()
    attributes = {
        "classlabels_int64s": [0, 1] if classes == 2 else [7, 3, 9, 4][:classes],
        "post_transform": d.pick("NONE", "LOGISTIC" if classes == 2 else "SOFTMAX") if boosted else "NONE",
        "base_values": d.maybe(numbers(d, scored)) if boosted else None,
    }
    return classical(d, "TreeEnsembleClassifier", forest(d, "class", scored, -0.4 if boosted else 0) | attributes, 2)
