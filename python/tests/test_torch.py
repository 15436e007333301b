"""PyTorch's modules and tensors, on the CPU and on CUDA where there is one."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

import frit
from models import LAYER, check_layer, model, normal

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
X = normal(5, 64)


class Block(torch.nn.Module):  # type: ignore[name-defined]
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 12), torch.nn.LayerNorm(12)

    def forward(self, x: Any, scale: float, extras: dict[str, Any]) -> Any:
        hidden = self.norm(torch.nn.functional.gelu(self.linear(x))) * scale + extras["shift"]
        return {"hidden": hidden, "rest": (hidden.argmax(-1), None), "again": hidden}


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_module_is_called_as_the_module_is(device: str) -> None:
    torch.manual_seed(0)
    module = Block().eval().to(device)

    def arguments(rows: int, scale: float) -> tuple[Any, ...]:
        extras = {"unused": torch.ones(2, device=device), "shift": torch.randn(12, device=device), "nothing": None}
        return torch.randn(8, rows, device=device, requires_grad=True).T, scale, extras

    def check(compiled: frit.CompiledModule, *given: Any) -> None:
        ours, theirs = compiled(*given), module(*given)
        assert (ours["rest"][1:], list(ours)) == ((None,), list(theirs))
        ours["rest"], theirs["rest"] = ours["rest"][0], theirs["rest"][0]
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)

    compiled = frit.compile(module, arguments(3, 2.0))
    assert compiled.session.device.startswith(device)
    check(compiled, *arguments(3, 2.0))
    check(pickle.loads(pickle.dumps(compiled)), *arguments(3, 2.0))
    with pytest.warns(UserWarning, match="exporting the module again"):
        check(compiled, *arguments(5, 0.5))


def test_dynamic_shapes_serve_any_size() -> None:
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()).eval()
    compiled = frit.compile(module, torch.randn(2, 3, 8, 8), dynamic_shapes=({0: torch.export.Dim("batch")},))
    session = compiled.session
    for batch in (1, 7):
        x = torch.randn(batch, 3, 8, 8)
        torch.testing.assert_close(compiled(x), module(x), rtol=1e-4, atol=1e-5)
    assert compiled.session is session


def test_arguments_by_keyword() -> None:
    class Difference(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, whole: Any, part: Any) -> Any:
            return whole - part

    compiled = frit.compile(Difference().eval(), {"whole": torch.ones(2), "part": torch.zeros(2)})
    assert compiled(part=torch.ones(2), whole=torch.full([2], 5.0)).tolist() == [4, 4]


def test_a_module_that_changes_itself_is_refused() -> None:
    with pytest.raises(frit.InvalidArgument, match="running_mean"):
        frit.compile(torch.nn.BatchNorm1d(3).train(), torch.randn(4, 3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "dtype"), [("float16", "half"), ("bfloat16", "bfloat16"), ("int64", "long")])
def test_tensors_pass_in_and_out(device: str, name: str, dtype: str) -> None:
    session = frit.InferenceSession(model(f"g ({name}[N, M] x) => ({name}[N, M] y) {{ y = Add(x, x) }}"), device=device)
    whole = torch.arange(35, device=device).reshape(5, 7).to(getattr(torch, dtype))
    for x in (whole, whole.T, whole[1:], whole[:0], whole[:1].expand(3, 7)):
        (y,) = session.run_with_ort_values(None, {"x": x})
        shared = torch.from_dlpack(y)
        assert shared.device == x.device and torch.equal(shared, x + x)
        assert not x.numel() or shared.data_ptr() == y.data_ptr()
    assert frit.OrtValue.from_dlpack(whole).data_ptr() == whole.data_ptr()


@needs_cuda
def test_cuda_runs_wait_for_pytorchs_streams_and_spare_kept_outputs() -> None:
    session, x = frit.InferenceSession(LAYER, providers=["CUDAExecutionProvider"]), torch.from_numpy(X).cuda()
    kept, copies = [], []
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in range(12):
            torch.cuda._sleep(10_000_000)
            y = torch.from_dlpack(session.run(["y"], {"x": x * scale})[0])
            # The copy is still queued when the output is freed, and the next run is on the host's inputs.
            torch.cuda._sleep(10_000_000)
            copies.append(y.clone())
            kept += [(scale, y)] if scale % 3 == 0 else []
            del y
            session.run_with_ort_values(None, {"x": frit.OrtValue.ortvalue_from_numpy(-X, "cuda")})
    torch.cuda.synchronize()
    for scale, y in [*enumerate(copies), *kept]:
        check_layer(y.cpu().numpy() / max(scale, 1), X * min(scale, 1))


@needs_cuda
def test_threads_share_a_cuda_session() -> None:
    session = frit.InferenceSession(LAYER, device="cuda")

    def check(seed: int) -> None:
        x = normal(1 + seed % 23, 64, seed=seed)
        check_layer(torch.from_dlpack(session.run(["y"], {"x": torch.from_numpy(x).cuda()})[0]).cpu().numpy(), x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1000)))


@needs_cuda
def test_binding_cuda_addresses() -> None:
    session = frit.InferenceSession(LAYER, providers=[("CUDAExecutionProvider", {"device_id": 0})])
    binding, x, y = session.io_binding(), torch.from_numpy(X).cuda(), torch.zeros(5, 96, device="cuda")
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    for scale in (-1, 1, -1):
        torch.cuda._sleep(10_000_000)
        x.neg_()
        session.run_with_iobinding(binding)
        check_layer(y.cpu().numpy(), scale * X)
    assert frit.get_available_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with pytest.raises(frit.InvalidArgument, match="on cuda:0, but the session is on cpu"):
        frit.InferenceSession(LAYER).run(None, {"x": x})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_tensor_may_be_on_a_gpu_that_is_not_the_current_one() -> None:
    (y,) = frit.InferenceSession(LAYER, device="cuda:1").run(["y"], {"x": torch.from_numpy(X).to("cuda:1")})
    check_layer(torch.from_dlpack(y).cpu().numpy(), X)
    assert torch.cuda.current_device() == 0


@needs_cuda
def test_asking_for_the_providers_leaves_cuda_to_forked_children() -> None:
    script = """
import os, frit
assert "CUDAExecutionProvider" in frit.get_available_providers()
if os.fork() == 0:
    os._exit("cuda:0" not in frit.devices())
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_tensor_may_be_the_example_of_two_arguments() -> None:
    class Difference(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, a: Any, b: Any) -> Any:
            return a - 2 * b

    a, b = torch.tensor([10.0, 20.0, 30.0]), torch.tensor([1.0, 2.0, 3.0])
    assert frit.compile(Difference().eval(), (a, a))(a, b).tolist() == [8.0, 16.0, 24.0]
