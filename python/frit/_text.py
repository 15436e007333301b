"""Language models and text encoders."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidArgument
from ._session import Precision


class GenerateOptions(TypedDict, total=False):
    """How a text is generated. What is left out, or `None`, is as the model's files recommend."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | None
    logprobs: int | None


def _token_ids(ids: Sequence[int]) -> list[int]:
    """The ids as a list. One that no vocabulary could have is refused by name."""
    listed = list(ids)
    for token in listed:
        if not hasattr(token, "__index__") or not 0 <= token < 2**32:
            raise InvalidArgument(f"{token!r} is not a token id")
    return listed


class TextStream(Iterator[str]):
    """The pieces of one text, as they are generated. Leaving it unfinished, or closing it, stops the work.

    Attributes:
        prompt_token_ids: The prompt.
        text: The pieces so far, joined.
        token_ids: The tokens so far.
        finish_reason: Once the text has ended, `"stop"` or `"length"`.
        logprobs: With the option `logprobs`, each token's log-probability.
        top_logprobs: With the same, the ids of the likeliest tokens at each place, with theirs.
    """

    def __init__(self, model: _native.LanguageModel, prompt: list[int], options: GenerateOptions) -> None:
        if unknown := options.keys() - GenerateOptions.__optional_keys__:
            raise TypeError(f"there is no option {min(unknown)!r}")
        stop, schema = options.get("stop") or [], options.get("json_schema")
        given = {
            **dict.fromkeys(GenerateOptions.__optional_keys__),
            **options,
            "stop": [stop] if isinstance(stop, str) else list(stop),
            "json_schema": None if schema is None else json.dumps(schema),
        }
        try:
            self._stream = model.start(prompt, given)
        except (OverflowError, TypeError) as error:
            raise InvalidArgument(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from None
        self.prompt_token_ids = prompt
        self.text = ""
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.logprobs: list[float] = []
        self.top_logprobs: list[list[tuple[int, float]]] = []

    def __next__(self) -> str:
        while token := self._stream.advance():
            token_id, piece, self.finish_reason, logprob, likeliest = token
            self.token_ids.append(token_id)
            self.text += piece
            if logprob is not None:
                self.logprobs.append(logprob)
                self.top_logprobs.append(likeliest)
            if piece:
                return piece
        raise StopIteration

    def finish(self) -> Self:
        """Generates the rest."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Gives up the rest."""
        self._stream.close()


class Tokenizer:
    """The vocabulary and the chat template of a model, which is named as for `LanguageModel`. It needs no weights."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._inner = _native.Tokenizer(os.fspath(model))

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no control token."""
        return self._inner.encode(text, False)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids of the prompt for the next turn. `messages` and `tools` are as in OpenAI's requests."""
        return self._inner.encode_chat(
            json.dumps({"messages": messages, "tools": tools, "chat_template_kwargs": template_variables})
        )

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, with control tokens spelled out and any space that a SentencePiece token starts with."""
        return self._inner.decode(_token_ids(ids))


class LanguageModel:
    """A model that chats, or continues texts. A prompt that starts like the last one reuses its work.

    Args:
        model: A `.gguf` file, a Hugging Face folder, `hf:OWNER/REPO` or `hf:OWNER/REPO:TYPE`.
        device: `cpu`, `cuda[:N]` or `wgpu[:N]`.
        precision: As for `InferenceSession`.
        threads: By default, the physical cores.
        context: The most tokens of a prompt and its text together. By default, what the model allows.
        quantize: A GGUF type that the weights are rounded to while they load, such as `Q8_0` or `Q4_K_M`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "cpu",
        precision: Precision | None = None,
        threads: int | None = None,
        context: int | None = None,
        quantize: str | None = None,
    ) -> None:
        self._model = _native.LanguageModel((os.fspath(model), device, precision, threads, context, quantize))
        self.context = self._model.context()

    @property
    def tokenizer(self) -> Tokenizer:
        """Its tokenizer."""
        tokenizer = Tokenizer.__new__(Tokenizer)
        tokenizer._inner = self._model.tokenizer()
        return tokenizer

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> TextStream:
        """The model's next turn. `messages` and `tools` are as in OpenAI's requests."""
        prompt = self.tokenizer.encode_chat(messages, tools=tools, template_variables=template_variables)
        return TextStream(self._model, prompt, options)

    def generate(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> TextStream:
        """What follows some token ids, or a text with no chat template. The text may spell control tokens."""
        ids = self._model.tokenizer().encode(prompt, True) if isinstance(prompt, str) else _token_ids(prompt)
        return TextStream(self._model, ids, options)


class TextEncoder:
    """An embedding model or a cross-encoder, with the settings that sentence-transformers keeps beside it.

    Args:
        model: A Hugging Face folder, an ONNX export in one, or `hf:OWNER/REPO`.
        device: `cpu`, `cuda[:N]` or `wgpu[:N]`.
        precision: As for `InferenceSession`.
        threads: By default, the physical cores.
        context: The most tokens of a text. By default, what the model's files say.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "cpu",
        precision: Precision | None = None,
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        self._encoder = _native.TextEncoder((os.fspath(model), device, precision, threads, context, None))
        self.context = self._encoder.context()

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """A row for each text, or a vector for one. A text over the context is an error, unless it may be cut."""
        rows = self._encoder.embed(
            [texts] if isinstance(texts, str) else list(texts), prompt_name, truncate, dimensions
        )
        return rows.reshape(-1) if isinstance(texts, str) else rows

    def rerank(
        self, query: str | Sequence[str], documents: Sequence[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """How well each document answers the query, or its own of a list of queries. Higher is better."""
        queries = [query] * len(documents) if isinstance(query, str) else query
        if isinstance(documents, str) or len(queries) != len(documents):
            raise InvalidArgument("documents must be a list of texts, with one query or one for each")
        return self._encoder.rerank(list(zip(queries, documents, strict=True)), truncate)
