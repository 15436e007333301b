"""Check Frit's libonnxruntime under a C++ program, the `ort` crate and onnxruntime-node.

It needs Linux, a C++ compiler and valgrind. micromamba installs Node.js unless that is there, and ONNX Runtime's
headers unless ORT_INCLUDE names their folder.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download

from scripts.cases import relative_error
from scripts.checks.minilm import FILE, REPOSITORY, TOLERANCE, onnxruntime_answer

HERE = Path(__file__).parent
HEADERS = "onnxruntime-cpp=1.24.2=*cpu"
NODE_PACKAGE = "onnxruntime-node@1.31.1"
TOKENS = [101, 7592, 1010, 2088, 999, 102]
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=1", "--leak-check=full", "--fair-sched=yes"]

GRAPHS = {
    "scale": "(float[rows, 2] x, float[2] w = {2, 3}) => (float[?, ?] y) { y = Mul(x, w) }",
    "strings": "(string[N] words) => (string[N] twice) { twice = StringConcat(words, words) }",
    "sequence": """(seq(float[?]) list) => (seq(float[?]) longer) {
        joined = ConcatFromSequence<axis = 0>(list)
        longer = SequenceInsert(list, joined)
    }""",
    "maps": """(map(int64, float) counts) => (seq(map(int64, float)) rows) {
        row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [10, 20]>(counts)
        rows = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2]>(row)
    }""",
    "unknown_operator": "(float[2] x) => (float[2] y) { y = Unheard(x) }",
}
HEAD = """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1], model_version: 7,
    metadata_props: ["author": "a test"]>"""


def run(*command: object, **environment: object) -> str:
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, env=variables).stdout


def headers(folder: Path) -> Path:
    if given := os.environ.get("ORT_INCLUDE"):
        return Path(given)
    if not (folder / "include").exists():
        run("micromamba", "create", "--quiet", "--yes", "--no-deps", "--prefix", folder, "-c", "conda-forge", HEADERS)
    return next(folder.rglob("onnxruntime_cxx_api.h")).parent


def cpp(library: Path, folder: Path, models: Path, is_thorough: bool) -> str:
    import onnxruntime

    # Each library gets the name that the program asks for, in a folder of its own.
    real = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    for name, source in (("frit", library), ("real", real)):
        (models / name).mkdir()
        (models / name / "libonnxruntime.so").symlink_to(source)
    program, include = models / "client", headers(folder / "headers")
    link = [f"-L{models / 'frit'}", "-lonnxruntime", "-pthread"]
    run(os.environ.get("CXX", "c++"), "-std=c++17", "-isystem", include, HERE / "client.cpp", "-o", program, *link)
    run(program, models, LD_LIBRARY_PATH=models / "real")
    checked = run(*VALGRIND, program, models, *(TOKENS if is_thorough else []), LD_LIBRARY_PATH=models / "frit")
    return checked or run(program, models, *TOKENS, LD_LIBRARY_PATH=models / "frit")


def rust(library: Path, folder: Path, models: Path) -> str:
    cargo = ["cargo", "run", "--quiet", "--locked", "--manifest-path", HERE / "rust_client/Cargo.toml"]
    return run(*cargo, "--target-dir", folder / "rust", "--", models, *TOKENS, ORT_DYLIB_PATH=library)


def node(library: Path, folder: Path, models: Path) -> str:
    if not shutil.which("npm"):
        if not (folder / "nodejs").exists():
            run(
                "micromamba", "create", "--quiet", "--yes", "--prefix", folder / "nodejs", "-c", "conda-forge", "nodejs"
            )
        os.environ["PATH"] += f"{os.pathsep}{folder / 'nodejs/bin'}"
    modules = folder / "node/node_modules"
    if not modules.exists():
        # Its install script would download CUDA's libraries.
        run("npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--prefix", modules.parent, NODE_PACKAGE)
    architecture = run("node", "--print", "process.arch").strip()
    shutil.copyfile(library, next(modules.glob(f"onnxruntime-node/bin/*/linux/{architecture}/libonnxruntime.so.1")))
    return run("node", HERE / "client.cjs", models, *TOKENS, NODE_PATH=modules)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.checks.c_library", description=__doc__)
    parser.add_argument("library", type=Path, help="Frit's libonnxruntime.so")
    parser.add_argument("folder", type=Path, help="where the clients' dependencies are kept")
    parser.add_argument(
        "--thorough", action="store_true", help="MiniLM under valgrind too, which wants a release build"
    )
    arguments = parser.parse_args()
    library, folder = arguments.library.resolve(strict=True), arguments.folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        models = Path(scratch)
        for name, graph in GRAPHS.items():
            onnx.save(onnx.parser.parse_model(f"{HEAD} {name} {graph}"), models / f"{name}.onnx")
        (models / "minilm.onnx").symlink_to(hf_hub_download(REPOSITORY, FILE))
        ids = np.array([TOKENS])
        expected = onnxruntime_answer({"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids})
        printed = {
            "C++": cpp(library, folder, models, arguments.thorough),
            "Rust": rust(library, folder, models),
            "Node.js": node(library, folder, models),
        }
    for client, numbers in printed.items():
        error = relative_error(np.array(numbers.split(), np.float32), expected.ravel())
        print(f"{client}: error {error:.1e}")
        if not error <= TOLERANCE:
            sys.exit(f"that is over {TOLERANCE}")


if __name__ == "__main__":
    main()
