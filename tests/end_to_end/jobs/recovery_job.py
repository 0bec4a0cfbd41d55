"""Runs that turn hostile after the search, against torch's real allocator. Arguments: job, device."""

import json
import sys

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import batchfit
from batchfit.lightning import BatchFit
from tests.lightning.modules import trainer
from tools.processes import freeze_imports
from tools.rig.capping import cap_torch

freeze_imports()
job, device = sys.argv[1:]
CAP, ROWS, EPOCHS, LENGTH, WIDTH = 240, 1536, 2, 256, 128
torch.set_num_threads(1)


class Model(pl.LightningModule):
    """A row of an epoch has been trained on if its entry in `tally` has moved."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [layer for before in (8, *[WIDTH] * 5) for layer in (nn.Linear(before, WIDTH), nn.Tanh())]
        self.backbone, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, 1)
        self.tally, self.sizes = nn.Parameter(torch.zeros(EPOCHS, ROWS)), []
        self.register_buffer("row", torch.randn(LENGTH, 8))

    def forward(self, rows, inputs=None):
        inputs = self.row * (1 + rows[:, None, None] / ROWS) if inputs is None else inputs
        return self.head(self.backbone(inputs)).mean((1, 2))

    def loss(self, rows):
        return self(rows).square().mean()

    def training_step(self, rows, batch_idx=0):
        numbers = rows[0] if isinstance(rows, tuple) else rows
        loss = self.loss(rows) + self.tally[self.current_epoch, numbers].mean()
        self.sizes.append(len(numbers))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 1e-3)


class Penalised(Model):
    def loss(self, rows):
        if self.global_step % 16 != 15:
            return super().loss(rows)
        inputs = self.row.repeat(len(rows), 1, 1).requires_grad_()
        (slope,) = torch.autograd.grad(self(rows, inputs).sum(), inputs, create_graph=True)
        return slope.square().sum((1, 2)).mean()


class Pairs(Model):
    """Each field is longest in some row, but only in the second epoch are both long in one batch."""

    def loss(self, batch):
        _, left, right = batch
        return (self.head.weight * (left[:, :, None, None] + right[:, None, :, None])).tanh().mean()

    def collate(self, rows):
        lengths = (48, 48) if self.current_epoch else (48, 4) if rows[0] % 2 else (4, 48)
        return torch.tensor(rows), *(torch.ones(len(rows), length) for length in lengths)


class Evaluated(Model):
    def validation_step(self, rows):
        self.log("loss", self.loss(rows))

    test_step = validation_step


class Neighbour(pl.Callback):
    """Holds a third of the memory from the third batch to the eighth."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step in (2, 8):
            nbytes = (CAP << 20) // 3 if trainer.global_step == 2 else 0
            self.held = torch.empty(nbytes, dtype=torch.uint8, device=device)


def on_device(*callbacks, **arguments):
    return trainer(*callbacks, accelerator=device, devices=1, **arguments)


def fit(model, loader, *callbacks):
    on_device(callback := BatchFit(), *callbacks).fit(model, loader)
    assert model.tally.ne(0).all()
    assert model.trainer.global_step == EPOCHS * callback.result.steps_per_epoch
    return callback


def evaluate():
    def outcomes(size, *callbacks):
        model, loader = Evaluated(), DataLoader(range(ROWS), size)
        losses = [getattr(on_device(*callbacks), way)(model, loader, verbose=False) for way in ("validate", "test")]
        return [losses, torch.cat(on_device(*callbacks).predict(model, loader))]

    torch.testing.assert_close(outcomes(ROWS, callback := BatchFit()), outcomes(32))
    assert {recovery.stage for recovery in callback.recoveries} == {"validation", "test", "prediction"}
    return callback


def leak():
    model, kept = Model().to(device), []

    def leaking_loss(model, rows):
        if len(kept) < len(steps):  # once for each batch, however often the step is called
            kept.append(torch.ones(1 << 18, device=device))
        return model.loss(rows)

    guard, steps = batchfit.Guard(model, leaking_loss), []

    def train():
        while True:
            steps.append(None)
            guard.backward(torch.arange(32, device=device))

    with pytest.raises(RuntimeError, match=r"The cause is a leak\. Memory grows by 1") as caught:
        train()
    assert batchfit.is_oom(caught.value)
    return guard


def run():
    loader = DataLoader(range(ROWS), ROWS)  # too large, so that memory sets the size
    if job == "thaw":
        return fit(Model(), loader, pl.callbacks.BackboneFinetuning(1))
    if job == "penalty":
        return fit(Penalised(), loader)
    if job == "product":
        return fit(model := Pairs(), DataLoader(range(ROWS), ROWS, collate_fn=model.collate))
    if job == "neighbour":
        callback = fit(model := Model(), loader, Neighbour())
        assert model.sizes[-2] == callback.result.batch_size, model.sizes
        return callback
    if job == "buckets":
        callback = fit(Model(), DataLoader(list(torch.arange(ROWS).split([768, 512, 256])), batch_size=None))
        assert (callback.result.limited_by, callback.result.lr_factor) == ("own_batches", 1)
        return callback
    return evaluate() if job == "evaluate" else leak()


on_device(max_epochs=1).fit(Model(), DataLoader(range(4), 2))  # loads what is lazy
cap_torch(device, CAP)
print("RESULT", json.dumps({"recoveries": len(run().recoveries)}))
