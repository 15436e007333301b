"""Starts `frit serve` on a free port of loopback, and talks to it with little work of its own."""

import asyncio
import contextlib
import dataclasses
import json
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def metric(self, start: str) -> float:
        """The sum of the samples whose lines start like this."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(start))

    def resident_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0]) / 1024


@contextlib.contextmanager
def serving(frit: Sequence[str], *arguments: Any) -> Iterator[Server]:
    """A server whose models are ready."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*frit, "serve", "--port", "0", *map(str, arguments)], stderr=log)
        try:
            while '"event":"ready"' not in (text := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.05)
            url = next(json.loads(line)["url"] for line in text.splitlines() if '"event":"listening"' in line)
            yield Server(process, Path(log.name), int(url.rpartition(":")[2]))
        finally:
            process.kill()
            process.wait()


def request(path: str, body: Any, length: int | None = None) -> bytes:
    """A POST of JSON or of bytes, which may announce another length than it has."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data


class Client:
    """One connection. The usual clients take as long for a request as a small model does, on the same cores."""

    def __init__(self, server: Server) -> None:
        self._port = server.port

    async def __aenter__(self) -> Self:
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.writer.transport.abort()

    async def send(self, message: bytes) -> tuple[int, bytes]:
        """The status and the body of the response, which must not be a stream."""
        self.writer.write(message)
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        length = int(head.split(b"content-length:")[1].split()[0])
        return int(head.split()[1]), await self.reader.readexactly(length)
