"""Times `frit serve` on loopback.

usage: python -m scripts.benchmarks.server FRIT embeddings [--model M] [--peer ONNX_REPO]
       python -m scripts.benchmarks.server FRIT chats --model M [-- FLAGS OF SERVE]

`embeddings` has 32 clients send one text each, beside ONNX Runtime on the same texts in padded batches of 32. It also gives
what the server adds to a lone request. `chats` compares eight at once with one.
"""

import argparse
import asyncio
import json
import os
import random
import re
import socket
import statistics
import time
from pathlib import Path

from scripts.server import Client, Server, request, serving

ROUNDS = 3


def mixed_texts(count: int) -> list[str]:
    """Runs of the manual's words, from 3 to 120 long and about 25 in the middle."""
    pages = sorted(Path(__file__).parents[2].glob("docs/*.md"))
    words = [word for page in pages for word in page.read_text().split() if word.isalpha()]
    rng = random.Random(0)
    lengths = [min(120, max(3, round(rng.lognormvariate(3.2, 0.8)))) for _ in range(count)]
    return [
        " ".join(words[start : start + length]) for length in lengths for start in [rng.randrange(len(words) - 120)]
    ]


async def send_all(server: Server, messages: list[bytes], clients: int) -> tuple[float, list[bytes]]:
    """The seconds that it takes, and the responses."""
    waiting, responses = iter(messages), []

    async def work() -> None:
        async with Client(server) as client:
            for message in waiting:
                status, body = await client.send(message)
                assert status == 200, body
                responses.append(body)

    start = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(clients)))
    return time.perf_counter() - start, responses


def send_in_turn(server: Server, messages: list[bytes]) -> float:
    """The seconds that it takes. An event loop would add a time of its own that is like the server's."""
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        start = time.perf_counter()
        for message in messages:
            connection.sendall(message)
            head, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            assert head.startswith(b"HTTP/1.1 200") and length, head
            if missing := int(length[1]) - len(body):
                connection.recv(missing, socket.MSG_WAITALL)
        return time.perf_counter() - start


def embeddings(server: Server, peer: str, threads: int) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    texts, options = mixed_texts(1024), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(peer, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(peer, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    # The peer's time leaves out tokenizing and pooling.
    batches = [tokenizer.encode_batch(texts[start : start + 32]) for start in range(0, len(texts), 32)]
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = [port.name for port in session.get_inputs()]
    feeds = [{name: np.array([getattr(one, fields[name]) for one in batch]) for name in names} for batch in batches]
    bodies = [{"input": text, "encoding_format": "base64", "truncate": True} for text in texts]
    messages = [request("/v1/embeddings", body) for body in bodies]
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        theirs = len(texts) / (time.perf_counter() - start)
        time.sleep(0.5)
        own = len(texts) / asyncio.run(send_all(server, messages, 32))[0]
        print(f"texts a second: Frit {own:.0f}, ONNX Runtime {theirs:.0f}, ratio {own / theirs:.2f}", flush=True)

    before = server.metric("frit_run_seconds_sum")
    whole = send_in_turn(server, messages[:500]) / 500 * 1e3
    model = (server.metric("frit_run_seconds_sum") - before) / 500 * 1e3
    print(f"a lone request: {whole:.2f} ms at the client, of which {model:.2f} in the model; {whole - model:.2f} added")


def chats(server: Server, tokens: int) -> None:
    def speed(count: int, first: int) -> float:
        questions = [f"Tell story number {first + number}." for number in range(count)]
        options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        bodies = [{"messages": [{"role": "user", "content": text}], **options} for text in questions]
        seconds, responses = asyncio.run(
            send_all(server, [request("/v1/chat/completions", body) for body in bodies], count)
        )
        return float(sum(json.loads(body)["usage"]["completion_tokens"] for body in responses) / seconds)

    speeds = [(speed(1, 100 * number), speed(8, 100 * number + 1)) for number in range(ROUNDS + 1)][1:]
    one, eight = (statistics.median(column) for column in zip(*speeds, strict=True))
    print(f"tokens a second: one chat {one:.0f}, eight {eight:.0f}, ratio {eight / one:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frit")
    parser.add_argument("kind", choices=["embeddings", "chats"])
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--model", default="hf:sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--peer", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    a = parser.parse_intermixed_args()
    with serving([a.frit], a.model, "--threads", a.threads, *a.flags) as server:
        embeddings(server, a.peer, a.threads) if a.kind == "embeddings" else chats(server, a.tokens)


if __name__ == "__main__":
    main()
