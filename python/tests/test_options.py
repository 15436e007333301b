"""What `SessionOptions` change about a session, beside onnxruntime where it does the same."""

import json
import pickle
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest

import frit
from models import LAYER, check_layer, layer, model, normal

X = normal(5, 64)
on_both = pytest.mark.parametrize("ort", [frit, onnxruntime])


@on_both
def test_the_private_fields_that_packages_read(ort: Any, tmp_path: Path) -> None:
    (tmp_path / "model.onnx").write_bytes(LAYER)
    session = ort.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert (session._model_path, session._model_bytes) == (str(tmp_path / "model.onnx"), None)
    assert (session._providers, session._provider_options) == (["CPUExecutionProvider"], {"CPUExecutionProvider": {}})
    session = ort.InferenceSession(LAYER)
    assert (session._model_path, session._model_bytes) == (None, LAYER)


@on_both
def test_a_free_dimension_can_be_fixed_by_its_denotation(ort: Any) -> None:
    made, options = layer(), ort.SessionOptions()
    made.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 5)
    session = ort.InferenceSession(made.SerializeToString(), options)
    assert [port.shape for port in session.get_inputs() + session.get_outputs()] == [[5, 64], [5, 96], [5]]
    check_layer(session.run(["y"], {"x": X})[0], X)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[:4]})


def test_an_override_by_name_leaves_runs_free() -> None:
    options = frit.SessionOptions()
    options.add_free_dimension_override_by_name("rows", 4)
    session = frit.InferenceSession(LAYER, options)
    assert session.get_inputs()[0].shape == [4, 64]
    check_layer(session.run(["y"], {"x": X})[0], X)


@on_both
def test_output_shapes_are_inferred(ort: Any) -> None:
    made = layer()
    made.graph.output[0].type.tensor_type.ClearField("shape")
    made.graph.output[1].type.tensor_type.shape.dim[0].Clear()
    assert [port.shape for port in ort.InferenceSession(made.SerializeToString()).get_outputs()] == [
        ["rows", 96],
        ["rows"],
    ]


@on_both
def test_external_data_may_be_in_another_folder(ort: Any, tmp_path: Path) -> None:
    onnx.save(layer(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    check_layer(ort.InferenceSession((tmp_path / "model.onnx").read_bytes(), options).run(["y"], {"x": X})[0], X)


@on_both
def test_an_initializer_can_be_given(ort: Any, tmp_path: Path) -> None:
    weight = ort.OrtValue.ortvalue_from_numpy(normal(64, 96, seed=2))
    options = ort.SessionOptions()
    options.add_initializer("w", weight)
    check_layer(ort.InferenceSession(LAYER, options).run(["y"], {"x": X})[0], X, seed=2)

    onnx.save(layer(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    options = ort.SessionOptions()
    options.add_external_initializers(["w"], [weight])
    check_layer(ort.InferenceSession(tmp_path / "model.onnx", options).run(["y"], {"x": X})[0], X, seed=2)


@pytest.mark.parametrize(("name", "cause"), [("w", r"f32\[64, 96\]"), ("v", "no initializer")])
def test_it_must_fit_the_model(name: str, cause: str) -> None:
    options = frit.SessionOptions()
    options.add_initializer(name, frit.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(frit.InvalidArgument, match=cause):
        frit.InferenceSession(LAYER, options)


def test_a_pickle_keeps_it() -> None:
    options = frit.SessionOptions()
    options.add_initializer("w", frit.OrtValue.ortvalue_from_numpy(normal(64, 96, seed=2)))
    session = pickle.loads(pickle.dumps(frit.InferenceSession(LAYER, options)))
    check_layer(session.run(["y"], {"x": X})[0], X, seed=2)


@on_both
def test_a_profile_is_a_chrome_trace(ort: Any, tmp_path: Path) -> None:
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(LAYER, options)
    for _ in range(3):
        check_layer(session.run(["y"], {"x": X})[0], X)
    path = session.end_profiling()
    assert path.startswith(options.profile_file_prefix) and session.get_profiling_start_time_ns() > 0
    events = json.loads(Path(path).read_text())
    assert all(event["ph"] == "X" and event["dur"] >= 0 and {"pid", "tid", "ts"} <= event.keys() for event in events)
    names = [event["name"] for event in events]
    assert (names.count("session_initialization"), names.count("model_run")) == (1, 3)
    kernels = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    assert [event["args"]["op_name"] for event in kernels].count("MatMul") == 3
    assert ort.InferenceSession(LAYER).end_profiling() == ""


def test_a_seed_repeats_random_numbers(tmp_path: Path) -> None:
    noise = "g () => (float[4] a, float[4] b) { a = RandomNormal<shape=[4]>()  b = RandomNormal<shape=[4]>() }"
    (tmp_path / "model.onnx").write_bytes(model(noise))
    # A seed lasts for its process.
    script = """if True:
        import sys, numpy as np, frit
        def draw(seed):
            frit.set_seed(seed)
            session = frit.InferenceSession(sys.argv[1])
            return np.array([session.run(None, {}) for _ in range(2)])
        assert np.array_equal(draw(1), draw(1)) and len(np.unique([draw(1), draw(2)])) == 32"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True)


def test_each_ignored_setting_that_matters_gets_one_warning() -> None:
    options = frit.SessionOptions(enable_mem_pattern=False, inter_op_num_threads=1, log_severity_level=3)
    options.add_session_config_entry("my_application.note", "1")
    with warnings.catch_warnings(action="error"):
        frit.InferenceSession(LAYER, options, [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})])
    options.execution_mode = frit.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.disable_prepacking", "1")
    with pytest.warns(UserWarning) as caught:
        check_layer(frit.InferenceSession(LAYER, options).run(["y"], {"x": X})[0], X)
    first, second = (str(warning.message) for warning in caught)
    assert "ORT_PARALLEL" in first and "session.disable_prepacking" in second


def test_denormals_are_zero_in_the_sessions_that_ask() -> None:
    square, options = model("g (float[N] x) => (float[N] y) { y = Mul(x, x) }"), frit.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    feed = {"x": np.full(1 << 18, 1e-20, np.float32)}
    assert not frit.InferenceSession(square, options).run(None, feed)[0].any()
    assert frit.InferenceSession(square).run(None, feed)[0].all()


def test_the_optimized_model_is_the_model(tmp_path: Path) -> None:
    onnx.save(layer(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    saved = tmp_path / "saved" / "optimized.onnx"
    with pytest.warns(UserWarning, match="as it was loaded"):
        frit.InferenceSession(tmp_path / "model.onnx", frit.SessionOptions(optimized_model_filepath=str(saved)))
    check_layer(onnxruntime.InferenceSession(saved).run(["y"], {"x": X})[0], X)


def test_a_session_works_without_files_that_cannot_be_written(tmp_path: Path) -> None:
    nowhere = str(tmp_path / "missing" / "file")
    options = frit.SessionOptions(enable_profiling=True, profile_file_prefix=nowhere, optimized_model_filepath=nowhere)
    with pytest.warns(UserWarning, match="missing") as caught:
        session = frit.InferenceSession(LAYER, options)
    assert len(caught) == 2 and session.end_profiling() == ""


def test_what_is_missing_says_so() -> None:
    with pytest.raises(frit.Unsupported, match="custom operator libraries"):
        frit.SessionOptions().register_custom_ops_library("operators.so")


def test_bits_can_be_given_a_type_that_numpy_lacks() -> None:
    bits = frit.OrtValue.ortvalue_from_numpy_with_onnx_type(np.array([0x3F80], np.uint16), onnx.TensorProto.BFLOAT16)
    assert (bits.data_type(), bits.tensor_size_in_bytes(), float(bits.numpy()[0])) == ("tensor(bfloat16)", 2, 1.0)
