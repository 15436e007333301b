"""Tensors that stay on a GPU. Mesa's software driver does for WebGPU."""

import os
import pickle

import numpy as np
import pytest

import frit
from models import LAYER, check_layer, normal
from test_processes import needs_unix, passes_in_child

X = normal(5, 64)


@pytest.fixture(params=["cuda", "webgpu"])
def kind(request: pytest.FixtureRequest) -> str:
    name = request.param.replace("webgpu", "wgpu")
    if f"{name}:0" not in frit.devices() and name not in os.environ.get("FRIT_TEST_REQUIRE", "").split(","):
        pytest.skip(f"there is no {name} device")
    return request.param


@pytest.fixture
def session(kind: str) -> frit.InferenceSession:
    provider = {"cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}[kind]
    made = frit.InferenceSession(LAYER, providers=[provider, "CPUExecutionProvider"])
    assert made.get_providers() == [provider, "CPUExecutionProvider"]
    return made


def test_run_gives_arrays(session: frit.InferenceSession, kind: str) -> None:
    twin = pickle.loads(pickle.dumps(session))
    assert twin.device == session.device
    for x in (X, frit.OrtValue.ortvalue_from_numpy(X, kind)):
        (y,) = twin.run(["y"], {"x": x})
        assert isinstance(y, np.ndarray)
        check_layer(y, X)


def test_kept_outputs_survive_while_freed_ones_are_reused(session: frit.InferenceSession, kind: str) -> None:
    x = frit.OrtValue.ortvalue_from_numpy(X, kind)
    kept: dict[int, frit.OrtValue] = {}
    for seed in range(9):
        x.update_inplace(normal(5, 64, seed=seed))
        (y,) = session.run_with_ort_values(["y"], {"x": x})
        assert y.device_name() == kind
        kept |= {seed: y} if seed % 4 == 0 else {}
    for seed, y in kept.items():
        check_layer(y.numpy(), normal(5, 64, seed=seed))


def test_io_binding(session: frit.InferenceSession, kind: str) -> None:
    binding, y = session.io_binding(), frit.OrtValue.ortvalue_from_shape_and_type([5, 96], np.float32, kind)
    binding.bind_cpu_input("x", X)
    binding.bind_output("total", kind)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == [kind, kind]
    check_layer(y.numpy(), X)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], y.numpy().sum(axis=1), rtol=1e-5)


@needs_unix
def test_a_forked_child_is_told_that_it_has_no_gpu(session: frit.InferenceSession) -> None:
    def check() -> None:
        for use in (lambda: session.run(None, {"x": X}), lambda: frit.InferenceSession(LAYER, device=session.device)):
            with pytest.raises(frit.EPFail, match="spawn"):
                use()
        check_layer(frit.InferenceSession(LAYER).run(["y"], {"x": X})[0], X)

    assert passes_in_child("fork", check)
