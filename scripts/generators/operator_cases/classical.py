"""The ai.onnx.ml operators, and the com.microsoft ones that scikit-learn's exporter writes for numbers."""

from typing import Any

import numpy as np

from .recipe import Case, Dice, Inputs, recipe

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
        ("Normalizer", {"norm": d.pick("L1", "L2")}),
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
    transform = {"post_transform": d.pick("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"), "multi_class": d.maybe(1)}
    return classical(d, "LinearClassifier", labels(d, count) | transform | attributes, 2)


def labels(d: Dice, count: int) -> dict[str, Any]:
    if d.coin():
        return {"classlabels_ints": [7, 3, 9, 4][:count]}
    return {"classlabels_strings": ["ja", "", "né", "c"][:count]}


def support_vectors(d: Dice, count: int) -> dict[str, Any]:
    return {
        "kernel_type": d.pick("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [d.pick(0.25, 0.7), d.pick(0.0, 0.5), d.pick(2.0, 3.0)],
        "support_vectors": numbers(d, count * FEATURES) or None,
    }


@recipe
def svm_regressor(d: Dice) -> Case:
    count = d.pick(0, 1, 8, 19)
    attributes = {"n_supports": count, "coefficients": numbers(d, count or FEATURES), "rho": numbers(d, 1)}
    return classical(d, "SVMRegressor", support_vectors(d, count) | attributes | {"one_class": d.maybe(1)})


@recipe
def svm_classifier(d: Dice) -> Case:
    classes = d.between(2, 4)
    sizes, pairs = d.several(classes, 1, 5), classes * (classes - 1) // 2
    attributes = {
        "vectors_per_class": sizes,
        "coefficients": numbers(d, (classes - 1) * sum(sizes)),
        "rho": numbers(d, pairs),
    }
    if d.coin():
        attributes |= {"prob_a": numbers(d, pairs), "prob_b": numbers(d, pairs)}
    return classical(d, "SVMClassifier", labels(d, classes) | support_vectors(d, sum(sizes)) | attributes, 2)


@recipe
def feature_vectorizer(d: Dice) -> Case:
    widths = d.several(d.between(1, 3), 1, 4)

    def inputs() -> Inputs:
        rows = d.between(1, 4)
        return [d.integers(-9, 9, rows, width) for width in widths]

    return Case("FeatureVectorizer", 17, inputs, {"inputdimensions": d.several(len(widths), 1, 4)}, domain="ai.onnx.ml")


@recipe
def distances(d: Dice) -> Case:
    points, metric = d.weight(d.between(1, 20), FEATURES), {"metric": d.pick("euclidean", "sqeuclidean")}
    return Case("CDist", 17, lambda: [d.floats(d.between(1, 5), FEATURES), points], metric, domain="com.microsoft")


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
def tree_probit(d: Dice) -> Case:
    attributes = {"n_targets": 2, "aggregate_function": "AVERAGE", "post_transform": "PROBIT"}
    return classical(d, "TreeEnsembleRegressor", forest(d, "target", 2, 0.01) | attributes)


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
