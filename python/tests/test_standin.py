"""Frit under onnxruntime's name, with and without the real package beside it. Each case is a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import frit
from models import LAYER

AS_ONNXRUNTIME = ["-m", "frit.as_onnxruntime"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PYTHONPATH", str(Path(frit.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(LAYER)


@pytest.fixture
def alone(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Options that leave Python with only Frit and NumPy."""
    (tmp_path / "site").mkdir()
    for folder in [Path(frit.__file__).parent, *Path(np.__file__).parents[1].glob("numpy*")]:
        (tmp_path / "site" / folder.name).symlink_to(folder)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    return ["-S"]


def python(*words: str, script: str = "", status: int = 0) -> str:
    Path("script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


IS_FRIT = """
    import importlib.metadata, importlib.util, sys
    import onnxruntime, onnxruntime.capi._pybind_state as state, frit
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    assert onnxruntime.InferenceSession is InferenceSession is frit.InferenceSession
    assert state.InvalidArgument is InvalidArgument and importlib.util.find_spec("onnxruntime")
    assert importlib.util.find_spec("onnxruntime.training") is None
    try:
        InferenceSession("model.onnx").run(None, {})
    except InvalidArgument:
        print(__name__, *sys.argv[1:], onnxruntime.__version__, importlib.metadata.version("onnxruntime"))
"""


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_a_program_gets_frit(program: list[str]) -> None:
    version = onnxruntime.__version__
    assert python(*AS_ONNXRUNTIME, *program, "-h", "a", script=IS_FRIT) == f"__main__ -h a {version} {version}\n"


def test_the_real_package_need_not_be_installed(alone: list[str]) -> None:
    assert python(*alone, *AS_ONNXRUNTIME, "script.py", script=IS_FRIT).startswith("__main__ 1.")


@pytest.mark.parametrize("start", [["-B", *AS_ONNXRUNTIME], ["-Bm", AS_ONNXRUNTIME[1]], ["-Bmfrit.as_onnxruntime"]])
def test_the_interpreters_options_and_the_exit_status_are_kept(start: list[str]) -> None:
    python(*start, "script.py", script="import sys; sys.exit(6 + sys.flags.dont_write_bytecode)", status=7)


def test_wrong_usage_is_refused() -> None:
    assert "usage" in python(*AS_ONNXRUNTIME, status=2)
    assert "-I" in python(*AS_ONNXRUNTIME, "-I", "script.py", status=2)


def test_children_get_frit_too() -> None:
    script = """
        import frit; frit.replace_onnxruntime(); frit.replace_onnxruntime()
        import multiprocessing, subprocess, sys

        import worker

        if __name__ == "__main__":
            for method in ("spawn", "fork", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(worker.owner), flush=True)
            subprocess.run([sys.executable, "-c", "import worker; print(worker.owner())"])
    """
    Path("worker.py").write_text("def owner():\n import onnxruntime\n return onnxruntime.InferenceSession.__module__")
    assert python("script.py", script=script).split() == ["frit._session"] * 4


def test_it_is_too_late_once_the_real_package_is_imported() -> None:
    assert "imported already" in python("-c", "import onnxruntime, frit; frit.replace_onnxruntime()", status=1)


def test_importing_frit_changes_nothing() -> None:
    script = "import frit, onnxruntime, os; print(onnxruntime.InferenceSession.__module__, os.environ['PYTHONPATH'])"
    owner, path = python("-c", script).split()
    assert owner.startswith("onnxruntime.") and path == os.environ["PYTHONPATH"]


@pytest.mark.parametrize("start", [[], AS_ONNXRUNTIME])
def test_runs_must_have_the_length_of_an_override(start: list[str]) -> None:
    script = """
        import numpy as np, onnxruntime as ort

        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("rows", 5)
        session = ort.InferenceSession("model.onnx", options)
        assert session.run(None, {"x": np.ones((5, 64), np.float32)})[0].shape == (5, 96)
        session.run(None, {"x": np.ones((4, 64), np.float32)})
    """
    assert "InvalidArgument" in python(*start, "script.py", script=script, status=1)


def test_every_public_name_is_there() -> None:
    script = """
        import enum, json, onnxruntime as ort

        def public(item):
            return [name for name in dir(item) if not name.startswith("_")]

        names = public(ort)
        for kind in ("InferenceSession", "SessionOptions", "RunOptions", "IOBinding", "OrtValue", "OrtDevice"):
            names += [f"{kind}.{name}" for name in public(getattr(ort, kind))]
        for kind in public(ort):
            if "Sparse" not in kind and "Compile" not in kind and "Package" not in kind:
                members = getattr(getattr(ort, kind), "__members__", {})
                names += [f"{kind}.{name} = {int(value)}" for name, value in members.items()]
        state = vars(ort.capi.onnxruntime_pybind11_state)
        names += [name for name, item in state.items() if isinstance(item, type) and issubclass(item, Exception)]
        print(json.dumps(names))
    """
    theirs, ours = (set(json.loads(python(*start, "script.py", script=script))) for start in ([], AS_ONNXRUNTIME))
    # The first two are left over from its `__init__.py`.
    assert theirs - ours == {"contextlib", "import_capi_exception"}


def test_the_real_packages_tools_work_on_frit() -> None:
    script = """
        import numpy as np, onnx, onnxruntime as ort
        from onnxruntime import quantization
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits

        x = np.random.default_rng(0).standard_normal((8, 64), np.float32)

        class Reader(quantization.CalibrationDataReader):
            feeds = iter([{"x": x}])

            def get_next(self):
                return next(self.feeds, None)

        quantization.quantize_dynamic("model.onnx", "dynamic.onnx")
        quantization.quantize_static("model.onnx", "static.onnx", Reader())
        exact, *rounded = (ort.InferenceSession(f"{name}.onnx").run(["y"], {"x": x})[0] for name in ("model", "dynamic", "static"))
        assert all(0 < np.linalg.norm(y - exact) < 0.05 * np.linalg.norm(exact) for y in rounded)

        packed, scales, zeros = np.zeros((1, 1, 16), np.uint8), np.zeros(1, np.float32), np.zeros(1, np.uint8)
        quantize_matmul_4bits(packed, x[:1, :32].T.copy(), scales, zeros, 32, 1, 32, True)
        assert packed.any() and ort.InferenceSession.__module__ == "frit._session"
    """
    python(*AS_ONNXRUNTIME, "script.py", script=script)


def test_without_it_they_say_so_when_they_are_used(alone: list[str]) -> None:
    script = """
        import numpy as np
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic
        from onnxruntime.transformers.io_binding_helper import TypeHelper

        class Reader(CalibrationDataReader):
            kind: QuantType | None = QuantType.QInt8

        assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
        quantize_dynamic("model.onnx", "small.onnx")
    """
    error = python(*alone, *AS_ONNXRUNTIME, "script.py", script=script, status=1).splitlines()[-1]
    assert "onnxruntime.quantization.quantize_dynamic can't be used" in error and "install" in error
