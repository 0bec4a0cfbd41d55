"""`map_batches` gives every row to exactly one call that succeeds."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader, TensorDataset

import batchfit

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
NUMBERS = np.arange(100)


def within(limit, cost=len):
    def function(batch):
        if cost(batch) > (limit() if callable(limit) else limit):
            raise MemoryError
        return batch

    return function


@pytest.mark.parametrize(
    ("data", "numbers_of"),
    [
        (lambda: NUMBERS, np.ndarray.tolist),
        (lambda: NUMBERS.tolist(), list),
        (lambda: tuple(map(str, NUMBERS)), lambda batch: list(map(int, batch))),
        (lambda: iter(range(100)), list),
        (lambda: (torch.tensor(NUMBERS), NUMBERS), lambda batch: batch[0].tolist()),
        (
            lambda: {"a": {"b": tf.constant(NUMBERS)}, "text": ["x"] * 100},
            lambda batch: batch["a"]["b"].numpy().tolist(),
        ),
        (lambda: jax.numpy.asarray(NUMBERS), lambda batch: batch.tolist()),
        (lambda: pd.DataFrame({"a": NUMBERS}, index=NUMBERS[::-1]), lambda batch: batch["a"].tolist()),
        (lambda: TensorDataset(torch.tensor(NUMBERS)), lambda batch: batch[0].tolist()),
    ],
)
def test_kinds_of_data(data, numbers_of):
    outputs = list(batchfit.map_batches(lambda batch: within(20)(numbers_of(batch)), data()))
    assert list(itertools.chain(*outputs)) == list(range(100))
    assert max(map(len, outputs)) > 10


def test_collate_fn_and_max_batch_size():
    outputs = list(batchfit.map_batches(tuple, (NUMBERS, -NUMBERS), collate_fn=dict, max_batch_size=30))
    assert [len(output) for output in outputs] == [1, 4, 16, 30, 30, 19]
    assert outputs[1] == (1, 2, 3, 4)


def test_it_shrinks_for_a_heavy_stretch_and_grows_back():
    texts = ["a" * 10] * 2000 + ["a" * 500] * 40 + ["a" * 10] * 2000
    padded = within(3000, lambda batch: len(batch) * max(map(len, batch)))
    outputs = list(batchfit.map_batches(padded, texts))
    assert list(itertools.chain(*outputs)) == texts
    assert len(outputs[-2]) >= 128
    assert len(outputs) < 60


def test_it_grows_back_after_a_shortage():
    calls = itertools.count()
    outputs = list(
        batchfit.map_batches(within(lambda: 8 if 5 < next(calls) < 30 else 256), range(20_000), max_batch_size=256)
    )
    assert min(map(len, outputs[5:-1])) <= 8
    assert len(outputs[-2]) == 256


def test_it_stays_under_a_memory_limit_without_any_error():
    sizes = list(
        batchfit.map_batches(lambda batch: len(np.ones((len(batch), 1 << 17))), range(500), memory_limit="64 MiB")
    )
    assert 32 <= max(sizes) <= 64


def test_a_row_that_does_not_fit_is_named_and_other_errors_pass():
    done = []
    with pytest.raises(MemoryError, match="row 50 runs out of memory by itself"):
        done.extend(
            itertools.chain.from_iterable(batchfit.map_batches(within(0, lambda batch: 50 in batch), range(99)))
        )
    assert done == list(range(50))
    with pytest.raises(ZeroDivisionError):
        list(batchfit.map_batches(lambda batch: 1 / 0, [1]))
    assert list(batchfit.map_batches(len, [])) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"function": 3}, "cannot be called"),
        ({"data": "one text"}, "has no rows"),
        ({"data": DataLoader(range(4))}, "loader.dataset"),
        ({"data": (NUMBERS, NUMBERS[:5])}, "Give each the same"),
        ({"max_batch_size": 0}, "not a count"),
        ({"memory_limit": "lots"}, "not an amount"),
    ],
)
def test_bad_input_is_refused_at_once(arguments, said):
    with pytest.raises(batchfit.InputError, match=said):
        batchfit.map_batches(**{"function": len, "data": NUMBERS} | arguments)


@pytest.mark.parametrize("pack", [list, lambda texts: {"text": texts}, np.array, lambda texts: DataLoader(texts, 4)])
def test_the_call_sizes_inference_for_the_longest_text_whatever_it_returns(pack):
    texts = ["a few words"] * 3000
    texts[1234] = "many words " * 100

    def encode(model, batch):
        rows = batch["text"] if isinstance(batch, dict) else batch
        return within(16 * 1100, lambda rows: len(rows) * max(map(len, rows)))(list(rows))

    result = batchfit.find_max_batch(torch.nn.Linear(1, 1), pack(texts), compute_loss=encode, training=False, margin=0)
    assert result.batch_size == 16


def test_a_function_may_change_its_batch_before_it_fails():
    def function(batch):
        batch += 100
        if len(batch) > 2:
            raise MemoryError
        return batch

    assert np.concatenate(list(batchfit.map_batches(function, np.arange(9), verbose=False))).tolist() == [
        *range(100, 109)
    ]


def test_a_tuple_may_hold_records_or_be_a_column():
    assert list(batchfit.map_batches(list, ({"a": 1}, {"a": 2}))) == [[{"a": 1}], [{"a": 2}]]
    assert list(batchfit.map_batches(dict, {"a": ("x", "y")})) == [{"a": ("x",)}, {"a": ("y",)}]


@pytest.mark.parametrize("form", [list, iter, lambda rows: {"text": rows}], ids=["list", "stream", "columns"])
def test_by_length_pads_little_and_keeps_the_order(form):
    lengths = np.random.default_rng(0).lognormal(np.log(22), 0.9, 2500).clip(1, 512).astype(int).tolist()
    computed = []

    def measure(batch):
        texts = batch["text"] if isinstance(batch, dict) else batch
        computed.append(len(texts) * max(map(len, texts)))
        return {"array": torch.tensor(list(map(len, texts)))[:, None], "list": list(map(len, texts))}

    outputs = list(batchfit.map_batches(measure, form(["a" * length for length in lengths]), by_length=True))
    assert [len(output["list"]) for output in outputs] == [1024, 1024, 452]
    assert [length for output in outputs for length in output["list"]] == lengths
    assert torch.cat([output["array"] for output in outputs]).flatten().tolist() == lengths
    assert sum(computed) < 1.25 * sum(lengths)


def test_by_length_refuses_outputs_that_it_cannot_put_in_order():
    with pytest.raises(batchfit.InputError, match="an entry for each row"):
        list(batchfit.map_batches(len, ["a", "bbbb", "cc"], by_length=True))
