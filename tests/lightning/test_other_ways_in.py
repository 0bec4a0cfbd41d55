"""The Tuner, the entry point, LightningCLI and the call."""

import inspect
import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI

import batchfit
from batchfit.lightning import Tuner
from tests.lightning.modules import (
    EXACT,
    Data,
    Net,
    OwnLoaders,
    Steps,
    assert_same_weights,
    dataset,
    loader,
    sizer,
    trainer,
)

namespaces = pytest.mark.parametrize("namespace", [pl, pytorch_lightning], ids=lambda each: each.__name__)


def module_in(namespace, **arguments):
    return type("Module", (Steps, namespace.LightningModule), {})(**arguments)


def test_the_tuner_takes_lightnings_arguments_in_lightnings_order():
    theirs, ours = (list(inspect.signature(each.scale_batch_size).parameters) for each in (pl.tuner.Tuner, Tuner))
    assert ours[: len(theirs)] == theirs


def test_the_tuner_sets_the_attribute_and_the_fit_that_follows_is_the_one_typed_in(tmp_path):
    model, data, fitted = Net(limit=40), Data(), trainer(logger=pl.loggers.CSVLogger(tmp_path))
    assert Tuner(fitted).scale_batch_size(model, datamodule=data, **EXACT) == data.hparams.batch_size == 40
    assert list(tmp_path.iterdir()) == []
    fitted.fit(model, data)
    trainer().fit(typed := Net(lr=0.04), Data(40))
    assert_same_weights(model, typed)


@namespaces
def test_the_tuner_with_loaders_passed_straight_in(namespace):
    model, fitted = module_in(namespace), trainer(namespace=namespace)
    assert Tuner(fitted).scale_batch_size(model, loader(), init_val=5, max_trials=3, **EXACT) == 20
    fitted.fit(model, loader())
    assert (model.sizes[0], model.rates[0]) == (20, 0.02)


def test_what_the_user_sets_after_the_tuner_is_left_alone():
    for name, value, expected in (("lr", 0.003, (40, 0.003)), ("batch_size", 20, (20, 0.02))):
        model, fitted = OwnLoaders(), trainer()
        Tuner(fitted).scale_batch_size(model, max_val=40, **EXACT)
        setattr(model, name, value)
        fitted.fit(model)
        assert (model.sizes[0], model.rates[0]) == expected


def test_the_rate_follows_a_size_that_is_set_after_the_tuner_has_kept_the_recipe():
    model, fitted = OwnLoaders(), trainer()
    Tuner(fitted).scale_batch_size(model, effective_batch_size="keep", **EXACT)
    model.batch_size = 20
    fitted.fit(model)
    assert (model.sizes[0], model.rates[0]) == (20, 0.02)


def test_lr_find_runs_at_the_found_size_and_its_rate_is_not_scaled():
    model, fitted = OwnLoaders(), trainer(max_epochs=8)
    tuner = Tuner(fitted)
    tuner.scale_batch_size(model, max_val=40, **EXACT)
    suggestion = tuner.lr_find(model, num_training=30, min_lr=1e-4, max_lr=0.1, early_stop_threshold=None).suggestion()
    fitted.fit(model)
    assert set(model.sizes) == {40}
    assert model.rates[-1] == suggestion


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_the_tuners_other_methods(method):
    class Everything(OwnLoaders):
        test_step, test_dataloader, predict_dataloader = Net.validation_step, *[OwnLoaders.val_dataloader] * 2

        def predict_step(self, batch, batch_idx):
            return self.loss(batch, self.val_limit, self.val_sizes)

    model, fitted = Everything(limit=0, val_limit=70), trainer()
    assert Tuner(fitted).scale_batch_size(model, method=method, **EXACT) == 70
    getattr(fitted, method)(model)
    assert model.val_sizes == [70, 70, 60]


@namespaces
def test_the_variable_adds_the_callback_and_an_explicit_one_wins(namespace, monkeypatch):
    def first_size(*callbacks):
        trainer(*callbacks, namespace=namespace).fit(model := module_in(namespace), loader(rows=5000))
        return model.sizes[0]

    assert first_size() == 10
    monkeypatch.setenv("BATCHFIT", "1")
    assert first_size() == 16
    assert first_size(sizer(32)) == 32


def test_a_lightning_cli_config_file(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text("""
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  callbacks:
    - class_path: batchfit.lightning.BatchFit
      init_args: {objective: memory, max_batch_size: 25, min_steps_per_epoch: 1, memory_limit: 1 gb, lr_scaling: sqrt}
""")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "run.yaml"])
    assert LightningCLI(Net, Data).model.sizes[0] == 25


@namespaces
@pytest.mark.parametrize("data", [loader(), dataset(), dataset().tensors], ids=["loader", "dataset", "tensors"])
def test_the_call_changes_nothing(namespace, data, tmp_path):
    model = module_in(namespace, limit=50)
    state = torch.get_rng_state()
    assert batchfit.find_max_batch(model, data, margin=0).batch_size == 50
    assert torch.equal(state, torch.get_rng_state())
    assert_same_weights(model, module_in(namespace))
    assert (model._trainer, model.sizes, list(tmp_path.iterdir())) == (None, [], [])


def test_the_call_under_the_users_trainer_and_through_ctrl_c():
    class Interrupted(OwnLoaders):
        def on_train_batch_end(self, *_):
            if self.sizes[-1] > self.val_limit:
                raise KeyboardInterrupt

    model, own = Interrupted(limit=50), trainer(precision="bf16-true", accumulate_grad_batches=2)
    result = batchfit.find_max_batch(model, trainer=own, margin=0, max_lr_factor=None)
    assert (result.effective_batch_size, result.learning_rate, model.batch_size) == (100, 0.05, 10)
    model.val_limit = 4
    with pytest.raises(KeyboardInterrupt):
        batchfit.find_max_batch(model)
    assert_same_weights(model, OwnLoaders())


def test_explain():
    report = batchfit.explain(OwnLoaders(stateful=False), batch_size=100_000)
    assert report.weights_bytes == report.optimizer_bytes == 4 * (5 * 8 + 9 * 3)
    assert report.largest[0].shape == (100_000, 8)
    assert "net." in report.largest[0].where


def test_a_module_on_the_meta_device_is_refused_with_a_way_round():
    with pytest.raises(batchfit.BatchFitError, match="the torch module inside it"):
        batchfit.explain(Net().to("meta"), loader(), batch_size=8)
