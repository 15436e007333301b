"""Open the pages that `frit explain --html` writes in headless Chromium, and use them as a reader would.

usage: python -m scripts.checks.report FRIT [FOLDER]

FOLDER keeps the pages, with a screenshot of each view. Chromium is found on PATH, or at $CHROMIUM.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from playwright.sync_api import Browser, Page, expect, sync_playwright

VIEWS = ["Overview", "Steps", "Graph", "Memory", "Fusions", "Kernels"]
# No name resolves, so neither the browser nor a page can reach anything.
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
HOSTILE = [
    "</script><script>window.injected=1</script>",
    "<img src=x onerror=window.injected=1>",
    "<!--<script>",
    "'\"><svg onload=window.injected=1>&amp;",
    "/*DATA*/${window.injected=1}`\\",
    "__proto__",
    "\u202eright to left\x1b[31m\n\u2028\0",
    "long" * 3000,
]
WIDTH = 16
# However large the model, no view may put more elements than this on the page.
MOST_ELEMENTS = 5000


def tensor(name: str, rows: int | str = 8, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, [rows, WIDTH])


def model(nodes: list[onnx.NodeProto], given: onnx.ValueInfoProto, result: onnx.ValueInfoProto) -> onnx.ModelProto:
    weight = np.random.default_rng(0).normal(0, 0.2, (WIDTH, WIDTH)).astype(np.float32)
    graph = helper.make_graph(nodes, "test", [given], [result], [numpy_helper.from_array(weight, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def residual_network(names: list[str], given: str = "x", result: str = "y", rows: int | str = 8) -> onnx.ModelProto:
    """A block of two steps for each name. The product has two readers, so a fusion is declined in each."""
    nodes, x = [], given
    for number, name in enumerate(names):
        product, soft, active = (f"{value}{number}" for value in ("product", "soft", "active"))
        y = result if number == len(names) - 1 else f"sum{number}"
        nodes += [
            helper.make_node("MatMul", [x, "w"], [product], name),
            helper.make_node("Softmax", [product], [soft], f"{name}/soft"),
            helper.make_node("Tanh", [product], [active], f"{name}/tanh"),
            helper.make_node("Sum", [soft, active, x], [y], f"{name}/sum"),
        ]
        x = y
    return model(nodes, tensor(given, rows), tensor(result, rows))


def tangle(length: int) -> onnx.ModelProto:
    """A chain whose every result is read again at the far end, which makes the longest edges that a graph can have."""
    nodes = [helper.make_node("Softmax", [f"down{at}"], [f"down{at + 1}"]) for at in range(length)]
    for at in range(length, 0, -1):
        nodes.append(helper.make_node("Add", [f"up{at}" if at < length else "down0", f"down{at}"], [f"sum{at}"]))
        nodes.append(helper.make_node("MatMul", [f"sum{at}", "w"], [f"up{at - 1}"]))
    return model(nodes, tensor("down0"), tensor("up0"))


def branch_with_fallback() -> onnx.ModelProto:
    """The CPU has no kernel for a matmul of 16-bit integers."""

    def body(name: str) -> onnx.GraphProto:
        nodes = [
            helper.make_node("Transpose", ["x"], [f"{name}0"]),
            helper.make_node("MatMul", [f"{name}0", "x"], [name]),
        ]
        return helper.make_graph(nodes, name, [], [tensor(name, WIDTH, TensorProto.INT16)])

    nodes = [
        helper.make_node("ReduceMax", ["x"], ["top"], keepdims=0),
        helper.make_node("Cast", ["top"], ["any"], to=TensorProto.BOOL),
        helper.make_node("If", ["any"], ["y"], then_branch=body("yes"), else_branch=body("no")),
    ]
    return model(nodes, tensor("x", 8, TensorProto.INT16), tensor("y", WIDTH, TensorProto.INT16))


@dataclass
class Bench:
    frit: str
    browser: Browser
    folder: Path

    def explain(self, name: str, *flags: str) -> str:
        done = subprocess.run(
            [self.frit, "explain", self.folder / f"{name}.onnx", *flags], capture_output=True, check=False
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    @contextmanager
    def open(self, name: str, network: onnx.ModelProto, *flags: str, **options: Any) -> Iterator[Page]:
        """The page about `network`. It must raise no error, and ask for nothing but itself."""
        onnx.save(network, self.folder / f"{name}.onnx")
        file = self.folder / f"{name}.html"
        self.explain(name, "--html", str(file), *flags)
        page = self.browser.new_page(viewport={"width": 1400, "height": 860}, **options)
        troubles: list[object] = []
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: None if request.url == file.as_uri() else troubles.append(request.url))
        page.goto(file.as_uri())
        try:
            yield page
            for key, view in enumerate(VIEWS, 1):
                page.get_by_role("tab", name=view).click()
                expect(page.get_by_role("tabpanel", name=view)).to_be_visible()
                page.screenshot(path=self.folder / f"{name}-{key}.png")
                page.evaluate("document.querySelectorAll('summary').forEach((one, at) => at < 3 && one.click())")
                for press in ("j", "l", "-", "h", "End", "+", "Home"):
                    page.keyboard.press(press)
                text = page.locator("body").inner_text()
                assert not any(slip in text for slip in ("undefined", "NaN", "[object", "null")), text
                assert page.locator("*").count() < MOST_ELEMENTS, view
        finally:
            assert not troubles, troubles
        page.close()
        print(f"{name}: ok")


def selected(page: Page) -> int:
    return int(page.locator("#details h2").inner_text().split()[0].lstrip("#"))


def check_small(bench: Bench) -> None:
    with bench.open("small", residual_network([f"block{at}" for at in range(4)])) as page:
        facts = json.loads(bench.explain("small", "--json"))
        expect(page.locator("#totals")).to_contain_text(f"{facts['nodes']} → {facts['kernels']}")
        expect(page.locator("#view-Overview")).to_contain_text("FLOP/s")
        expect(page.locator("#details")).to_contain_text("limit")

        page.keyboard.press("2")
        rows = page.locator(".rows .row")
        expect(rows).to_have_count(len(facts["steps"]))
        for key, step in [("Home", 0), ("ArrowDown", 1), ("j", 2), ("k", 1), ("h", 0), ("l", 1)]:
            page.keyboard.press(key)
            assert selected(page) == step, key
        page.keyboard.type("/softmax BLOCK2")
        expect(rows).to_have_count(1)
        page.keyboard.press("Enter")
        expect(page.locator("#details")).to_contain_text("block2/soft")
        page.keyboard.press("Escape")
        expect(rows).to_have_count(len(facts["steps"]))

        page.keyboard.press("3")
        page.locator(".node", has_text="block2/soft").click()
        expect(page.locator(".node.chosen")).to_contain_text("softmax")
        page.keyboard.press("4")
        arena = page.evaluate("buffers.filter((one) => one.role === 'arena').map((one) => one.offset + one.bytes)")
        assert max(arena) == facts["arena_bytes"]
        page.keyboard.press("5")
        declined = next(fusion for fusion in facts["fusions"] if not fusion["taken"])
        expect(page.locator("#view-Fusions")).to_contain_text(declined["reason"])
        page.keyboard.press("6")
        page.locator("#view-Kernels summary").last.click()
        expect(page.locator("#view-Kernels pre")).to_have_count(1)
        assert (
            "__global__" not in (bench.folder / "small.html").read_text().partition("application/json")[2].split("<")[0]
        )

        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.keyboard.press("t")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def check_reasons(bench: Bench) -> None:
    """Times vary, so each case gives a step its own."""
    with bench.open("reasons", residual_network(["only"])) as page:
        expect(page.locator("#details")).to_contain_text("Why it takes this long")
        expect(page.locator("#view-Overview .reasons li").first).to_contain_text("limit")

        def reasons(name: str, **figures: float) -> str:
            script = "([name, figures]) => diagnose({...steps.find((step) => step.name === name), ...figures})"
            return " ".join(page.evaluate(script, [name, figures]))

        slow = {"seconds": 1e-3, "limit": 1e-4, "share": 0.1}
        assert "narrow (M = 8, N = 16, K = 16)" in reasons("matmul", **slow) and "900 µs more" in reasons(
            "matmul", **slow
        )
        assert "computes exp" in reasons("softmax", **slow) and "computes tanh" in reasons("map", **slow)
        assert "so brief" in reasons("matmul", seconds=1e-6, limit=1e-7, share=0.1)
        assert "90% of the arithmetic limit" in reasons("matmul", share=0.9, arithmeticSeconds=2, memorySeconds=1)
        assert "quantized weights" in reasons("matmul", share=0.9, arithmeticSeconds=1, memorySeconds=2, bytes=1100)


def check_hostile(bench: Bench) -> None:
    network = residual_network(HOSTILE, given=HOSTILE[0], result=HOSTILE[1], rows=HOSTILE[3])
    with bench.open("hostile", network, color_scheme="dark") as page:
        assert page.evaluate("document.documentElement.dataset.theme") == "dark"
        expect(page.locator("#settings")).to_contain_text(HOSTILE[0])
        for name in HOSTILE[:3]:
            page.get_by_label("Search").fill(name)
            page.keyboard.press("Enter")
            expect(page.locator("#details")).to_contain_text(name)
        page.keyboard.press("Escape")
        for key in "123456":
            page.keyboard.press(key)
            assert page.locator("script").count() == 2 and page.locator("img, [onload], [onerror]").count() == 0
            assert "\u202e" not in page.locator("body").inner_text()
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate("window.injected") is None


def check_large(bench: Bench) -> None:
    with bench.open("large", tangle(2000)) as page:
        assert page.evaluate("steps.length") >= 4000
        for key in ("2", "End"):
            page.keyboard.press(key)
        expect(page.locator(".row[aria-selected=true]")).to_be_in_viewport()
        page.keyboard.press("3")
        expect(page.locator(".node.chosen")).to_be_in_viewport()
        page.keyboard.type("/down1234")
        page.keyboard.press("Enter")
        expect(page.locator(".node.chosen")).to_contain_text("down1234")
        expect(page.locator(".node.chosen")).to_be_in_viewport()
        page.keyboard.press("Escape")


def check_unusual(bench: Bench) -> None:
    with bench.open("branch", branch_with_fallback()) as page:
        page.locator("#totals button").click()
        expect(page.locator(".rows .row", has_text="matmul")).to_contain_text("fallback")
        page.keyboard.press("Escape")
    with bench.open("reference", residual_network(["only"]), "--device", "reference") as page:
        expect(page.locator("#view-Overview")).to_contain_text("does not time")
    with bench.open("empty", residual_network(["only"], rows=0)) as page:
        expect(page.locator("#details")).to_contain_text("no steps")


def check_gpu(bench: Bench) -> None:
    if "wgpu:0" not in subprocess.run([bench.frit, "devices"], capture_output=True, text=True, check=True).stdout:
        assert "wgpu" not in os.environ.get("FRIT_TEST_REQUIRE", ""), "there is no wgpu device"
        return
    with bench.open("gpu", residual_network(["first", "second"]), "--device", "wgpu") as page:
        page.get_by_role("button", name="Show the code").click()
        expect(page.locator("#view-Kernels pre").first).to_contain_text("@compute")


def main(frit: str, kept: str | None = None) -> None:
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        sys.exit("Chromium is not on PATH: install it, or set CHROMIUM")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(kept or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(frit, playwright.chromium.launch(executable_path=chromium, args=OFFLINE), folder)
        for check in (check_small, check_reasons, check_hostile, check_large, check_unusual, check_gpu):
            check(bench)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
