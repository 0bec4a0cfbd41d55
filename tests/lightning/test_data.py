import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import batchfit
from tests.lightning.modules import Net, OwnLoaders, assert_same_weights, dataset, loader, passed, sizer, trainer


@pytest.mark.parametrize("drop_last", [False, True])
def test_100_rows_and_a_limit_of_80(drop_last):
    trainer(sizer(None), max_epochs=1).fit(model := Net(limit=80), loader(500, 100, drop_last=drop_last))
    assert model.sizes == ([80] if drop_last else [80, 20])


def test_validation_gets_its_own_size_unless_one_attribute_serves_both():
    trainer(sizer(None)).fit(separate := Net(limit=64, val_limit=16), *passed(128))
    trainer(sizer(None)).fit(shared := OwnLoaders(128, limit=64, val_limit=16))
    assert (separate.sizes[0], separate.val_sizes[0]) == (64, 16)
    assert (shared.sizes[0], shared.val_sizes[0], shared.batch_size) == (16, 16, 16)
    with pytest.raises(batchfit.NothingFitsError, match="validation does not fit"):
        trainer(sizer()).fit(Net(val_limit=0), *passed(10))


def test_the_size_holds_for_the_longest_rows():
    class Sequences(Net):
        def training_step(self, batch, batch_idx):
            if batch.numel() > 4000:
                raise torch.OutOfMemoryError
            return self.net(batch.mean(1)).sum()

    rows = [torch.ones(50 if index == 421 else 5, 4) for index in range(600)]
    padded = DataLoader(rows, 4, collate_fn=lambda batch: torch.nn.utils.rnn.pad_sequence(batch, batch_first=True))
    trainer(callback := sizer(None), max_epochs=1).fit(Sequences(stateful=False), padded)
    assert callback.result.batch_size == 20


def test_several_training_loaders_keep_their_proportion():
    class Paired(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"], 0) + super().training_step(batch["b"], 0)

    trainer(sizer(None)).fit(model := Paired(limit=60), {"a": loader(5), "b": loader(10, rows=400)})
    assert model.sizes[:2] == [30, 60]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def hidden_stream():
    rows = iter(dataset())
    return type("Hidden", (IterableDataset,), {"__iter__": lambda self: rows})()


@pytest.mark.parametrize("stream", [lambda: Stream(iter(dataset())), lambda: Stream(list(dataset())), hidden_stream])
def test_every_row_of_a_stream_reaches_training_in_order(stream):
    trainer(sizer(), max_epochs=1).fit(model := Net(), DataLoader(stream(), 10))
    trainer(max_epochs=1).fit(typed := Net(lr=0.04), loader(40))
    assert_same_weights(model, typed)


class Ignoring(OwnLoaders):
    def train_dataloader(self):
        return loader(8)


def test_a_loader_that_ignores_the_attribute_is_resized_itself():
    trainer(sizer(), max_epochs=1).fit(model := Ignoring())
    assert (model.sizes, model.rates[0]) == ([40] * 5, pytest.approx(0.05))


class ReadyMade:
    def __iter__(self):
        return iter(loader())


@pytest.mark.parametrize("data", [ReadyMade, lambda: (batch for batch in loader())])
def test_ready_made_batches_train_as_they_are(data):
    trainer(callback := sizer(), max_epochs=1).fit(model := Net(), data())
    trainer(max_epochs=1).fit(typed := Net(), data())
    assert callback.result.limited_by == "own_batches"
    assert_same_weights(model, typed)


def test_a_stream_with_a_generator_of_its_own_repeats_no_row():
    class Shuffled(Stream):
        def __iter__(self):
            return iter(random.Random().sample(self.rows, len(self.rows)))

    trainer(sizer(), max_epochs=1).fit(model := Net(), DataLoader(Shuffled(list(dataset())), 10))
    assert model.sizes == [40] * 5
