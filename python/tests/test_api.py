"""Guards the public API, and runs the manual's examples. `UPDATE_EXPECT=1` writes api.txt anew."""

import dataclasses
import enum
import importlib
import inspect
import os
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import pytest

import frit
from models import layer

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("api.txt")
PROTOCOLS = {"__init__", "__call__", "__array__", "__dlpack__", "__dlpack_device__"}


def signature(function: Any) -> str:
    """Without the annotations, whose printed form depends on the versions of Python and NumPy."""
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(kind: type) -> Iterator[str]:
    if issubclass(kind, enum.Enum):
        yield from (f"{member.name} = {member.value}" for member in kind)
        return
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    yield from (name for name in fields if not name.startswith("_"))
    for name in sorted(vars(kind).keys() - fields):
        if not name.startswith("_") or (name in PROTOCOLS and not fields):
            member = getattr(kind, name)
            assert name in PROTOCOLS or member.__doc__ or inspect.ismemberdescriptor(member), f"{name} has no docstring"
            yield name + signature(member) if callable(member) else name


def outline() -> Iterator[str]:
    modules = ["frit", *(module.name for module in pkgutil.walk_packages(frit.__path__, "frit."))]
    for module in (importlib.import_module(name) for name in modules if "._" not in name):
        for name in sorted(module.__all__):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(item):
                yield f"class {path}({', '.join(base.__name__ for base in item.__bases__)})"
                yield from (f"    {member}" for member in members(item))
            else:
                yield f"def {path}{signature(item)}" if callable(item) else path


def test_the_public_api_is_as_recorded() -> None:
    found = "".join(f"{line}\n" for line in outline())
    if os.environ.get("UPDATE_EXPECT"):
        SNAPSHOT.write_text(found)
    assert found == SNAPSHOT.read_text()


def test_importing_frit_loads_no_framework() -> None:
    check = "import sys, frit; assert not {'torch', 'ray', 'onnx', 'onnxruntime'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def examples() -> list[Any]:
    """The manual's Python blocks."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    marks = [[pytest.mark.torch] if "import torch" in block else [] for block in blocks]
    return [pytest.param(block, id=str(index), marks=marks[index]) for index, block in enumerate(blocks)]


@pytest.mark.parametrize("example", examples())
def test_the_manuals_examples_run(example: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert "ray.data" not in example, "an example that starts Ray belongs in test_ray.py"
    if "import torch" in example:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "model.onnx")
    exec(example, {"__name__": "example"})  # noqa: S102
