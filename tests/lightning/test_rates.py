import pytest
from lightning.pytorch.callbacks import EarlyStopping
from torch.optim import lr_scheduler

import batchfit
from tests.lightning.modules import Net, Scheduled, loader, sizer, trainer


def test_warm_up_reaches_the_live_optimizer_and_not_the_scheduler():
    class Stepped(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]

    trainer(sizer(warmup_steps=6)).fit(model := Stepped(), loader())
    assert model.rates == pytest.approx([0.01, 0.015, 0.02, 0.025, 0.03, 0.0175, 0.02, 0.02, 0.02, 0.02])
    trainer(sizer(warmup_steps="auto"), max_epochs=8).fit(model := Net(), loader())
    assert model.rates[:4] == pytest.approx([0.01, 0.025, 0.04, 0.04])


def test_a_run_that_counts_steps_keeps_its_schedule():
    literal = type("Literal", (Scheduled,), {"total_steps": lambda self: 40})
    (fitted := trainer(callback := sizer(), max_epochs=None, max_steps=40)).fit(literal(), loader())
    assert fitted.lr_scheduler_configs[0].scheduler.total_steps == fitted.global_step == 40
    assert "sees 4 times as much data" in str(callback.result)


def test_a_rate_that_is_replaced_late_in_the_run_is_pointed_out():
    class Late(Net):
        def on_train_epoch_end(self):
            if self.current_epoch == 4:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.001

    with pytest.warns(batchfit.BatchFitWarning, match="is 0.001 where batchfit's summary stands for 0.04"):
        trainer(sizer(), max_epochs=6).fit(Late(), loader())


def test_the_warm_up_of_a_run_that_may_stop_early_is_a_share_of_what_is_sure():
    stopper = EarlyStopping("loss", min_delta=9, patience=7)
    trainer(sizer(warmup_steps="auto"), stopper, max_epochs=500).fit(model := Net(), loader())
    assert model.rates[:4] == pytest.approx([0.01, 0.025, 0.04, 0.04])


def test_a_step_that_replaces_the_rate_stops_a_run_that_was_asked_to_grow():
    class Own(Net):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = self.lr

    with pytest.raises(batchfit.BatchFitError, match="undoes batchfit's factor of 4"):
        trainer(sizer()).fit(Own(), loader())
