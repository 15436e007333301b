"""Strings and maps go in and come out as they do in onnxruntime."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import frit
from models import model
from test_onnxruntime import assert_same, described

CASES = Path(__file__).parents[2] / "tests" / "field-cases"
DOUBLED = model("g (string[N, 1] x) => (string[N, 1] y) { y = StringConcat(x, x) }")
WORDS = [["né"], [""], ["🦀 b"]]


def sessions(source):
    return frit.InferenceSession(source), onnxruntime.InferenceSession(source)


@pytest.mark.parametrize("x", [np.array(WORDS, object), np.array(WORDS), WORDS, np.array([[1.5], [None]], object)])
def test_strings(x):
    ours, theirs = ((described(s.get_inputs()), s.run(None, {"x": x})[0]) for s in sessions(DOUBLED))
    assert (ours[0], ours[1].dtype, ours[1].tolist()) == (theirs[0], theirs[1].dtype, theirs[1].tolist())


def test_bytes_are_utf8():
    assert frit.InferenceSession(DOUBLED).run(None, {"x": np.array([["é".encode()]])})[0].tolist() == [["éé"]]


def test_a_classifier_gives_a_list_of_dicts():
    both = sessions(str(CASES / "sklearn_column_transformer" / "model.onnx"))
    feed = {"color": np.array([["grün"], [""]]), "size": np.float32([[0.5], [-2]])}
    assert_same(*(described(session.get_outputs()) for session in both))
    (labels, chances), (their_labels, their_chances) = (session.run(None, feed) for session in both)
    assert labels.tolist() == their_labels.tolist()
    assert [list(row) for row in chances] == [list(row) for row in their_chances]
    assert chances == [pytest.approx(row, abs=1e-6) for row in their_chances]
    with pytest.raises(frit.InvalidArgument, match='category "pink"'):
        both[0].run(None, feed | {"color": [["red"], ["pink"]]})


def test_a_dict_is_a_map():
    both = sessions(str(CASES / "sklearn_dict_features" / "model.onnx"))
    assert_same(*(described(session.get_inputs()) for session in both))
    assert_same(*(session.run(None, {"features": {"d": 2.0, "other": 1.0, "a": -0.5}}) for session in both))
    for wrong, message in [({1: 2.0}, "keys must be str"), (np.ones(4, np.float32), "one dict is needed")]:
        with pytest.raises(frit.InvalidArgument, match=message):
            both[0].run(None, {"features": wrong})
