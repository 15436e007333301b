"""Each script here runs once on the real onnxruntime and once on Frit, and must give the same."""

import functools
import queue
import types
from collections import UserDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest

import frit
from models import LAYER, layer, model, normal

Script = Callable[[Any], Any]
X = normal(5, 64)
pytestmark = pytest.mark.filterwarnings("ignore:Frit ignores the configuration entry")


def assert_same(ours: Any, theirs: Any) -> None:
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    elif isinstance(theirs, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ours == theirs


def compare(script: Script) -> None:
    assert_same(script(frit), script(onnxruntime))


def on_both(script: Script) -> Callable[[], None]:
    return lambda: compare(script)


def described(ports: list[Any]) -> list[Any]:
    return [(port.name, port.type, port.shape, str(port)) for port in ports]


@on_both
def test_the_usual_options(ort: Any) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 2, 1, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("rows", 5)
    session = ort.InferenceSession(LAYER, sess_options=options, providers=[("CPUExecutionProvider", {})])
    run_options = ort.RunOptions()
    run_options.log_severity_level = 3
    return [
        session.run(output_names=None, input_feed={"x": X}, run_options=run_options),
        described(session.get_inputs() + session.get_outputs()),
        session.get_providers(),
        session.get_provider_options(),
        session.get_session_options().intra_op_num_threads,
        session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
        "CPUExecutionProvider" in ort.get_available_providers(),
    ]


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums(name: str) -> None:
    compare(lambda ort: {key: int(value) for key, value in getattr(ort, name).__members__.items()})


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_every_field_and_its_default(name: str) -> None:
    ours, theirs = getattr(frit, name)(), getattr(onnxruntime, name)()
    for field in dir(theirs):
        if not field.startswith("_") and not callable(value := getattr(theirs, field)):
            assert getattr(ours, field) == getattr(value, "value", value), field
    with pytest.raises(AttributeError):
        ours.misspelt = 1


@pytest.mark.parametrize("names", [None, [], ["total"], ("total", "y"), ["y", "y"]])
def test_choosing_outputs(names: Any) -> None:
    compare(lambda ort: ort.InferenceSession(LAYER).run(names, {"x": X}))


@pytest.mark.parametrize(
    "x",
    [X.tolist(), list(X), np.asfortranarray(X), X[::-2], np.broadcast_to(X[0], (3, 64)), X[:0]],
    ids=["lists", "list of rows", "column-major", "strided", "broadcast", "empty"],
)
def test_forms_of_input(x: Any) -> None:
    compare(lambda ort: ort.InferenceSession(LAYER).run(None, {"x": x}))


@pytest.mark.parametrize("mapping", [UserDict, types.MappingProxyType])
def test_a_feed_is_any_mapping(mapping: Any) -> None:
    ours = frit.InferenceSession(LAYER).run(None, mapping({"x": X, "unused": None}))
    assert_same(ours, onnxruntime.InferenceSession(LAYER).run(None, {"x": X, "unused": None}))


@pytest.mark.parametrize(
    "name",
    ["float", "double", "float16", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
)
def test_element_types(name: str) -> None:
    def script(ort: Any) -> Any:
        session = ort.InferenceSession(model(f"g ({name}[N, ?] x) => ({name}[?, N] y) {{ y = Transpose(x) }}"))
        x = np.arange(6).reshape(2, 3).astype({"float": "float32"}.get(name, name))
        return session.run(None, {"x": x}), described(session.get_inputs())

    compare(script)


@on_both
def test_scalars(ort: Any) -> Any:
    session = ort.InferenceSession(
        model("g (float x, float[N] v) => (float y, float[N] w) { y = Neg(x) w = Mul(v, x) }")
    )
    one = session.run(["w"], {"x": np.array([1.5], np.float32), "v": [1, 2]})
    return session.run(None, {"x": np.array(1.5, np.float32), "v": X[0]}), one, described(session.get_inputs())


@on_both
def test_sequences(ort: Any) -> Any:
    graph = "g (seq(float[]) s, float[N] x) => (seq(float[]) t) { t = SequenceInsert(s, x) }"
    session = ort.InferenceSession(model(graph))
    runs = [session.run(None, {"s": sequence, "x": X[0]}) for sequence in ([X[1, :3], X[2]], [])]
    return runs, described(session.get_inputs() + session.get_outputs())


@on_both
def test_optionals(ort: Any) -> Any:
    graph = (
        "g (optional(float[N]) x) => (optional(float[N]) y, bool has) { y = Identity(x) has = OptionalHasElement(x) }"
    )
    session = ort.InferenceSession(model(graph))
    return [session.run(None, feed) for feed in ({}, {"x": None}, {"x": X[0]})], described(session.get_inputs())


@on_both
def test_an_initializer_can_be_replaced(ort: Any) -> Any:
    session = ort.InferenceSession(model("g (float[2] x, float[2] b = {1, 2}) => (float[2] y) { y = Add(x, b) }"))
    runs = [session.run(None, feed) for feed in ({"x": [1, 1]}, {"x": [1, 1], "b": X[0, :2]})]
    return runs, described(session.get_inputs()), described(session.get_overridable_initializers())


@on_both
def test_metadata(ort: Any) -> Any:
    made = layer()
    made.producer_name, made.domain, made.doc_string, made.model_version = "tests", "org.example", "Ünïcode", 7
    made.graph.doc_string = "One layer"
    onnx.helper.set_model_props(made, {"names": "{0: 'cat'}"})
    metadata = ort.InferenceSession(made.SerializeToString()).get_modelmeta()
    return [getattr(metadata, name) for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")]


@pytest.mark.parametrize("external", [False, True])
def test_files(tmp_path: Path, external: bool) -> None:
    path = tmp_path / "modèle.onnx"
    onnx.save(layer(), path, save_as_external_data=external, location="weights")
    compare(lambda ort: [ort.InferenceSession(form).run(None, {"x": X}) for form in (path, str(path))])


@on_both
def test_ort_values(ort: Any) -> Any:
    session, value = ort.InferenceSession(LAYER), ort.OrtValue.ortvalue_from_numpy(X.copy())
    value.update_inplace(2 * X)
    (y,) = session.run_with_ort_values(["y"], {"x": value})
    facts = [y.shape(), y.data_type(), y.element_type(), y.device_name(), y.is_tensor(), y.is_tensor_sequence()]
    return facts, y.numpy(), np.from_dlpack(y), session.run(None, {"x": value})


@on_both
def test_io_binding(ort: Any) -> Any:
    session = ort.InferenceSession(LAYER)
    binding, x, y = session.io_binding(), X.copy(), np.zeros((5, 96), np.float32)
    binding.bind_cpu_input("x", x)
    binding.bind_output("total")
    session.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()

    binding.clear_binding_outputs()
    total = ort.OrtValue.ortvalue_from_shape_and_type([5], np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("total", total)
    x *= 3
    session.run_with_iobinding(binding)
    return first, y, total.numpy(), [value.shape() for value in binding.get_outputs()]


@on_both
def test_run_async(ort: Any) -> Any:
    options, results = ort.SessionOptions(), queue.Queue[Any]()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(LAYER, options)
    session.run_async(["y"], {"x": X}, lambda *arguments: results.put(arguments), "mine")
    return results.get(timeout=60)


def run_layer(ort: Any, names: Any, feed: Any, terminate: bool = False) -> None:
    options = ort.RunOptions()
    options.terminate = terminate
    ort.InferenceSession(LAYER).run(names, feed, options)


GATHER = model("g (float[N] x, int64[M] i) => (float[M] y) { y = Gather(x, i) }")


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("InvalidArgument", functools.partial(run_layer, names=None, feed={"x": X.astype(np.float64)})),
        ("InvalidArgument", functools.partial(run_layer, names=None, feed={"x": X[0]})),
        ("InvalidArgument", functools.partial(run_layer, names=None, feed={"x": X[:, :5]})),
        ("InvalidArgument", functools.partial(run_layer, names=None, feed={"x": X, "z": X})),
        ("InvalidArgument", functools.partial(run_layer, names=["z"], feed={"x": X})),
        ("InvalidArgument", lambda ort: ort.InferenceSession(GATHER).run(None, {"x": X[0], "i": [64]})),
        ("Fail", functools.partial(run_layer, names=None, feed={"x": X}, terminate=True)),
        ("NoSuchFile", lambda ort: ort.InferenceSession("no such file.onnx")),
        ("InvalidProtobuf", lambda ort: ort.InferenceSession(b"not a model")),
        (ValueError, functools.partial(run_layer, names=None, feed={})),
        (TypeError, functools.partial(run_layer, names="y", feed={"x": X})),
        (TypeError, lambda ort: ort.InferenceSession(3)),
    ],
)
@pytest.mark.parametrize("ort", [frit, onnxruntime], ids=["frit", "onnxruntime"])
def test_exceptions(ort: Any, name: Any, script: Script) -> None:
    with pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, name) if isinstance(name, str) else name):
        script(ort)


def test_minilm(minilm: Path) -> None:
    mask = (np.arange(9) < np.array([[9], [4]])).astype(np.int64)
    feed = {"input_ids": 1000 + 7 * np.arange(18).reshape(2, 9), "attention_mask": mask, "token_type_ids": 0 * mask}

    def script(ort: Any) -> Any:
        session = ort.InferenceSession(minilm / "onnx/model.onnx", providers=["CPUExecutionProvider"])
        return session.run(None, feed), described(session.get_inputs() + session.get_outputs())

    compare(script)
