"""Write the ONNX project's operator tests, from the installed onnx package, in the test layout.

usage: python -m scripts.generators.onnx_tests OUT
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node


def to_proto(value: Any, info: onnx.ValueInfoProto) -> Any:
    if isinstance(value, onnx.TensorProto):
        return value
    if info.type.HasField("sequence_type"):
        return numpy_helper.from_list(value, info.name)
    if info.type.HasField("optional_type"):
        return numpy_helper.from_optional(value, info.name)
    if info.type.HasField("map_type"):
        return numpy_helper.from_dict(value, info.name)
    return numpy_helper.from_array(np.asarray(value), info.name)


def main(out: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        cases = node.collect_testcases(None)
    for case in cases:
        assert case.model is not None and case.data_sets is not None, case.name
        graph = case.model.graph
        for number, (inputs, outputs) in enumerate(case.data_sets):
            folder = out / case.name / f"test_data_set_{number}"
            folder.mkdir(parents=True, exist_ok=True)
            for kind, values, infos in (("input", inputs, graph.input), ("output", outputs, graph.output)):
                for index, (value, info) in enumerate(zip(values, infos)):
                    (folder / f"{kind}_{index}.pb").write_bytes(to_proto(value, info).SerializeToString())
        onnx.save(case.model, out / case.name / "model.onnx")
    print(len(cases), "cases")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
