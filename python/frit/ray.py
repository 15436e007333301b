"""Batch inference on Ray Data. This module neither imports Ray nor starts it."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidArgument
from ._model import ModelLike
from ._session import InferenceSession, Precision
from ._text import TextEncoder
from ._types import numpy_type

__all__ = ["Embedder", "Predictor", "Reranker"]


class Predictor:
    """A class for `Dataset.map_batches`, which compiles a model once in each worker.

        dataset.map_batches(Predictor, fn_constructor_args=["model.onnx"], batch_size=64, num_cpus=4)

    It feeds the columns that have the names of the model's inputs, and puts the outputs in their place. A subclass
    changes that in `preprocess` and `postprocess`. Outside Ray it is an ordinary callable on a dict of arrays.

    Args:
        model: A path that every worker can read, `hf:OWNER/REPO[/FILE]`, or the model's bytes.
        outputs: The outputs to keep. By default, all.
        device: By default, CUDA if Ray gave the worker a GPU, and otherwise the CPU.
        precision: As for `InferenceSession`.
        threads: By default, the whole CPUs that Ray gave the worker, and at least one.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        outputs: Sequence[str] | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        threads: int | None = None,
    ) -> None:
        device, threads = _placement(device, threads)
        self.session = InferenceSession(model, device=device, precision=precision, threads=threads)
        self.session._positions(outputs or [])
        self._outputs = list(outputs or (port.name for port in self.session.get_outputs()))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        outputs = self.session.run(self._outputs, self.preprocess(batch))
        return self.postprocess(batch, dict(zip(self._outputs, outputs, strict=True)))

    def preprocess(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs for a batch: its columns, in the declared types, with rows of lists stacked."""
        ports = self.session._inputs
        if missing := [port.name for port in ports if port.name not in batch and not port.is_optional]:
            raise InvalidArgument(f"the batch has the columns {list(batch)}, but the model also needs {missing}")
        return {port.name: _column(port.name, batch[port.name], port.element) for port in ports if port.name in batch}

    def postprocess(self, batch: Mapping[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        """The batch that goes on: the columns that are not the model's inputs, and the outputs."""
        inputs = {port.name for port in self.session._inputs}
        return {name: batch[name] for name in batch if name not in inputs} | outputs


class _Encoding:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | None = None,
        precision: Precision | None = None,
        threads: int | None = None,
    ) -> None:
        device, threads = _placement(device, threads)
        self.encoder = TextEncoder(model, device=device or "cpu", precision=precision, threads=threads)


class Embedder(_Encoding):
    """A class for `Dataset.map_batches`, which adds the column `embedding` for the texts in `column`.

    Args:
        model: As for `TextEncoder`. Every worker must be able to read it.
        column: The column with the texts.
        prompt_name: As for `TextEncoder.embed`.
        truncate: The same.
        **placement: `device`, `precision` and `threads`, as for `Predictor`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        column: str = "text",
        prompt_name: str | None = None,
        truncate: bool = False,
        **placement: Any,
    ) -> None:
        super().__init__(model, **placement)
        self._column, self._prompt_name, self._truncate = column, prompt_name, truncate

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        texts = _texts(batch, self._column)
        return {**batch, "embedding": self.encoder.embed(texts, prompt_name=self._prompt_name, truncate=self._truncate)}


class Reranker(_Encoding):
    """A class for `Dataset.map_batches`, which adds the column `score` for the pairs in `query` and `document`.

    Args:
        model: A cross-encoder, as for `TextEncoder`.
        truncate: As for `TextEncoder.rerank`.
        **placement: `device`, `precision` and `threads`, as for `Predictor`.
    """

    def __init__(self, model: str | os.PathLike[str], *, truncate: bool = False, **placement: Any) -> None:
        super().__init__(model, **placement)
        self._truncate = truncate

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        scores = self.encoder.rerank(_texts(batch, "query"), _texts(batch, "document"), truncate=self._truncate)
        return {**batch, "score": scores}


def _texts(batch: Mapping[str, Any], column: str) -> list[str]:
    if column not in batch:
        raise InvalidArgument(f"the batch has the columns {list(batch)}, and no {column!r}")
    if not all(isinstance(text, str) for text in batch[column]):
        raise InvalidArgument(f"column {column!r} must hold only texts")
    return list(batch[column])


def _placement(device: str | None, threads: int | None) -> tuple[str | None, int | None]:
    """What is not given is what Ray gave this worker."""
    resources = _assigned_resources()
    if resources is None:
        return device, threads
    # Ray hides every other GPU from the worker, so its own is the first.
    own_device, own_threads = "cuda:0" if resources.get("GPU") else "cpu", max(1, int(resources.get("CPU", 1)))
    return device or own_device, own_threads if threads is None else threads


def _assigned_resources() -> Mapping[str, float] | None:
    """What Ray gave this process, if it is one of Ray's workers."""
    ray = sys.modules.get("ray")
    # Asking a Ray that has not started would start one.
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_assigned_resources() if context.worker.mode == ray.WORKER_MODE else None


def _stacked(values: Any) -> NDArray[Any]:
    array = np.asarray(values)
    if array.dtype != object or not array.size:
        return array
    if array.ndim == 0:
        raise TypeError(f"it holds {values!r}")
    return np.stack([_stacked(row) for row in array])


def _column(name: str, values: Any, element: str | None) -> NDArray[Any]:
    """Tables hold 64-bit numbers whatever a model takes, so a column is cast if that loses nothing but precision."""
    try:
        array = _stacked(values)
        if element is None or array.dtype.name == element:
            return array
        if array.size and array.dtype.kind in "OUSc":
            raise TypeError(f"it holds {array.dtype}")
        with np.errstate(invalid="ignore"):
            cast = array.astype(numpy_type(element))
        if cast.dtype.kind in "iub" and not np.array_equal(cast, array):
            raise ValueError("not all of its values fit")
        return cast
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"column {name!r} is not a tensor of {element}: {error}") from None
