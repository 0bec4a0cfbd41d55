"""The default grows a batch only where the rule for the rate is seen to hold."""

import re

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import batchfit
from batchfit.lightning import BatchFit
from tests.lightning.modules import Net, assert_same_weights, loader, trainer
from tools.rig import losses


def module_with(loss, optimizer=torch.optim.SGD, **arguments):
    class Module(Net):
        def training_step(self, batch, batch_idx):
            if len(batch[0]) > self.limit:
                raise torch.OutOfMemoryError
            self.sizes.append(len(batch[0]))
            return loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer(self.parameters(), self.lr)

    return Module(**arguments)


def planned(module, size=4, **options):
    """A run that could bear a batch of 16, and is stopped at its first batches."""
    fitted = trainer(callback := BatchFit(**options), max_epochs=24)
    module.on_train_batch_end = lambda *_: setattr(fitted, "should_stop", fitted.fit_loop.total_batch_idx > 3)
    fitted.fit(module, loader(size, rows=400))
    return callback.result


def summed(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="sum")


def in_batch_negatives(codes, _):
    """With each row twice, this loss is higher by a constant, and its gradient is the same."""
    return functional.cross_entropy(codes @ codes.flip(1).T, torch.arange(len(codes)))


def noisy(loss):
    return lambda logits, labels: loss(logits + torch.randn_like(logits) / 3, labels)


def masked(logits, labels):
    return (functional.cross_entropy(logits, labels, reduction="none") * (labels < 2)).sum() / (labels < 2).sum()


@pytest.mark.parametrize(
    "loss",
    [functional.cross_entropy, nn.CrossEntropyLoss(torch.tensor([1, 9.0, 3])), masked, noisy(functional.cross_entropy)],
    ids=["mean", "class weights", "mask", "noise"],
)
def test_a_mean_grows_with_batch_norm_and_dropout(loss):
    result = planned(module_with(loss))
    assert (result.batch_size, result.lr_factor) == (16, 4)
    assert "an epoch has 25 updates, where your own has 100" in result.notes


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (summed, "is a sum over the rows"),
        (noisy(summed), "is a sum over the rows"),
        (in_batch_negatives, "depends on the size of its batch"),
        (lambda logits, labels: functional.cross_entropy(logits, labels) + logits.square().sum() / 9, "depends on"),
        (lambda logits, labels: functional.cross_entropy(logits, labels) / len(labels), "depends on"),
    ],
    ids=["sum", "noisy sum", "in-batch negatives", "one summed term", "divided twice"],
)
def test_any_other_loss_keeps_its_recipe(loss, reason):
    result = planned(module := module_with(loss))
    assert (result.batch_size, result.lr_factor, set(module.sizes)) == (4, 1, {4})
    assert f"your size of 4 stays because the loss {reason}" in str(result)


@pytest.mark.parametrize(("optimizer", "factor"), [(torch.optim.SGD, 1), (torch.optim.Adam, 2)])
def test_a_summed_loss_is_not_scaled_twice(optimizer, factor):
    assert planned(module_with(summed, optimizer), objective="memory", max_batch_size=16).lr_factor == factor
    shrunk = planned(module_with(summed, optimizer, limit=18), size=64)
    assert shrunk.lr_factor == pytest.approx((shrunk.batch_size / 64) ** 0.5 if factor == 2 else 1)
    net = (module := module_with(summed)).net
    call = {"loss_fn": summed, "optimizer": optimizer(module.parameters()), "max_batch_size": 16}
    assert batchfit.find_max_batch(net, loader(4), **call).lr_factor == factor


def test_a_loss_that_needs_its_batch_is_recomputed_and_not_shrunk():
    class Contrastive(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = losses.Model().double()

        def training_step(self, batch):
            return in_batch_negatives(losses.pooled(self.net, batch["x"]), None)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    def fitted(*callbacks):
        trainer(*callbacks, max_epochs=1).fit(module := Contrastive(), DataLoader(losses.rows_of(384), 128))
        return module

    assert_same_weights(fitted(callback := BatchFit(memory_limit="8MiB")), fitted(), atol=1e-9)
    assert (callback.result.effective_batch_size, callback.result.lr_factor) == (128, 1)
    assert callback.result.recomputed
    fitted(asked := BatchFit(memory_limit="8MiB", objective="memory"))
    assert asked.result.effective_batch_size < 128


def test_it_is_refused_where_recomputing_cannot_help():
    module = module_with(in_batch_negatives, limit=18)
    with pytest.raises(batchfit.NothingFitsError, match=r'of 64 do not fit.*loss depends on.*objective="memory"'):
        planned(module, size=64)
    assert module.sizes == []
    result = planned(module, size=64, objective="memory")
    assert set(module.sizes) == {result.batch_size} == {result.effective_batch_size}
    assert 14 <= result.batch_size <= 18


def test_clipping_does_not_hide_a_sum():
    fitted = trainer(callback := BatchFit(effective_batch_size=20), max_epochs=1, gradient_clip_val=1e-3)
    fitted.fit(module_with(summed), loader())
    assert (callback.result.batch_size, callback.result.lr_factor) == (20, 1)


@pytest.mark.parametrize("first", [0, 31])
def test_a_step_that_accumulates_by_itself_keeps_its_updates(first):
    class Accumulating(Net):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch, self.limit, self.sizes) / 32)
            if batch_idx % 32 == first:
                self.optimizers().step()
                self.optimizers().zero_grad()

    def fitted(*callbacks):
        (module := Accumulating(stateful=False)).automatic_optimization = False
        module.on_train_batch_end = lambda *_: setattr(module.trainer, "should_stop", len(module.sizes) > 70)
        trainer(*callbacks, max_epochs=1).fit(module, loader(1, rows=3072))
        return module

    assert_same_weights(fitted(callback := BatchFit()), fitted())
    assert "your size of 1 stays because the step does not make one update for each batch" in str(callback.result)


def test_an_optimizer_that_the_trainer_does_not_know():
    class Second(Net):
        def on_train_batch_end(self, *_):
            self.second.step()

    module = Second()
    module.second = torch.optim.SGD(module.parameters(), 0.01)
    trainer(callback := BatchFit(), max_epochs=3).fit(module, loader(4, rows=800))
    assert "stays because the step uses an optimizer (SGD) that batchfit cannot scale" in str(callback.result)


@pytest.mark.parametrize("bound", [{"max_batch_size": 2048}, {"min_steps_per_epoch": 1}])
def test_a_bound_never_makes_the_batch_grow_further(bound):
    assert planned(module_with(functional.cross_entropy), **bound).batch_size == 16


def halve_late(fitted):
    for group in fitted.optimizers[0].param_groups if fitted.current_epoch == 2 else ():
        group["lr"] = 0.005


def accumulate(fitted, _):
    fitted.accumulate_grad_batches = 2


@pytest.mark.parametrize(
    ("callback", "reason"),
    [
        (lambda: pl.callbacks.StochasticWeightAveraging(0.05), "StochasticWeightAveraging sets"),
        (lambda: pl.callbacks.LambdaCallback(on_train_epoch_start=lambda fitted, _: halve_late(fitted)), "assigns"),
        (lambda: pl.callbacks.LambdaCallback(on_train_start=accumulate), "sets the accumulation"),
    ],
    ids=["averaging", "a late rate", "accumulation"],
)
def test_a_callback_that_would_undo_the_plan_keeps_the_recipe(callback, reason):
    trainer(ours := BatchFit(), callback(), max_epochs=3).fit(Net(stateful=False), loader(4, rows=800))
    assert re.search(f"your size of 4 stays because .*{reason}", str(ours.result))


@pytest.mark.parametrize("by_attribute", [False, True])
@pytest.mark.parametrize(("options", "sizes"), [({}, [4, 16, 32]), ({"effective_batch_size": 8}, [8, 32, 64])])
def test_a_schedule_of_batch_sizes_is_kept(by_attribute, options, sizes):
    class Ramping(Net):
        batch_size = 4 if by_attribute else None

        def on_train_epoch_end(self):
            self.batch_size = by_attribute and self.batch_size * (2 if self.current_epoch else 4)

        def train_dataloader(self):
            return loader(self.batch_size or (4, 16, 32)[self.current_epoch], rows=768)

    trainer(BatchFit(**options), max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(module := Ramping())
    assert sorted(set(module.sizes)) == sizes
