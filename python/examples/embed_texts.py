"""Embeds the `text` column of a Parquet file with MiniLM, on Ray Data.

    pip install '.[ray]' huggingface_hub tokenizers
    hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
    scripts/on_loopback.sh python python/examples/embed_texts.py minilm texts.parquet embeddings/

With --address it joins a cluster instead, whose workers must all have Frit and see the three paths.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import frit.ray
import local_ray

# The most tokens that MiniLM's sentence embeddings are meant for.
TOKENS = 256


class Embedder(frit.ray.Predictor):
    """Adds the column `embedding`: the mean of a text's token vectors, scaled to length one."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "onnx" / "model.onnx")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(TOKENS)
        self.tokenizer.enable_padding()

    def preprocess(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        # A missing text counts as an empty one.
        texts = self.tokenizer.encode_batch([text or "" for text in batch["text"].tolist()])
        self.mask = np.array([text.attention_mask for text in texts], np.int64)
        ids = np.array([text.ids for text in texts], np.int64)
        return {"input_ids": ids, "attention_mask": self.mask, "token_type_ids": np.zeros_like(ids)}

    def postprocess(self, batch: Mapping[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        sums = outputs["last_hidden_state"].sum(axis=1, where=self.mask[..., None] == 1)
        return {**batch, "embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with onnx/model.onnx and tokenizer.json")
    parser.add_argument("texts", type=Path, help="a Parquet file, or a folder of them")
    parser.add_argument("embeddings", type=Path, help="the folder that gets Parquet files")
    parser.add_argument("--address", help="a running cluster, such as auto")
    parser.add_argument("--workers", type=int, default=2)
    # Reading and writing need CPUs too, so workers that take them all stall the job.
    parser.add_argument("--cpus", type=float, default=0.5, help="for each worker")
    parser.add_argument("--gpus", type=float, default=0, help="for each worker")
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()

    import ray

    if arguments.address in (None, "", "local"):
        local_ray.start()
    else:
        ray.init(address=arguments.address)
    texts = ray.data.read_parquet(str(arguments.texts.absolute()))
    # One file is one block, which one worker would have to itself.
    texts.repartition(4 * arguments.workers).map_batches(
        Embedder,
        fn_constructor_args=[arguments.model.absolute()],
        batch_size=arguments.batch_size,
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_cpus=arguments.cpus,
        num_gpus=arguments.gpus,
    ).write_parquet(str(arguments.embeddings.absolute()))


if __name__ == "__main__":
    main()
