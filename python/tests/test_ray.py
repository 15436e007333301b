"""The predictor, by itself and on a real Ray. Ray starts only in the network namespace of scripts/on_loopback.sh."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import frit
import local_ray
from frit.ray import Predictor
from models import LAYER, check_layer, model, normal

ROOT = Path(__file__).parents[2]
needs_ray = pytest.mark.skipif(
    sys.platform != "linux" or importlib.util.find_spec("ray") is None, reason="it needs Ray and Linux"
)


def test_columns_become_inputs_and_the_rest_pass_through() -> None:
    x = normal(3, 64)
    rows = np.empty(3, object)
    rows[:] = list(x.astype(np.float64))
    result = Predictor(LAYER, outputs=["y"])({"id": np.arange(3), "x": rows})
    assert (list(result), result["id"].tolist()) == (["id", "y"], [0, 1, 2])
    check_layer(result["y"], x)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"other": [1]}, "also needs"),
        ({"x": [300]}, "not all of its values fit"),
        ({"x": [float("nan")]}, "not all of its values fit"),
        ({"x": [1, None]}, "holds None"),
        ({"x": ["1"]}, "not a tensor of int8"),
    ],
)
def test_a_column_that_does_not_fit_is_named(batch: dict[str, Any], message: str) -> None:
    with pytest.raises(frit.InvalidArgument, match=message):
        Predictor(model("g (int8[N] x) => (int8[N] y) { y = Neg(x) }"))(batch)


@pytest.mark.parametrize(
    ("resources", "device", "threads"),
    [({"CPU": 3.5}, "cpu", 3), ({"CPU": 0.5}, "cpu", 1), ({"GPU": 0.25}, "cuda:0", 1)],
)
def test_it_takes_what_ray_gave(monkeypatch: pytest.MonkeyPatch, resources: Any, device: str, threads: int) -> None:
    context = types.SimpleNamespace(worker=types.SimpleNamespace(mode=1), get_assigned_resources=lambda: resources)
    mock = types.SimpleNamespace(is_initialized=lambda: True, get_runtime_context=lambda: context, WORKER_MODE=1)
    monkeypatch.setitem(sys.modules, "ray", mock)
    asked = []

    def session(source: bytes, **settings: Any) -> frit.InferenceSession:
        asked.append((settings["device"], settings["threads"]))
        return frit.InferenceSession(source)

    monkeypatch.setattr(frit.ray, "InferenceSession", session)
    Predictor(LAYER)
    assert asked == [(device, threads)]


@pytest.mark.parametrize("gap", [None, "eth0", "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "yaml"])
def test_ray_starts_only_in_isolation(monkeypatch: pytest.MonkeyPatch, tmp_path: Path, gap: str | None) -> None:
    started: list[Any] = []
    monkeypatch.setitem(sys.modules, "ray", types.SimpleNamespace(init=lambda **settings: started.append(settings)))
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo")] + [(2, "eth0")] * (gap == "eth0"))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {}" if gap == "yaml" else "{}")
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.setenv(name, str(int(gap == name)))
    if gap is None:
        local_ray.start()
    else:
        with pytest.raises(SystemExit, match=gap):
            local_ray.start()
    assert len(started) == (gap is None)


@pytest.fixture(scope="module")
def texts(tmp_path_factory: pytest.TempPathFactory, minilm: Path) -> tuple[Path, dict[str, Any]]:
    """A Parquet file, and what one process makes of it."""
    import pyarrow
    import pyarrow.parquet

    from embed_texts import Embedder

    sentence = "knead the dough and let it rise before the train to Lyon leaves at nine"
    words = sentence.split()
    sentences = [None, *(" ".join(words[row % 7 :][: 1 + row % 9]) + f" {row}" for row in range(1, 32))]
    columns = {"id": np.arange(32), "text": np.array(sentences, object)}
    path = tmp_path_factory.mktemp("texts") / "texts.parquet"
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return path, Embedder(minilm)(columns)


def on_loopback(script: str, *arguments: object) -> None:
    command = [str(word) for word in (ROOT / "scripts/on_loopback.sh", sys.executable, ROOT / script, *arguments)]
    path = os.pathsep.join([str(ROOT / "python/examples"), *filter(None, [os.environ.get("PYTHONPATH")])])
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}, start_new_session=True) as job:
        try:
            assert job.wait(timeout=600) == 0
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


def check_embeddings(folder: Path, expected: dict[str, Any]) -> None:
    import pyarrow.parquet

    rows = sorted(pyarrow.parquet.read_table(folder).to_pylist(), key=lambda row: row["id"])
    assert [(row["id"], row["text"]) for row in rows] == list(zip(expected["id"], expected["text"], strict=True))
    # A batch's padding and size decide which kernels run, and so how sums are rounded.
    embeddings = np.array([row["embedding"] for row in rows])
    np.testing.assert_allclose(embeddings, expected["embedding"], rtol=0, atol=1e-6)


@needs_ray
def test_the_example_gives_what_one_process_does(minilm: Path, texts: Any, tmp_path: Path) -> None:
    on_loopback("python/examples/embed_texts.py", minilm, texts[0], tmp_path, "--batch-size", 8)
    check_embeddings(tmp_path, texts[1])


@needs_ray
def test_so_does_a_job_that_loses_a_worker(minilm: Path, texts: Any, tmp_path: Path) -> None:
    on_loopback("python/tests/ray_job.py", minilm, texts[0], tmp_path)
    assert (tmp_path / "killed").exists()
    check_embeddings(tmp_path / "embeddings", texts[1])
    # Two workers, and the killed one's successor unless the job ended first. Each compiled once.
    workers = [line.split(" ", 1) for line in (tmp_path / "compiled").read_text().splitlines()]
    assert len(workers) == len(dict(workers)) in (2, 3)
    assert {settings for _, settings in workers} == {"cpu 1"}
