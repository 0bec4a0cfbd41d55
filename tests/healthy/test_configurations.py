"""Dicts whose keys are attributes too, as many projects write them for their settings and batches."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import batchfit
from batchfit.lightning import BatchFit
from batchfit.transformers import attach
from tests.healthy.configurations import KINDS
from tests.lightning.modules import trainer
from tests.trainer import models
from tools.rig.failing import Narrow

ROWS = torch.rand(64, 4, generator=torch.Generator().manual_seed(0))
pytestmark = [
    pytest.mark.parametrize("kind", KINDS),
    pytest.mark.filterwarnings("error:batchfit could not try"),
]


def module_with(config, rows=10**9):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.config, self.net = config, nn.Sequential(nn.Linear(4, 4), Narrow(rows), nn.Linear(4, 1))

        def forward(self, x):
            return self.net(x) * config.scale

        def training_step(self, batch):
            return self(batch.x).square().mean() * self.config.scale

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Module()


def test_lightning_makes_the_same_updates_in_parts(kind):
    config, callback = kind(scale=2.0), BatchFit(effective_batch_size="keep")
    loader = DataLoader(ROWS, 16, collate_fn=lambda rows: kind(x=torch.stack(rows)))
    trainer(callback).fit(ours := module_with(config, rows=8), loader)
    trainer().fit(plain := module_with(config), loader)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert (callback.result.batch_size <= 8, config) == (True, {"scale": 2.0})


def test_the_guard_makes_the_same_gradient_in_parts(kind):
    config = kind(scale=2.0)
    ours, plain = module_with(config, rows=20), module_with(config)
    guard = batchfit.Guard(ours, lambda model, batch: model.training_step(batch) * config.scale, verbose=False)
    guard.backward(batch := kind(x=ROWS))
    (plain.training_step(batch) * config.scale).backward()
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (ours, plain)))
    assert (config, list(batch), guard.recoveries[0].way) == ({"scale": 2.0}, ["x"], "parts")


def test_the_call_sizes_a_module_and_a_step(kind):
    model = module_with(config := kind(scale=2.0), rows=20)

    def step(size):
        (model(torch.ones(size, 4)).mean() * config.scale).backward()

    given = {"margin": 0, "tolerance": 0, "multiple_of": 1}
    of_module = batchfit.find_max_batch(model, sample=kind(x=ROWS), **given)
    of_step = batchfit.find_max_batch(step, state={"model": model, "config": config}, **given)
    assert (of_module.max_fit, of_step.max_fit, config) == (20, 20, {"scale": 2.0})


def test_the_trainer_is_sized(kind):
    (model := models.causal()).settings = config = kind(scale=2.0)
    finder = attach(trained := models.trainer(model))
    trained.train()
    assert (finder.result.effective_batch_size, config) == (48, {"scale": 2.0})
