import pickle
import subprocess
import sys

import lightning.pytorch as pl
import pytest

from batchfit.lightning import BatchFit, Tuner
from tests.lightning.modules import (
    Net,
    OwnLoaders,
    Scheduled,
    assert_same_weights,
    loader,
    sizer,
    trainer,
)


@pytest.mark.parametrize(("limit", "sizes"), [(10**9, [40] * 5), (25, [20] * 10)])
def test_a_resumed_run_keeps_its_effective_batch_and_its_rates(limit, sizes):
    saver = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer(sizer(warmup_steps=8), saver, enable_checkpointing=True).fit(whole := Scheduled(stateful=False), loader())
    resumed, callback = Scheduled(limit=limit, stateful=False), sizer(None)
    trainer(callback).fit(resumed, loader(), ckpt_path="epoch=0.ckpt")
    assert resumed.sizes == sizes
    assert max(trial.batch_size for trial in callback.result.trials) == 40
    assert_same_weights(resumed, whole, atol=1e-6)


def test_a_checkpoint_holds_format_1_and_loads_without_batchfit():
    (fitted := trainer(sizer(warmup_steps=3))).fit(Net(), loader())
    fitted.save_checkpoint("last.ckpt")
    code = "import sys, torch; sys.modules['batchfit'] = None; print(torch.load('last.ckpt')['batchfit'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == (
        "{'format_version': 1, 'batch_size': 40, 'effective_batch_size': 40, 'accumulation_steps': 1, "
        "'base_batch_size': 10, 'lr_factor': 4.0, 'warmup_steps': 3}\n"
    )


def test_a_checkpoint_from_before_batchfit_goes_on_at_its_own_size():
    (fitted := trainer(max_epochs=1)).fit(Net(), loader())
    fitted.save_checkpoint("plain.ckpt")
    trainer(sizer()).fit(model := Net(), loader(), ckpt_path="plain.ckpt")
    assert (model.sizes, model.rates) == ([10] * 20, [0.01] * 20)


def test_a_second_fit_scales_once_and_the_callback_still_pickles():
    model, callback = OwnLoaders(), sizer()
    trainer(sizer()).fit(model)
    trainer(callback).fit(model)
    assert model.rates == [0.04] * 20
    assert pickle.loads(pickle.dumps(callback)).result == callback.result


def test_a_resume_in_mid_epoch_on_a_smaller_card_makes_the_remaining_updates():
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer(sizer(), saver, enable_checkpointing=True).fit(Net(stateful=False), loader())
    (resumed := trainer(sizer())).fit(model := Net(limit=25, stateful=False), loader(), ckpt_path="step=2.ckpt")
    (plain := trainer()).fit(Net(stateful=False), loader(40), ckpt_path="step=2.ckpt")
    assert (resumed.global_step, set(model.sizes)) == (plain.global_step, {20})


@pytest.mark.parametrize(("limit", "overrides"), [(30, False), (15, True)])
def test_a_resume_after_the_tuner_prints_one_search(capsys, limit, overrides):
    def tuned_fit(limit, epochs, **resuming):
        model, fitting = OwnLoaders(limit=limit, stateful=False), trainer(max_epochs=epochs)
        Tuner(fitting).scale_batch_size(model, min_steps_per_epoch=1)
        fitting.fit(model, **resuming)
        return fitting

    tuned_fit(30, 1).save_checkpoint("first.ckpt")
    capsys.readouterr()
    tuned_fit(limit, 2, ckpt_path="first.ckpt")
    printed = capsys.readouterr().out
    assert printed.count("batchfit: batch size") == 1
    assert ("the checkpoint overrides the Tuner" in printed) == overrides


def test_a_resume_prints_one_search_and_no_advice_that_its_checkpoint_rules_out(capsys):
    (fitted := trainer(sizer(37), max_epochs=1)).fit(Net(stateful=False), loader())
    fitted.save_checkpoint("prime.ckpt")
    trainer(callback := BatchFit()).fit(Net(limit=25, stateful=False), loader(), ckpt_path="prime.ckpt")
    printed = capsys.readouterr().out
    assert callback.result.effective_batch_size == 37
    assert printed.count("batchfit: batch size") == 1
    assert "effective_batch_size=" not in printed
