"""Threads, signals, forks, pickles and the command."""

import concurrent.futures
import contextlib
import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest

import frit
from models import ENDLESS, LAYER, LOOP, ONCE, check_layer, layer, normal

# Enough rows for every thread to get some.
X = normal(300, 64)
PATIENCE = 120
needs_unix = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork and Unix signals")


def test_threads_share_a_session() -> None:
    session = frit.InferenceSession(LAYER, threads=2)
    inputs = [normal(1 + 37 * seed % 301, 64, seed=seed) for seed in range(64)]
    alone = [session.run(None, {"x": x}) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda x: session.run(None, {"x": x}), inputs))
    np.testing.assert_equal(together, alone)


@contextlib.contextmanager
def running_endlessly(session: frit.InferenceSession) -> Iterator[frit.RunOptions]:
    options = frit.RunOptions()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.run, None, ENDLESS, options)
        try:
            # This thread gets on only because the run has released the GIL.
            assert not concurrent.futures.wait([run], timeout=0.3).done
            yield options
        finally:
            options.terminate = True
        assert isinstance(run.exception(PATIENCE), frit.Fail)


def test_a_run_blocks_no_other_and_can_be_terminated() -> None:
    session = frit.InferenceSession(LOOP)
    with running_endlessly(session) as options:
        assert np.array_equal(session.run(None, ONCE)[0], -ONCE["x"])
    options.terminate = False
    assert np.array_equal(session.run(None, ONCE, options)[0], -ONCE["x"])


@needs_unix
def test_ctrl_c_ends_a_run_and_spares_the_session() -> None:
    session = frit.InferenceSession(LOOP)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        session.run(None, ENDLESS)
    signal.signal(signal.SIGINT, previous)
    assert np.array_equal(session.run(None, ONCE)[0], -ONCE["x"])


@needs_unix
def test_a_run_goes_on_until_a_handler_raises() -> None:
    session, calls = frit.InferenceSession(LOOP), []

    def handle(*_: object) -> None:
        calls.append(session.run(None, ONCE)[0])
        if len(calls) == 3:
            raise TimeoutError
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    previous = signal.signal(signal.SIGALRM, handle)
    with pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        session.run(None, ENDLESS)
    signal.signal(signal.SIGALRM, previous)
    np.testing.assert_equal(calls, [-ONCE["x"]] * 3)


def passes_in_child(method: str, check: Callable[..., None], *arguments: Any) -> bool:
    context: Any = multiprocessing.get_context(method)
    child = context.Process(target=check, args=arguments)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


def check_session(session: frit.InferenceSession) -> None:
    check_layer(session.run(["y"], {"x": X})[0], X)


@needs_unix
def test_a_forked_child_runs_old_and_new_sessions_on_threads_of_its_own() -> None:
    session = frit.InferenceSession(LAYER, threads=2)
    check_session(session)

    def check() -> None:
        check_session(session)
        if sys.platform == "linux":
            assert "frit-1\n" in [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        check_session(frit.InferenceSession(LAYER, threads=3))

    assert passes_in_child("fork", check)
    check_session(session)


@needs_unix
def test_a_fork_may_cut_off_a_run() -> None:
    session = frit.InferenceSession(LOOP)
    with running_endlessly(session):
        assert passes_in_child("fork", lambda: np.testing.assert_equal(session.run(None, ONCE), [-ONCE["x"]]))


def test_a_session_can_be_sent_to_a_new_process() -> None:
    assert passes_in_child("spawn", check_session, frit.InferenceSession(LAYER))


def test_a_pickle_has_the_settings_and_outlives_the_file(tmp_path: Path) -> None:
    onnx.save(layer(), tmp_path / "model.onnx")
    session = frit.InferenceSession(tmp_path / "model.onnx", frit.SessionOptions(logid="mine"), threads=3)
    (tmp_path / "model.onnx").unlink()
    for twin in (pickle.loads(pickle.dumps(session)), copy.deepcopy(session)):
        assert (twin.threads, twin.get_session_options().logid) == (3, "mine")
        check_session(twin)


def test_a_pickle_holds_the_external_data_that_was_loaded(tmp_path: Path) -> None:
    onnx.save(layer(), tmp_path / "model.onnx", save_as_external_data=True)
    with contextlib.chdir(tmp_path):
        session = frit.InferenceSession("model.onnx")
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    check_session(session)
    check_session(pickle.loads(pickle.dumps(session)))


def test_exceptions_can_be_sent_between_processes() -> None:
    with pytest.raises(frit.NoSuchFile) as caught:
        frit.InferenceSession("no such file.onnx")
    assert repr(pickle.loads(pickle.dumps(caught.value))) == repr(caught.value)


def command(*words: object) -> subprocess.CompletedProcess[str]:
    line = [sys.executable, "-m", "frit", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE, check=False)


def test_the_command(tmp_path: Path) -> None:
    assert command("--version").stdout == f"frit {frit.__version__}\n"
    assert [command(*words).returncode for words in (["run", tmp_path / "missing.onnx"], ["unheard"])] == [1, 2]

    onnx.save(layer(), tmp_path / "model.onnx")
    y = np.maximum(X @ normal(64, 96, seed=1), 0)
    (tmp_path / "test_data_set_0").mkdir()
    for name, array in {"input_0": X, "output_0": y, "output_1": y.sum(axis=1)}.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(array), tmp_path / "test_data_set_0" / f"{name}.pb")
    # This starts the command again, for a worker.
    assert command("verify", tmp_path).stdout.endswith("1 passed, 0 failed\n")
