import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import batchfit


def find(model, data, **options):
    return batchfit.find_max_batch(model, data, verbose=False, **options)


def pad(batch):
    return [nn.utils.rnn.pad_sequence(side, batch_first=True) for side in zip(*batch, strict=True)]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_longest_rows_are_found_on_each_side(workers):
    data = [
        (torch.ones(50 if index == 2345 else 5, 1), torch.ones(70 if index == 77 else 5, 1)) for index in range(3000)
    ]
    shapes = set()

    def loss(model, batch):
        shapes.add((batch[0].shape[1], batch[1].shape[1]))
        return model(batch[0]).sum()

    loader = DataLoader(data, 8, collate_fn=pad, num_workers=workers)
    result = find(nn.Linear(1, 1), loader, compute_loss=loss, max_batch_size=64)
    assert shapes == {(50, 70)}
    assert "longest of all 3,000 training rows" in str(result)


def test_the_scan_is_bounded_on_endless_data_skipped_on_fixed_shapes_and_spared_by_a_sample(monkeypatch):
    monkeypatch.setattr("batchfit._data.scan.UNKNOWN_LENGTH_ROWS", 500)
    read = []

    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield torch.ones(random.randint(1, 9), 1), torch.ones(1, 1)

    class Counted(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            read.append(index)
            return torch.ones(2, 1), torch.ones(2, 1)

    def search(loader, **options):
        return find(nn.Linear(1, 1), loader, loss_fn=lambda output, _: output.sum(), max_batch_size=8, **options)

    assert "longest of 514 training rows" in str(search(DataLoader(Endless(), 2, collate_fn=pad)))
    search(DataLoader(Counted(), 2, collate_fn=pad), sample=(torch.ones(1, 99, 1), torch.ones(1)))
    assert read == [*range(2), *range(8)]  # one batch at each size, for the check
    read.clear()
    search(DataLoader(Counted(), 2))
    assert len(read) == len(set(read)) == 2048  # the rows that trials are made of


def longest_seen(data, length_of):
    lengths = set()

    def loss(model, batch):
        lengths.add(length_of(batch))
        return model(torch.ones(1)).sum()

    find(nn.Linear(1, 1), data, compute_loss=loss, max_batch_size=8)
    return lengths


def test_a_batch_class_of_the_users_is_looked_into():
    rows = [torch.ones(400 if index == 777 else 10) for index in range(2000)]
    loader = DataLoader(rows, 8, collate_fn=lambda rows: types.SimpleNamespace(x=nn.utils.rnn.pad_sequence(rows, True)))
    assert longest_seen(loader, lambda batch: batch.x.shape[1]) == {400}


TEXTS = ["a " * 400 if index == 777 else "hi there" for index in range(2000)]


@pytest.mark.parametrize(
    ("data", "key"),
    [
        (DataLoader([{"text": each, "image": torch.ones(3)} for each in TEXTS], 8), "text"),
        ({"text": TEXTS, "label": np.zeros(2000)}, "text"),
        ((np.array(TEXTS, object), np.zeros(2000)), 0),
        (TEXTS, slice(None)),
    ],
)
def test_text_that_the_step_tokenises_is_compared(data, key):
    assert longest_seen(data, lambda batch: max(map(len, batch[key]))) == {800}


def test_file_names_start_no_scan():
    loader = DataLoader([(torch.ones(3), f"{index}.png") for index in range(2000)], 8)
    result = find(nn.Linear(3, 1), loader, compute_loss=lambda model, batch: model(batch[0]).sum(), max_batch_size=8)
    assert "longest" not in str(result)


def test_a_list_that_may_be_of_batches_gets_a_note():
    data = [(torch.ones(50, 3), torch.ones(50, 1))] * 10
    assert "taken as one row" in str(find(nn.Linear(3, 1), data, loss_fn=nn.MSELoss()))


def test_a_text_column_may_have_missing_values():
    data = {"x": torch.ones(100, 4), "name": np.array([*["row"] * 99, None], object)}
    result = batchfit.find_max_batch(nn.Linear(4, 1), data, compute_loss=lambda model, batch: model(batch["x"]).sum())
    assert result.batch_size == 100
