"""Hold the importer to every attribute in the schemas of ONNX and ONNX Runtime, in every opset.

The importer refuses an attribute that it has not read. So each one in a schema must be named in its source, and each
single-node case must still pass with all its operator's defaults written out, as many exporters write them.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from onnxruntime.capi._pybind_state import get_all_operator_schema

ROOT = Path(__file__).resolve().parents[2]


def supported_operators() -> set[tuple[str, str]]:
    sections = re.split(r"^## `(.*)`$", (ROOT / "docs/operators.md").read_text(), flags=re.MULTILINE)[1:]
    return {
        ("" if domain == "ai.onnx" else domain, name)
        for domain, rows in zip(sections[::2], sections[1::2], strict=True)
        for name in re.findall(r"^\| (\w+) \|", rows, flags=re.MULTILINE)
    }


def unnamed_attributes() -> set[str]:
    """ONNX Runtime's domain is left out: its operators list what they accept, and gain attributes with each release."""
    importer = ROOT / "crates/frit-formats/src/onnx"
    source = "".join(path.read_text() for folder in ("ops", "attributes") for path in (importer / folder).rglob("*.rs"))
    words = {word for text in re.findall(r'"([\w {}]+)"', source) for word in text.split()}
    # Some names are put together, as in "{prefix}_weights".
    patterns = [re.sub(r"\{\w*\}", r"\\w+", word) for word in words if re.search(r"\}_\w|\w_\{", word)]
    # Others are two such words, as in "{prefix}_{name}".
    words |= {f"{prefix}_{word}" for prefix in ("class", "target") if prefix in words for word in words}
    operators = {operator for operator in supported_operators() if operator[0] != "com.microsoft"}
    return {
        f"{schema.name}.{name}"
        for schema in [*onnx.defs.get_all_schemas_with_history(), *get_all_operator_schema()]
        for name in schema.attributes
        if (schema.domain, schema.name) in operators
        and name not in words
        and not any(re.fullmatch(pattern, name) for pattern in patterns)
    }


def write_defaults(model: onnx.ModelProto) -> bool:
    """Says whether there was any to write."""
    node, versions = model.graph.node[0], {opset.domain: opset.version for opset in model.opset_import}
    if len(model.graph.node) > 1 or not onnx.defs.has(node.op_type, versions.get(node.domain, 1), node.domain):
        return False
    schema = onnx.defs.get_schema(node.op_type, versions.get(node.domain, 1), node.domain)
    given = {attribute.name for attribute in node.attribute}
    defaults = [a.default_value for name, a in schema.attributes.items() if name not in given and a.default_value.name]
    node.attribute.extend(defaults)
    return bool(defaults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frit", type=Path)
    parser.add_argument("cases", type=Path, nargs="+", help="folders of cases, such as the ONNX operator tests")
    args = parser.parse_args()
    problems = [f"the importer never names {attribute}" for attribute in sorted(unnamed_attributes())]
    with tempfile.TemporaryDirectory() as folder:
        count = 0
        for path in (path for cases in args.cases for path in cases.glob("*/model.onnx")):
            model = onnx.load(path)
            if model.graph.node and write_defaults(model):
                onnx.save(model, shutil.copytree(path.parent, Path(folder, path.parent.name)) / "model.onnx")
                count += 1
        report = subprocess.run([args.frit, "verify", folder], capture_output=True, text=True, check=False)
    lines = (report.stdout + report.stderr).splitlines()
    problems += [line for line in lines if re.search(r"attribute .* is not supported in opset", line)]
    print(f"{count} cases with their defaults written out: {lines[-1]}")
    if problems or count == 0:
        sys.exit("\n".join(problems) or "no case has a default to write")


if __name__ == "__main__":
    main()
