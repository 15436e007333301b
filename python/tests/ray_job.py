"""Embeds texts on a local Ray with two workers, one of which is killed midway. test_ray.py runs it on loopback.

usage: python ray_job.py MODEL TEXTS OUT
"""

import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import local_ray
from embed_texts import Embedder


class Mortal(Embedder):
    """It notes each time that it compiles. The first worker to reach its second batch is killed in it."""

    def __init__(self, folder: Path, out: Path) -> None:
        super().__init__(folder)
        self.out, self.batches = out, 0
        with (out / "compiled").open("a") as log:
            print(os.getpid(), self.session.device, self.session.threads, file=log)

    def postprocess(self, batch: Mapping[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        self.batches += 1
        if self.batches == 2:
            try:
                (self.out / "killed").touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().postprocess(batch, outputs)


def main(model: Path, texts: Path, out: Path) -> None:
    local_ray.start(cpus=2)
    import ray

    ray.data.read_parquet(str(texts)).repartition(8).map_batches(
        Mortal,
        fn_constructor_args=[model, out],
        batch_size=4,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=0.5,
    ).write_parquet(str(out / "embeddings"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
