"""The default size follows from the training that the run is sure to hold. The own batch is 8, of 24,000 rows."""

import sys

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler
from lightning.pytorch.cli import LightningCLI
from torch.optim import swa_utils
from torch.utils.data import DataLoader, IterableDataset

import batchfit
from batchfit.lightning import BatchFit, Tuner
from tests.lightning.modules import Data, Manual, Net, Scheduled, assert_same_weights, dataset, loader, trainer

ROWS = 24_000


class OneBatch(pl.Callback):
    def on_train_batch_end(self, fitted, *_):
        raise StopAsyncIteration


def sized(*callbacks, model=None, data=None, options=None, **arguments):
    callback = BatchFit(verbose=False, **options or {})
    with pytest.raises(StopAsyncIteration):
        trainer(callback, *callbacks, OneBatch(), **{"max_epochs": 9} | arguments).fit(
            model or Net(stateful=False), loader(8, ROWS) if data is None else data, loader(8)
        )
    return callback.result


@pytest.mark.parametrize(
    ("callbacks", "arguments", "size", "reason"),
    [
        ([], {}, 72, "216,000 samples"),
        ([], {"max_epochs": 1}, 24, "24,000 samples"),
        ([], {"max_epochs": None}, 24, "Lightning's default"),
        ([], {"max_epochs": -1, "min_epochs": 4}, 48, "4 epochs"),
        ([EarlyStopping("val_loss", patience=3)], {"max_epochs": None}, 48, "early stopping"),
        ([EarlyStopping("val_loss", patience=3)], {"val_check_interval": 0.25}, 24, "early stopping"),
        ([], {"max_steps": 5000}, 8, "max_steps"),
        ([], {"max_steps": 10**6}, 72, "216,000 samples"),
        ([], {"limit_train_batches": 500}, 8, "limit_train_batches"),
        ([], {"max_time": {"hours": 1}}, 8, "bounded by time"),
        ([], {"accumulate_grad_batches": 2}, 32, "216,000 samples"),
        ([GradientAccumulationScheduler({1: 8})], {}, 8, "its own effective batch"),
        ([], {"max_epochs": 50}, 128, "max_lr_factor=16"),
    ],
)
def test_the_size_follows_the_run(callbacks, arguments, size, reason):
    result = sized(*callbacks, **arguments)
    assert (result.batch_size, result.limited_by) == (size, "quality")
    why, what_memory_allows, *_ = result.notes
    assert why.startswith("your size of 8 stays because" if size == 8 else f"the size stops at {size} because")
    assert reason in why
    assert what_memory_allows.startswith("memory would allow about")
    assert '(an estimate); objective="memory" would' in what_memory_allows


def test_a_stream_counts_once():
    rows = iter(dataset(ROWS))
    stream = type("Stream", (IterableDataset,), {"__iter__": lambda self: rows})()
    assert sized(data=DataLoader(stream, 8)).batch_size == 24


def test_no_growth_where_the_rate_cannot_follow():
    class Unknown(Net):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters())

    class Mixed(Manual):
        def configure_optimizers(self):
            return torch.optim.SGD(self.net[0].parameters()), torch.optim.Adam(self.net[-1].parameters())

    for model, reason in ((Unknown(), "no rule is known for Adagrad"), (Mixed(), "different rules")):
        result = sized(model=model)
        assert (result.batch_size, reason in result.notes[0]) == (8, True)
    assert sized(model=Unknown(), options={"lr_scaling": "sqrt"}).batch_size == 72
    assert sized(options={"lr_scaling": None}).batch_size == 8


class OwnAverage(pl.Callback):
    def __init__(self):
        self.decay = 0.998


class TorchsAverage(pl.Callback):
    def __init__(self, **arguments):
        self.arguments = arguments

    def setup(self, fitted, module, stage):
        self.average = swa_utils.AveragedModel(module.net, **self.arguments)


def test_averaged_weights_get_the_updates_to_settle():
    assert sized(OwnAverage()).batch_size == 40
    result = sized(TorchsAverage(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999)))
    assert (result.batch_size, "AveragedModel needs 10,000 steps" in result.notes[0]) == (16, True)
    assert sized(TorchsAverage(avg_fn=swa_utils.get_swa_avg_fn())).batch_size == 72


def test_a_slow_batch_norm_is_named_with_the_momentum_to_use():
    model = Net()
    model.net[1].momentum = 0.002
    assert sized(model=model).batch_size == 40
    summary = str(sized(model=model, options={"objective": "memory", "max_batch_size": 80}))
    assert "net.1 (BatchNorm1d) needs 5,000 steps" in summary
    assert "use momentum=0.02 " in summary


@pytest.mark.parametrize(
    ("own", "limit", "size"), [(8, 60, 48), (30, 30, 30), (30, 34, 30), (200, 200, 200), (200, 50, 45)]
)
def test_memory_still_binds_and_a_size_that_fits_is_never_shrunk(own, limit, size):
    assert (
        sized(model=Net(limit=limit, stateful=False), data=loader(own, ROWS), options={"tolerance": 0}).batch_size
        == size
    )


@pytest.mark.parametrize(
    ("options", "size", "limited_by"),
    [
        ({"objective": "memory"}, 1500, "min_steps_per_epoch"),
        ({"objective": "memory", "max_batch_size": 999}, 999, "max_batch_size"),
        ({"effective_batch_size": 300}, 300, "effective_batch_size"),
    ],
)
def test_explicit_options_mean_what_they_meant_and_get_advice(options, size, limited_by):
    result = sized(options=options)
    assert (result.batch_size, result.limited_by) == (size, limited_by)
    assert "more than this run can bear" in str(result)
    assert "batchfit advises 72 " in str(result)


def test_a_size_within_what_the_run_bears_gets_no_advice():
    assert "advises" not in str(sized(options={"objective": "memory", "max_batch_size": 64}))
    assert sized(options={"objective": "quality", "max_batch_size": 999}).batch_size == 72


def test_the_tuner_and_the_call_return_the_largest_and_advise():
    tuner = Tuner(trainer(max_epochs=9))
    assert tuner.scale_batch_size(Net(stateful=False), loader(8, ROWS)) == 1500
    assert "batchfit advises 72 " in str(tuner.result)
    assert tuner.scale_batch_size(Net(stateful=False), loader(8, ROWS), objective="quality") == 72
    assert "24 for 1 epoch, 80 for 10 and 128 for 100" in str(batchfit.find_max_batch(Net(), loader(8, ROWS)))


def test_a_config_file_that_names_no_option_gets_the_default(tmp_path, monkeypatch):
    config = "trainer: {max_epochs: 1, accelerator: cpu, logger: false, callbacks: [batchfit.lightning.BatchFit]}"
    (tmp_path / "run.yaml").write_text(config)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "run.yaml"])
    (callback,) = (each for each in LightningCLI(Net, Data).trainer.callbacks if isinstance(each, BatchFit))
    assert callback.result.limited_by == "quality"


@pytest.mark.parametrize("kind", [Scheduled, Manual])
def test_keep_is_the_users_run_bit_for_bit_even_with_no_room_to_spare(kind):
    model, own = kind(limit=10, val_limit=50), kind()
    torch.manual_seed(1)
    trainer(BatchFit(effective_batch_size="keep")).fit(model, loader(shuffle=True), loader(50))
    torch.manual_seed(1)
    trainer().fit(own, loader(shuffle=True), loader(50))
    assert_same_weights(model, own)
    assert (model.sizes, model.val_sizes, model.rates) == (own.sizes, own.val_sizes, own.rates)


@pytest.mark.parametrize(("size", "accumulation", "limit", "sizes"), [(40, 1, 25, (20, 2)), (5, 8, 99, (40, 1))])
def test_keep_makes_the_same_updates_in_fewer_or_more_parts(size, accumulation, limit, sizes):
    model, own, callback = (
        Scheduled(limit=limit, stateful=False),
        Scheduled(stateful=False),
        BatchFit(effective_batch_size="keep"),
    )
    trainer(callback, accumulate_grad_batches=accumulation).fit(model, loader(size))
    trainer(accumulate_grad_batches=accumulation).fit(own, loader(size))
    assert (callback.result.batch_size, callback.result.accumulation_steps, callback.result.lr_factor) == (*sizes, 1)
    assert_same_weights(model, own, atol=1e-6)


@pytest.mark.parametrize(("accumulation", "limit"), [(4, 99), (1, 5)])
def test_keep_recounts_the_limits_that_count_batches(accumulation, limit):
    def run(model, *callbacks):
        counts = {"limit_train_batches": 8, "val_check_interval": 4, "limit_val_batches": 4}
        fitted = trainer(*callbacks, accumulate_grad_batches=accumulation, **counts)
        fitted.fit(model, loader(20, 2000), loader(20, 2000))
        return fitted.global_step, sum(model.sizes), sum(model.val_sizes), fitted.limit_train_batches

    assert run(Net(limit=limit, stateful=False), BatchFit(effective_batch_size="keep")) == run(Net(stateful=False))


def test_a_batch_larger_than_the_data_sees_the_same_data():
    trainer(callback := BatchFit(), max_steps=2).fit(Net(), loader(64, 40))
    assert "times as much data" not in str(callback.result)
