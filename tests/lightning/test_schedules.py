"""At each share of the run, the live rate is the user's own times the factor."""

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import batchfit
from batchfit.lightning import Tuner
from tests.lightning.modules import EXACT, Manual, Net, OwnLoaders, assert_same_weights, dataset, loader, sizer, trainer
from tools.timm_schedulers import CosineLRScheduler

pytestmark = pytest.mark.filterwarnings("error::batchfit.BatchFitWarning")
#: The user's own run has 2 epochs of 100 updates.
ROWS, STEPS = 1000, 200


class WithSchedule(OwnLoaders):
    def __init__(self, schedule, interval="step", **arguments):
        super().__init__(stateful=False, **arguments)
        self.schedule, self.interval = schedule, interval

    def train_dataloader(self):
        return loader(self.batch_size, ROWS)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.schedule(optimizer, self.trainer), "interval": self.interval}]

    def lr_scheduler_step(self, scheduler, metric):
        if not isinstance(scheduler, CosineLRScheduler):
            scheduler.step()
        elif scheduler.t_in_epochs:
            scheduler.step(epoch=self.current_epoch + 1)
        else:
            scheduler.step_update(self.global_step)


def hugging_face(optimizer, fitted):
    return transformers.get_linear_schedule_with_warmup(optimizer, 60, fitted.estimated_stepping_batches)


def timm(optimizer, fitted):
    return CosineLRScheduler(optimizer, STEPS, lr_min=1e-3, warmup_t=60, warmup_lr_init=1e-4, t_in_epochs=False)


def sequence(optimizer, fitted):
    decay = lr_scheduler.CosineAnnealingLR(optimizer, fitted.estimated_stepping_batches - 20)
    return lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=20), decay], [20])


def chain(optimizer, fitted):
    return lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 9, 0.9), lr_scheduler.LinearLR(optimizer)])


def one_cycle(optimizer, fitted):
    return lr_scheduler.OneCycleLR(optimizer, 0.02, STEPS)


def noam(optimizer, fitted):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) ** -0.5, (step + 1) * 41**-1.5))


def by_the_loaders_length(optimizer, fitted):
    fitted.fit_loop.setup_data()
    return lr_scheduler.MultiStepLR(optimizer, [20, len(fitted.train_dataloader)], 0.5)


def reads_the_trainer(optimizer, fitted):
    def share(_):
        return min(fitted.global_step / 40, 1 - fitted.global_step / fitted.estimated_stepping_batches)

    return lr_scheduler.LambdaLR(optimizer, share)


def fit(model, *callbacks, **arguments):
    trainer(*callbacks, limit_val_batches=0, **arguments).fit(model)
    return model.rates


def stretched(own, updates, factor):
    return pytest.approx([factor * own[update * len(own) // updates] for update in range(updates)], rel=1e-6)


@pytest.mark.parametrize(
    "schedule", [hugging_face, timm, sequence, chain, one_cycle, noam, by_the_loaders_length, reads_the_trainer]
)
@pytest.mark.parametrize("size", [40, 5])
def test_the_live_rate_is_the_users_curve_and_the_summary_has_its_peak(schedule, size):
    live = fit(WithSchedule(schedule), callback := sizer(size))
    assert live == stretched(fit(WithSchedule(schedule)), 2 * ROWS // size, size / 10)
    assert callback.result.learning_rate == pytest.approx(max(live), rel=0.05)


def test_a_schedule_that_counts_epochs_keeps_the_factor():
    def by_epoch(optimizer, fitted):
        return CosineLRScheduler(optimizer, 4, warmup_t=1, warmup_lr_init=1e-4)

    live = fit(WithSchedule(by_epoch, "epoch"), sizer(), max_epochs=4)
    assert live == stretched(fit(WithSchedule(by_epoch, "epoch"), max_epochs=4), 100, 4)


def test_the_summarys_peak_allows_for_our_warm_up():
    def falling(optimizer, fitted):
        return lr_scheduler.ExponentialLR(optimizer, 0.97)

    live = fit(WithSchedule(falling), callback := sizer(warmup_steps="auto"))
    assert callback.result.learning_rate == pytest.approx(max(live)) != pytest.approx(0.04, rel=0.1)


@pytest.mark.parametrize("schedule", [one_cycle, timm])
def test_a_scheduler_that_the_module_keeps_and_steps_itself(schedule):
    class ByHand(WithSchedule):
        def configure_optimizers(self):
            (optimizer,), (config,) = super().configure_optimizers()
            self.scheduler = config["scheduler"]
            return optimizer

        def on_train_batch_end(self, *_):
            self.lr_scheduler_step(self.scheduler, None)

    live, own = fit(ByHand(schedule), sizer()), fit(ByHand(schedule))
    # It takes a second call to see that it is stepped more than once an epoch.
    assert live[2:] == stretched(own[8:], 48, 4)


def test_a_scheduler_that_the_module_steps_once_an_epoch():
    class AtTheStart(Manual):
        def configure_optimizers(self):
            optimizers = super().configure_optimizers()
            return optimizers, [lr_scheduler.CosineAnnealingLR(optimizers[0], 4)]

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                self.lr_schedulers().step()

    trainer(sizer(), max_epochs=4).fit(model := AtTheStart(), loader())
    trainer(max_epochs=4).fit(own := AtTheStart(), loader())
    assert model.rates == stretched(own.rates, 20, 4)


def test_a_short_last_batch_does_not_step_a_schedule_past_its_end(monkeypatch):
    monkeypatch.setattr("batchfit._data.scan.UNKNOWN_LENGTH_ROWS", 800)
    rows = list(dataset(2000))
    stream = type("Stream", (IterableDataset,), {"__iter__": lambda self: iter(rows)})()
    (fitted := trainer(callback := sizer(300), max_epochs=1, limit_val_batches=0)).fit(
        WithSchedule(one_cycle), DataLoader(stream, 10)
    )
    assert (callback.result.steps_per_epoch, fitted.global_step) == (None, 7)


def test_a_second_fit_of_the_same_trainer_is_no_surprise():
    model, fitted = WithSchedule(lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1), "epoch"), trainer(sizer())
    fitted.fit(model)
    fitted.fit_loop.max_epochs = 3
    fitted.fit(model)
    assert model.rates[::25] == pytest.approx([0.04, 0.004, 0.04])


def test_keeping_the_recipe_keeps_a_schedule_that_is_sized_by_the_loader():
    model, own = WithSchedule(by_the_loaders_length, limit=5), WithSchedule(by_the_loaders_length)
    assert fit(model, sizer(None, effective_batch_size="keep"))[::2] == pytest.approx(fit(own))
    assert_same_weights(model, own, atol=1e-6)


@pytest.mark.parametrize("schedule", [hugging_face, timm])
@pytest.mark.parametrize(
    "arguments", [{}, {"batch_size": 40}, {"limit": 25}], ids=["as before", "saved size", "smaller card"]
)
def test_a_resumed_run_goes_on_along_the_curve(schedule, arguments):
    saver = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = fit(WithSchedule(schedule), sizer(), saver, enable_checkpointing=True)
    assert torch.load("epoch=0.ckpt")["batchfit"]["format_version"] == 2
    resumed, callback = WithSchedule(schedule, **arguments), sizer(None)
    trainer(callback, limit_val_batches=0).fit(resumed, ckpt_path="epoch=0.ckpt")
    assert resumed.rates[:: callback.result.accumulation_steps] == pytest.approx(whole[25:])


def test_the_tuner_reports_the_peak_and_its_fit_follows_the_curve():
    model, fitted = WithSchedule(noam), trainer(limit_val_batches=0)
    (tuner := Tuner(fitted)).scale_batch_size(model, max_val=40, **EXACT)
    fitted.fit(model)
    assert model.rates == stretched(fit(WithSchedule(noam)), 50, 4)
    assert tuner.result.learning_rate == pytest.approx(max(model.rates))


def test_an_optimizer_and_scheduler_that_outlive_a_fit_are_scaled_once():
    class Kept(Net):
        def __init__(self):
            super().__init__()
            self.optimizer = torch.optim.SGD(self.parameters(), self.lr)
            self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.97)

        def configure_optimizers(self):
            return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    model = Kept()
    for _ in range(2):
        trainer(sizer()).fit(model, loader())
    assert model.rates == pytest.approx([0.04 * 0.97 ** (4 * update) for update in range(20)])


def test_a_rate_that_the_module_works_out_from_its_batch_size_is_not_scaled_twice():
    class Proportional(OwnLoaders):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001 * self.batch_size)

    assert fit(Proportional(), sizer()) == pytest.approx([0.04] * 10)


def test_a_schedule_that_cannot_be_put_on_its_own_clock_is_pointed_out():
    def counts_batches(optimizer, fitted):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 0.98 ** (step - len(fitted.lightning_module.sizes)))

    with pytest.warns(batchfit.BatchFitWarning, match="where batchfit's summary stands for"):
        fit(WithSchedule(counts_batches), sizer())


def test_a_plateaus_cut_is_no_surprise():
    class Plateau(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, min_lr=0.0005)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    trainer(sizer(), max_epochs=5).fit(model := Plateau(), loader())
    assert model.rates[::5] == pytest.approx([0.04, 0.04, 0.004, 0.002, 0.002])
