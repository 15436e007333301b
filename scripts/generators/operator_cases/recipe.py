"""What a recipe draws its choices from, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
T = TypeVar("T")


@dataclass
class Weight:
    """An input that is the same in every data set. Most become initializers, and a few stay graph inputs."""

    value: Array


Inputs = Sequence[Array | Weight | None]


@dataclass
class Case:
    """One node. Axes whose lengths differ between calls of `inputs` are declared dynamic."""

    operator: str
    opset: int
    inputs: Callable[[], Inputs]
    attributes: dict[str, Any] = field(default_factory=dict)
    """Those that are None are left out."""
    outputs: Sequence[bool] = (True,)
    domain: str = ""


class Dice:
    """Seeded random choices."""

    def __init__(self, seed: Sequence[int]) -> None:
        self.rng = np.random.default_rng(seed)

    def pick(self, *options: T) -> T:
        return options[int(self.rng.integers(len(options)))]

    def coin(self) -> bool:
        return self.pick(False, True)

    def maybe(self, value: T) -> T | None:
        return value if self.coin() else None

    def between(self, low: int, high: int) -> int:
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def floats(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Array:
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def integers(self, low: int, high: int, *shape: int, dtype: DTypeLike = np.int64) -> Array:
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def weight(self, *shape: int, low: float = -0.5, high: float = 0.5) -> Weight:
        return Weight(self.floats(*shape, low=low, high=high))

    def codes(self, dtype: DTypeLike, *shape: int) -> Array:
        """Eight-bit integers over their whole range."""
        return self.integers(0, 255, *shape, dtype=np.uint8).view(dtype)

    def weight_codes(self, dtype: DTypeLike, *shape: int) -> Weight:
        """Seven-bit integers: without VNNI, ONNX Runtime saturates sums of wider products."""
        low = -64 if dtype == np.int8 else 0
        return Weight(self.integers(low, low + 127, *shape, dtype=dtype))

    def scale(self, *shape: int, about: float = 0.02) -> Weight:
        return self.weight(*shape, low=about / 2, high=about * 2)


def constant(value: Any, dtype: DTypeLike = np.int64) -> Weight:
    return Weight(np.asarray(value, dtype))


Recipe = Callable[[Dice], Case]
RECIPES: dict[str, Recipe] = {}


def recipe(function: Recipe) -> Recipe:
    RECIPES[function.__name__] = function
    return function
