"""Overloads `frit serve` on loopback with good, malformed, oversized and abandoned requests. It needs Linux.

usage: python -m scripts.checks.soak FRIT [--seconds S] [--chat MODEL] [--embedder MODEL]

It first records each good request's answer alone, and measures the server's capacity for the mix. Requests then arrive at
twice that rate, whatever the server does. Each good one must get its own answer or a 503, and each bad one a 4xx. Memory
must stay flat, the queues must drain, and SIGTERM must end the server cleanly.
"""

import argparse
import asyncio
import collections
import dataclasses
import json
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks.server import mixed_texts, send_all
from scripts.server import Client, Server, request, serving

DIGITS = Path(__file__).parents[2] / "crates/frit/examples/digits.onnx"
MOST_GROWTH = 1.1


@dataclasses.dataclass
class Good:
    message: bytes
    answer: Any = None


def good_requests() -> list[Good]:
    rng, texts = random.Random(0), mixed_texts(120)
    bodies: list[tuple[str, Any]] = [("/v1/embeddings", {"input": texts[at : at + 1 + at % 3]}) for at in range(80)]
    for text in texts[80:96]:
        chat = {"messages": [{"role": "user", "content": text[:80]}], "temperature": 0, "max_tokens": 6}
        bodies.append(("/v1/chat/completions", chat))
    for rows in [1, 2, 5] * 8:
        pixels = {"shape": [rows, 1, 12, 12], "datatype": "FP32", "data": [rng.random() for _ in range(rows * 144)]}
        bodies.append(("/v2/models/digits/infer", {"inputs": [{"name": "pictures", **pixels}]}))
    return [Good(request(path, body)) for path, body in bodies]


def bad_requests() -> list[bytes]:
    short = {"name": "pictures", "shape": [1, 1, 6, 24], "datatype": "FP32", "data": [0] * 144}
    return [
        request("/v1/embeddings", b'{"input": ["a", '),
        request("/v1/embeddings", b"[" * 5000),
        request("/v1/embeddings", b"\xff\xfe"),
        request("/v1/embeddings", {"input": "word " * 3000}),
        request("/v1/embeddings", {"input": ["a"] * 3000}),
        request("/v1/embeddings", {"input": "fine", "dimensions": 9999}),
        request("/v1/embeddings", b" " * 100_000, length=1 << 30),
        request("/v1/chat/completions", {"messages": [{"role": "user", "content": "word " * 9000}]}),
        request("/v1/chat/completions", {"model": "../model.gguf", "messages": []}),
        request("/v2/models/digits/infer", {"inputs": [short]}),
        request("/v2/models/digits/infer", {"inputs": [short | {"shape": [1 << 40, 1 << 40]}]}),
    ]


def content(body: bytes) -> Any:
    """A text, or a list of numbers."""
    found = json.loads(body)
    if "choices" in found:
        return found["choices"][0]["message"]["content"]
    return [x for item in found.get("data") or found["outputs"] for x in item.get("embedding") or item["data"]]


def agree(a: Any, b: Any) -> bool:
    return (
        bool(a == b)
        or not isinstance(a, str)
        and len(a) == len(b)
        and all(abs(x - y) < 1e-4 for x, y in zip(a, b, strict=True))
    )


class Soak:
    def __init__(self, server: Server) -> None:
        self.server, self.good, self.bad, self.rng = server, good_requests(), bad_requests(), random.Random(1)
        self.outcomes: collections.Counter[str] = collections.Counter()

    async def one(self) -> str:
        """The outcome of a random request. One in capitals is a failure."""
        kind, good = self.rng.choices(["good", "bad", "abandoned"], [10, 2, 1])[0], self.rng.choice(self.good)
        async with Client(self.server) as client, asyncio.timeout(120):
            if kind == "abandoned":
                endless = {
                    "messages": [{"role": "user", "content": "Go on."}],
                    "ignore_eos": True,
                    "stream": self.rng.random() < 0.5,
                }
                whole = self.rng.choice([good.message, request("/v1/chat/completions", endless)])
                client.writer.write(whole[: self.rng.choice([len(whole), len(whole), len(whole) // 2])])
                await asyncio.sleep(self.rng.random() * 0.2)
                return kind
            status, body = await client.send(good.message if kind == "good" else self.rng.choice(self.bad))
        if status == 503:
            return "turned away"
        if kind == "bad":
            return "refused" if 400 <= status < 500 else f"BAD REQUEST GOT {status}"
        return "right" if status == 200 and agree(content(body), good.answer) else f"WRONG ANSWER {status}"

    async def record(self) -> None:
        try:
            outcome = await self.one()
        except (OSError, EOFError) as error:
            outcome = f"LOST: {type(error).__name__}"
        self.outcomes[outcome] += 1

    async def run(self, seconds: float) -> list[float]:
        """The server's memory, at twenty moments."""
        for good in self.good:
            good.answer = content((await send_all(self.server, [good.message], 1))[1][0])
        messages = [good.message for good in self.rng.sample(self.good * 3, 3 * len(self.good))]
        capacity = len(messages) / (await send_all(self.server, messages, 16))[0]
        print(f"the capacity is {capacity:.0f} good requests a second", flush=True)
        start, due, memory = time.monotonic(), 0.0, list[float]()
        async with asyncio.TaskGroup() as tasks:
            while due < seconds:
                due += self.rng.expovariate(2 * capacity * 1.3)
                await asyncio.sleep(start + due - time.monotonic())
                tasks.create_task(self.record())
                if due > seconds * (len(memory) + 1) / 20:
                    memory.append(self.server.resident_mb())
        await asyncio.sleep(2)
        return memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frit")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--chat", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="hf:sentence-transformers/all-MiniLM-L6-v2")
    a = parser.parse_args()
    with serving([a.frit], a.chat, a.embedder, DIGITS, "--max-queue", 32) as server:
        soak = Soak(server)
        memory = asyncio.run(soak.run(a.seconds))
        left = server.metric("frit_queue_requests")
        server.process.send_signal(signal.SIGTERM)
        status = server.process.wait(30)
    print(dict(soak.outcomes), "\nmemory in MiB:", *(round(sample) for sample in memory))
    checks = {
        "every request got what it should": all(outcome.islower() for outcome in soak.outcomes),
        "the server was overloaded": soak.outcomes["turned away"] > 0 < soak.outcomes["right"],
        "memory stayed flat after the first quarter": max(memory[5:]) <= MOST_GROWTH * max(memory[:5]),
        "the queues drained": left == 0,
        "SIGTERM ended it cleanly": status == 0,
    }
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
