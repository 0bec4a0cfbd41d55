import dataclasses

import numpy as np
import pytest

from batchfit._data import batches, nodes, padding


@dataclasses.dataclass
class Pair:
    x: np.ndarray
    names: list


class Columns(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


def rows(count=6):
    return np.arange(count * 2.0).reshape(count, 2)


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param({"x": rows(), "extra": {"y": np.arange(6), "scale": 2.0, "mask": None}}, id="nested"),
        pytest.param(Pair(rows(), list("abcdef")), id="a dataclass with text"),
        pytest.param(("train", {"x": rows()}), id="a tag before the arrays"),
    ],
)
def test_trials_and_parts_agree_on_what_a_row_is(batch):
    assert batches.rows_in(batch) == batches.rows_of(batch) == 6
    taken, cut = batches.take_rows(batch, np.arange(1, 6)), batches.cut(batch, 6, 1, 6)
    assert type(taken) is type(cut) is type(batch)
    assert batches.rows_of(cut) == 5
    assert batches.are_equal(taken, cut)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_a_constant_beside_the_rows_is_not_repeated_in_their_place(count):
    x, constant, y = batches.repeat_rows((rows(count), rows(20), rows(count)), 11)
    assert (len(x), len(constant), len(y)) == (11, 20, 11)


def test_a_tuple_with_a_constructor_of_its_own_reaches_a_trial_as_it_is():
    batch = Columns(rows(), rows())
    assert nodes.map_leaves(lambda leaf: leaf, [batch])[0] is batch


def test_a_model_with_as_many_inputs_as_rows_keeps_them_all():
    (inputs,) = batches.take_rows(([rows() for _ in range(6)],), np.arange(2))
    assert [column.shape for column in inputs] == [(2, 2)] * 6


def test_batches_are_joined_by_name_whatever_the_order_of_their_keys():
    joined = batches.joined([{"x": np.zeros(2), "y": np.ones(2)}, {"y": np.ones(1), "x": np.zeros(1)}])
    assert (joined["x"].tolist(), joined["y"].tolist()) == ([0] * 3, [1] * 3)
    with pytest.raises(ValueError, match="differ in their structure"):
        nodes.map_leaves(np.add, {"x": np.zeros(2)}, {"y": np.zeros(2)})


def test_an_array_that_stands_in_two_places_can_be_replaced_by_two():
    same, others = rows(), [rows(2), rows(3)]
    replaced = nodes.with_arrays({"y": same, "x": same}, others)
    assert [(name, len(array)) for name, array in replaced.items()] == [("y", 3), ("x", 2)]


@dataclasses.dataclass
class Tagged(dict):
    """Its fields and its keys sort differently, as those of a subclass of `ModelOutput` may."""

    labels: np.ndarray
    words: np.ndarray
    tags: np.ndarray

    def __post_init__(self):
        self.update(vars(self))


def test_widening_leaves_each_array_under_its_name_and_ignores_only_new_labels():
    words = np.full((1, 1), 7)
    wide = padding.widened(Tagged(words, words, words + 1), ((2,),) * 3, None)
    assert {name: array.tolist() for name, array in wide.items()} == {
        "labels": [[7, -100]],
        "words": [[7, 0]],
        "tags": [[8, 0]],
    }
