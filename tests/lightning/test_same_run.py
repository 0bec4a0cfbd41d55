"""Loaders are resized only where the run stays the user's own, through the callback and the Tuner alike."""

import argparse

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Subset

import batchfit
from batchfit.lightning import BatchFit, Tuner
from tests.lightning.modules import EXACT, Net, OwnLoaders, assert_same_weights, dataset, loader, sizer, trainer
from tools.rig import data as rig

both_ways = pytest.mark.parametrize("way", ["callback", "tuner"])


def fit(way, model, *loaders, size=142, callbacks=(), epochs=1, **options):
    if way == "callback":
        callback = sizer(size, **options)
        trainer(callback, *callbacks, max_epochs=epochs).fit(model, *loaders)
        return callback.result
    tuner = Tuner(own := trainer(*callbacks, max_epochs=epochs))
    tuner.scale_batch_size(model, *loaders, **EXACT | {"max_batch_size": size, "verbose": False} | options)
    own.fit(model, *loaders)
    return tuner.result


class WithLoss(pl.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss, self.batches = net, loss, []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def summed(net, batch):
    return net(batch[0]).sum()


@both_ways
@pytest.mark.parametrize("rows", [480, 128, 500])
def test_validation_evaluates_the_rows_that_it_would_have(way, rows):
    model = Net()
    result = fit(way, model, loader(32, 1000), loader(32, rows, drop_last=True), size=250)
    assert result.batch_size == 250
    assert sum(model.val_sizes) == rows // 32 * 32


@both_ways
@pytest.mark.parametrize("kind", [rig.FourOfEachClass, rig.FourOfEachClassWithItsSize])
def test_a_samplers_layout_holds(way, kind):
    rows, model = rig.labelled(), WithLoss(nn.Linear(4, 2), summed)
    result = fit(way, model, DataLoader(rows, 32, sampler=kind(rows.tensors[1], 32)))
    assert (result.batch_size, result.lr_factor, result.limited_by) == (32, 1, "own_batches")
    assert len(model.batches) == 50
    assert all(rig.has_four_of_each_class(labels) for _, labels in model.batches)


def test_a_hook_that_lays_its_batches_out_anew_may_grow():
    class LaidOut(WithLoss):
        batch_size = 32

        def train_dataloader(self):
            rows = rig.labelled()
            return DataLoader(rows, self.batch_size, sampler=rig.FourOfEachClass(rows.tensors[1], self.batch_size))

    model = LaidOut(nn.Linear(4, 2), summed)
    assert fit("callback", model, size=64).batch_size == 64
    assert all(len(labels) == 64 and rig.has_four_of_each_class(labels) for _, labels in model.batches)


class Precut(Dataset):
    def __init__(self, rows, size):
        self.rows, self.size = dataset(rows), size

    def __len__(self):
        return len(self.rows) // self.size

    def __getitem__(self, index):
        return self.rows[index * self.size : (index + 1) * self.size]


class Shared(IterableDataset):
    def __len__(self):
        return 480

    def __iter__(self):
        return iter(list(dataset(480))[torch.utils.data.get_worker_info().id :: 2])


BUILT_FROM_THE_SIZE = {
    "drop_last": lambda size: loader(size, 480, drop_last=True),
    "whole batches": lambda size: DataLoader(Subset(dataset(480), range(480 // size * size)), size),
    "precut": lambda size: DataLoader(Precut(480, size), batch_size=None),
    "the second of two": lambda size: [loader(8, 160), loader(size, 320, drop_last=True)],
}


@both_ways
@pytest.mark.parametrize("kind", BUILT_FROM_THE_SIZE)
def test_evaluation_that_is_built_from_trainings_attribute_keeps_its_rows(way, kind):
    class Sharing(OwnLoaders):
        def val_dataloader(self):
            return BUILT_FROM_THE_SIZE[kind](self.batch_size)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            assert kind == "the second of two" or len(batch[0]) == self.batch_size
            self.val_sizes.append(len(batch[0]))

        test_dataloader, test_step = val_dataloader, validation_step

    model = Sharing(32)
    assert fit(way, model, size=100).batch_size == 100
    assert sum(model.val_sizes) == 480
    model.trainer.test(model, verbose=False)
    assert (sum(model.val_sizes), model.batch_size) == (2 * 480, 100)


def test_workers_that_each_drop_a_remainder():
    model = Net()
    fit("callback", model, loader(), DataLoader(Shared(), 10, num_workers=2, drop_last=True), size=160)
    assert sum(model.val_sizes) == 480


def test_an_epoch_whose_length_follows_the_attribute():
    class TenSteps(OwnLoaders):
        def train_dataloader(self):
            rows = dataset()
            return DataLoader(rows, self.batch_size, sampler=RandomSampler(rows, num_samples=10 * self.batch_size))

    model = TenSteps()
    assert "1,000 rows in place of 100" in str(fit("callback", model, size=100))
    assert model.sizes == [10] * 10


def test_two_streams_stay_in_proportion_or_keep_their_batches():
    def loss(net, batch):
        return sum(summed(net, part) for part in batch)

    for size, expected in ((80, [80, 8]), (99, [40, 4])):
        model = WithLoss(nn.Linear(4, 2), loss)
        fit("callback", model, CombinedLoader([loader(40, 2000), loader(4, 200)], "min_size"), size=size)
        assert [len(part[0]) for part in model.batches[0]] == expected


@both_ways
def test_a_step_that_takes_one_ready_made_batch_out_of_each(way):
    model = WithLoss(nn.Linear(4, 2), lambda net, batch: net(batch[0][0]).sum())
    result = fit(way, model, DataLoader(list(loader()), 1))
    assert (result.batch_size, result.lr_factor, len(model.batches)) == (1, 1, 20)


@both_ways
def test_precomputed_buckets_are_tried_and_kept(way):
    buckets = [list(range(start, start + 5 + start % 4)) for start in range(0, 190, 10)]
    model = Net()
    result = fit(way, model, DataLoader(dataset(), batch_sampler=buckets))
    assert (result.batch_size, result.lr_factor, result.limited_by) == (7, 1, "own_batches")
    assert model.sizes == list(map(len, buckets))
    with pytest.raises(batchfit.NothingFitsError, match="Your own batches of 7 do not fit"):
        fit(way, Net(limit=6), DataLoader(dataset(), batch_sampler=buckets), recover=False)


@both_ways
def test_precomputed_buckets_that_do_not_fit_are_split(way):
    buckets = [list(range(start, start + 5 + start % 4)) for start in range(0, 190, 10)]
    result = fit(way, model := Net(limit=6, stateful=False), DataLoader(dataset(), batch_sampler=buckets))
    trainer(max_epochs=1).fit(plain := Net(stateful=False), DataLoader(dataset(), batch_sampler=buckets))
    assert (result.batch_size, result.accumulation_steps, result.effective_batch_size) == (4, 2, 7)
    assert (result.lr_factor, result.limited_by) == (1, "own_batches")
    assert_same_weights(model, plain, atol=1e-6)


def test_no_batch_of_a_stream_that_makes_its_own_is_lost():
    class Batches(IterableDataset):
        def __init__(self):
            self.stream = iter(loader(10))

        def __iter__(self):
            return self.stream

    class Streaming(Net):
        batch_size, batches = 10, Batches()

        def train_dataloader(self):
            return DataLoader(self.batches, batch_size=None)

    model = Streaming()
    fit("callback", model)
    assert model.sizes == [10] * 20


@both_ways
def test_noise_drawn_for_a_constant_size(way):
    def loss(net, batch):
        return net[1](batch[0]).mean() - net[1](net[0](torch.randn(32, 2))).mean()

    model = WithLoss(nn.ModuleList([nn.Linear(2, 4), nn.Linear(4, 1)]), loss)
    result = fit(way, model, loader(32, 640))
    assert (result.batch_size, result.lr_factor, len(model.batches)) == (32, 1, 20)


@both_ways
def test_a_step_that_allows_only_some_sizes(way):
    def loss(net, batch):
        assert 180 % len(batch[0]) == 0
        return summed(net, batch)

    result = fit(way, WithLoss(nn.Linear(4, 2), loss), loader(20))
    assert (result.batch_size, result.lr_factor) == (20, 1)
    assert "the step fails at batch size" in str(result)


@both_ways
def test_mined_triplets_are_seen(way):
    model = WithLoss(nn.Linear(4, 8), lambda net, batch: rig.triplet_loss(net(batch[0]), batch[1]))
    data = DataLoader(rig.labelled(classes=10), 32, shuffle=True)
    assert 80 <= fit(way, model, data, size=None, memory_limit="12MiB").batch_size <= 150


@both_ways
def test_one_large_graph_does_not_shrink_the_batch(way):
    data = DataLoader(rig.graphs(), 32, shuffle=True, collate_fn=rig.packed)
    assert fit(way, WithLoss(rig.node_net(), summed), data, size=None, memory_limit="10MiB").batch_size > 64


class Validating(WithLoss):
    def validation_step(self, batch, batch_idx):
        return self.net(batch[0])


class Keeping(Validating):
    def on_validation_epoch_start(self):
        self.logits = []


class KeepingInTheStep(Keeping):
    def validation_step(self, batch, batch_idx):
        self.logits.append(self.net(batch[0]))


class KeepingInTheHook(Keeping):
    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.logits.append(outputs)


@both_ways
@pytest.mark.parametrize("kind", [KeepingInTheStep, KeepingInTheHook])
@pytest.mark.filterwarnings("error::batchfit.MemoryLeakWarning")
def test_what_validation_keeps_is_reported_before_training(way, kind):
    model = kind(nn.Linear(4, 1000), summed)
    with pytest.raises(batchfit.MemoryLeakWarning, match="over its 16,000 rows"):
        fit(way, model, loader(32), loader(32, 16_000), memory_limit="16MiB")
    assert (model.batches, hasattr(model, "logits")) == ([], False)


@both_ways
def test_a_hook_that_works_only_in_a_real_validation_does_not_stop_the_search(way):
    first_batches = []

    class Showing(Validating):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                first_batches.append(len(outputs))
            self.shown.append(batch_idx)

    class Screen(pl.Callback):
        def on_validation_start(self, trainer, module):
            module.shown = []

    model = Showing(nn.Linear(4, 2), summed)
    fit(way, model, loader(), loader(), size=40, callbacks=[Screen()])
    assert (first_batches, model.shown) == ([40], [0, 1, 2, 3, 4])


@both_ways
def test_no_trace_in_scripted_children_and_plain_holders(way):
    def loss(net, batch):
        net.seen.rows += len(batch[0])
        return summed(net, batch)

    net = nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)))
    net.seen = argparse.Namespace(rows=0)
    fit(way, WithLoss(net, loss), loader(), size=40)
    assert (net.seen.rows, net[0].num_batches_tracked) == (200, 5)


@both_ways
def test_what_the_user_changes_between_epochs_reaches_training(way):
    data, model = loader(), Net()

    class Curriculum(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            data.collate_fn = lambda rows: torch.utils.data.default_collate(rows[:7])

    fit(way, model, data, size=40, callbacks=[Curriculum()], epochs=2)
    assert model.sizes == [40] * 5 + [7] * 5


def test_a_resumed_run_gets_the_same_size_under_the_same_limit():
    def run(epochs, checkpoint=None):
        callback = BatchFit(objective="memory", memory_limit="8MiB", verbose=False)
        own = trainer(callback, max_epochs=epochs)
        own.fit(WithLoss(rig.node_net(), summed), loader(32, 60_000), ckpt_path=checkpoint)
        own.save_checkpoint("last.ckpt")
        return callback.result

    first, resumed = run(1), run(2, "last.ckpt")
    assert first.limited_by == "memory"
    assert (resumed.batch_size, resumed.accumulation_steps) == (first.batch_size, 1)


@pytest.mark.parametrize("damage", [lambda _: "text", lambda record: record | {"batch_size": 0}, lambda _: {}])
def test_a_damaged_record_in_a_checkpoint(damage):
    first = trainer(sizer(), max_epochs=1)
    first.fit(Net(), loader())
    first.save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt")
    torch.save(checkpoint | {"batchfit": damage(checkpoint["batchfit"])}, "last.ckpt")
    with pytest.raises(batchfit.InputError, match=r"batchfit record is damaged.*delete"):
        trainer(sizer()).fit(Net(), loader(), ckpt_path="last.ckpt")


def tune(own, model, *loaders, **options):
    return Tuner(own).scale_batch_size(model, *loaders, **EXACT | {"verbose": False} | options)


def test_the_trainers_loaders_can_be_read_after_tuning():
    own = trainer()
    assert tune(own, OwnLoaders(), max_val=40) == 40
    assert (own.train_dataloader.batch_size, own.val_dataloaders.batch_size, own.num_training_batches) == (40, 40, 5)


def test_a_hyperparameter_that_is_only_logged():
    class Logged(Net):
        def __init__(self, batch_size=2):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return loader(10)

    own, model = trainer(max_epochs=1), Logged()
    assert tune(own, model, max_val=40) == model.hparams.batch_size == 40
    own.fit(model)
    assert model.sizes == [40] * 5


def test_no_trials_means_the_first_value():
    assert tune(trainer(), OwnLoaders(), max_trials=0, init_val=4) == 4


def test_a_refusal_is_caught_as_lightnings_own():
    with pytest.raises(MisconfigurationException) as raised:
        tune(trainer(), OwnLoaders(), method="train")
    assert isinstance(raised.value, batchfit.InputError)


@both_ways
def test_separate_attributes_for_training_and_validation_are_both_written(way):
    class Separate(Net):
        def __init__(self):
            super().__init__(val_limit=25)
            self.train_batch_size = self.val_batch_size = 10

        def train_dataloader(self):
            return loader(self.train_batch_size)

        def val_dataloader(self):
            return loader(self.val_batch_size)

    model = Separate()
    fit(way, model, size=40)
    assert (model.train_batch_size, model.val_batch_size) == (40, 25)
    assert (model.sizes, model.val_sizes) == ([40] * 5, [25] * 8)
