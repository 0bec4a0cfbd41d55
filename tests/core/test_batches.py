import dataclasses

import numpy as np
import pytest

from batchfit._data import batches, nodes


@dataclasses.dataclass
class Pair:
    x: np.ndarray
    names: list


class Columns(list):
    def __init__(self, x, y):
        super().__init__([x, y])


def rows(count=6):
    return np.arange(count * 2.0).reshape(count, 2)


def detection(count=6):
    return [np.zeros((3, 8 + one, 8)) for one in range(count)], [{"boxes": rows(1 + one)} for one in range(count)]


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param({"x": rows(), "extra": {"y": np.arange(6), "scale": 2.0, "mask": None}}, id="nested"),
        pytest.param(Pair(rows(), list("abcdef")), id="a dataclass with text"),
        pytest.param(Columns(rows(), np.arange(6)), id="a list with a constructor of its own"),
        pytest.param(("train", {"x": rows()}), id="a tag before the arrays"),
        pytest.param(detection(), id="lists of images and of boxes"),
    ],
)
def test_trials_and_parts_agree_on_what_a_row_is(batch):
    assert batches.rows_in(batch) == batches.rows_of(batch) == 6
    taken, cut = batches.take_rows(batch, np.arange(1, 6)), batches.cut(batch, 6, 1, 6)
    assert type(taken) is type(cut) is type(batch)
    assert batches.rows_of(cut) == 5
    assert batches.are_equal(taken, cut)


def test_a_model_with_as_many_inputs_as_rows_keeps_them_all():
    (inputs,) = batches.take_rows(([rows() for _ in range(6)],), np.arange(2))
    assert [column.shape for column in inputs] == [(2, 2)] * 6


def test_batches_are_joined_by_name_whatever_the_order_of_their_keys():
    joined = batches.joined([{"x": np.zeros(2), "y": np.ones(2)}, {"y": np.ones(1), "x": np.zeros(1)}])
    assert (joined["x"].tolist(), joined["y"].tolist()) == ([0] * 3, [1] * 3)
    with pytest.raises(ValueError, match="differ in their structure"):
        nodes.map_leaves(np.add, {"x": np.zeros(2)}, {"y": np.zeros(2)})
