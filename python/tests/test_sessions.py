"""What a session does beyond onnxruntime's interface, or otherwise than it."""

import gc
import weakref
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest

import frit
from models import LAYER, check_layer, layer, model, normal, parsed

X = normal(5, 64)


class Foreign:
    """A tensor that can be had only through DLPack."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_outputs_are_the_callers_own() -> None:
    graph = """g (float[2] x) => (float[2] same, float[2] w, float[2] y) <float[2] w = {1, 2}> {
        same = Identity(x)
        y = Add(x, w)
    }"""
    session, x = frit.InferenceSession(model(graph)), np.ones(2, np.float32)
    first = session.run(None, {"x": x})
    for output in session.run(None, {"x": x}):
        output[:] = -1
    last = session.run(None, {"x": 2 * x})
    del session
    gc.collect()
    assert [output.tolist() for output in (x, *first, *last)] == [
        [1, 1],
        [1, 1],
        [1, 2],
        [2, 3],
        [2, 2],
        [1, 2],
        [3, 4],
    ]


def test_awkward_arrays() -> None:
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (unaligned, X.astype(">f4"), np.ma.masked_array(X), Foreign(X), Foreign(np.asfortranarray(X))):
        check_layer(frit.InferenceSession(LAYER).run(["y"], {"x": x})[0], X)


def test_numbers_get_the_inputs_type() -> None:
    session = frit.InferenceSession(
        model("g (float16 x, int32[N] i) => (float16 y, int32[N] j) { y = Neg(x) j = Neg(i) }")
    )
    for x in (1.5, np.float64(1.5)):
        y, j = session.run(None, {"x": x, "i": (1, 2)})
        assert (y.dtype, y.shape, y, j.dtype, j.tolist()) == (np.float16, (), -1.5, np.int32, [-1, -2])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", ml_dtypes.bfloat16), ("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)],
)
def test_types_that_numpy_lacks(name: str, dtype: Any) -> None:
    graph = f"g ({name}[N] x) => ({name}[N] y, float[N] z) {{ y = Identity(x) z = Cast<to = 1>(x) }}"
    y, z = frit.InferenceSession(model(graph)).run(None, {"x": np.array([-3, 0, 6]).astype(dtype)})
    assert (y.dtype, y.astype(np.float32).tolist(), z.tolist()) == (dtype, [-3, 0, 6], [-3, 0, 6])


def test_dlpack_shares_memory_and_gives_it_back() -> None:
    array = X.copy()
    alive, value = weakref.ref(array), frit.OrtValue.from_dlpack(array)
    shared, unused = np.from_dlpack(value), value.__dlpack__()
    assert value.data_ptr() == shared.ctypes.data == array.ctypes.data
    del array, value, unused
    assert alive() is not None and np.array_equal(shared, X)
    del shared
    assert alive() is None


def test_a_file_may_be_exported_over(tmp_path: Path) -> None:
    made = parsed("g (int64[N] i) => (float[N, 96] y) { y = Gather(w, i) }")
    made.graph.initializer.append(layer().graph.initializer[-1])
    onnx.save(made, tmp_path / "model.onnx")
    session = frit.InferenceSession(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").write_bytes(b"")
    assert np.array_equal(session.run(None, {"i": [63]})[0], normal(64, 96, seed=1)[63:])


def test_external_data_from_memory(tmp_path: Path) -> None:
    onnx.save(layer(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    content, weights = (tmp_path / "model.onnx").read_bytes(), (tmp_path / "weights").read_bytes()
    with pytest.raises(FileNotFoundError, match="weights"):
        frit.InferenceSession(content)
    options = frit.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["weights"], [weights], [len(weights)])
    check_layer(frit.InferenceSession(content, options).run(["y"], {"x": X})[0], X)


def test_settings() -> None:
    assert frit.InferenceSession(LAYER, frit.SessionOptions(intra_op_num_threads=3)).threads == 3
    session = frit.InferenceSession(LAYER, device="reference", threads=1)
    assert (session.device, session.threads) == ("reference", 1)
    check_layer(session.run(["y"], {"x": X})[0], X)
    assert {"cpu", "reference"} <= frit.devices().keys()


def test_a_run_over_the_memory_limit_is_refused() -> None:
    session = frit.InferenceSession(LAYER, memory_limit="4MiB")
    with pytest.raises(MemoryError, match="memory limit"):
        session.run(None, {"x": np.zeros((20000, 64), np.float32)})
    options = frit.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    check_layer(session.run(["y"], {"x": X}, options)[0], X)


def test_no_provider_is_passed_over_silently() -> None:
    absent = ("CUDAExecutionProvider", {"device_id": 999})
    with pytest.warns(UserWarning) as caught:
        session = frit.InferenceSession(LAYER, providers=["TensorrtExecutionProvider", absent, "CPUExecutionProvider"])
    assert [str(warning.message).split()[5] for warning in caught] == ["TensorrtExecutionProvider:", f"{absent[0]}:"]
    assert {warning.filename for warning in caught} == {__file__}
    with pytest.raises(frit.EPFail, match="CUDAExecutionProvider"):
        session.set_providers([absent])
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(frit.EPFail):
        frit.InferenceSession(LAYER, device="cuda:999")


def test_a_slow_fallback_is_logged(caplog: pytest.LogCaptureFixture) -> None:
    session = frit.InferenceSession(model("g (double[N, N, 2] x) => (double[N, N, 1] y) { y = Conv(x, x) }"))
    session.run(None, {"x": np.ones((128, 128, 2))})
    assert "has no kernel" in caplog.text


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"device": "tpu"}, frit.InvalidArgument, "tpu"),
        ({"precision": "int3"}, frit.InvalidArgument, "int3"),
        ({"threads": -1}, frit.InvalidArgument, "threads"),
        ({"threads": 10**6}, ValueError, "threads"),
        ({"memory_limit": "lots"}, frit.InvalidArgument, "lots"),
        ({"device": "cpu", "providers": ["CPUExecutionProvider"]}, frit.InvalidArgument, "not both"),
        ({"providers": "CPUExecutionProvider"}, frit.InvalidArgument, "must be a list"),
        ({"providers": [3]}, frit.InvalidArgument, "a provider is a name"),
        ({"providers": ["CPUExecutionProvider"], "provider_options": [{}, {}]}, ValueError, "same length"),
        ({"providers": [("CUDAExecutionProvider", {"device_id": "one"})]}, frit.InvalidArgument, "device_id"),
        ({"thread": 1}, TypeError, "thread"),
        ({"sess_options": ["CPUExecutionProvider"]}, TypeError, "sess_options"),
    ],
)
def test_bad_settings_are_named(settings: dict[str, Any], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        frit.InferenceSession(LAYER, **settings)


@pytest.mark.parametrize(
    "x", ["text", np.array(["text"]), np.array([None]), X.astype(np.complex64), [[1], [1, 2]], object(), None, {}]
)
def test_bad_inputs_are_named(x: Any) -> None:
    session = frit.InferenceSession(LAYER)
    with pytest.raises(frit.InvalidArgument, match="input .x."):
        session.run(None, {"x": x})
    check_layer(session.run(["y"], {"x": X})[0], X)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (complex64[N] x) => (complex64[N] y) { y = Identity(x) }", "complex64"),
        ("g (float[N] x) => (float[N] y) { y = Unheard(x) }", "Unheard"),
    ],
)
def test_what_frit_lacks_is_named(graph: str, message: str) -> None:
    with pytest.raises(frit.Unsupported, match=message):
        frit.InferenceSession(model(graph))


def test_a_bound_output_must_fit() -> None:
    session = frit.InferenceSession(LAYER)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("total", frit.OrtValue.ortvalue_from_shape_and_type([4], np.float32))
    with pytest.raises(frit.InvalidArgument, match=r"output 'total'.*float32\[5\].*float32\[4\]"):
        session.run_with_iobinding(binding)
