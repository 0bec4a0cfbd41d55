"""Programs in the manner of Lightning's guides. Their data is made up, and small."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split

from tests.tutorials.comparing import assert_is_the_summarys_run, grows, programs_in

ROWS = torch.rand(800, 12, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(ROWS, ROWS[:, :3].argmax(1))


def fitted(module, script, *data, callbacks=(), datamodule=None, **arguments):
    callbacks = [*script.lightning(), *callbacks]
    trainer = pl.Trainer(max_epochs=3, callbacks=callbacks, enable_progress_bar=False, **arguments)
    trainer.fit(module, *data, datamodule=datamodule)
    return module


def loader(script):
    return DataLoader(DATA, script.size(4), shuffle=True)


class Classifier(pl.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := functional.cross_entropy(self.net(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


@grows
def with_a_datamodule_and_metrics(script):
    class Data(pl.LightningDataModule):
        batch_size = script.size(4)

        def setup(self, stage):
            self.parts = random_split(DATA, [784, 16], torch.Generator().manual_seed(1))

        def train_dataloader(self):
            return DataLoader(self.parts[0], self.batch_size, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.parts[1], self.batch_size)

    best = pl.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
    return fitted(Classifier(script.rate(1e-3)), script, datamodule=Data(), callbacks=[best])


@grows
def with_one_cycle_batch_norm_and_clipping(script):
    class Cycling(Classifier):
        def configure_optimizers(self):
            optimizer, steps = torch.optim.SGD(self.parameters(), 0.01, 0.9), self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.rate, steps)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    (module := Cycling(script.rate(0.01))).net.insert(1, nn.BatchNorm1d(8))
    return fitted(module, script, loader(script), gradient_clip_val=0.5)


@grows
def with_lazy_layers(script):
    module = Classifier(script.rate(1e-3))
    module.net = nn.Sequential(nn.LazyLinear(8, bias=False), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3))
    return fitted(module, script, loader(script))


@grows
def with_a_gan(script):
    class Gan(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.maker, self.critic = False, nn.Linear(2, 12), nn.Linear(12, 1)

        def training_step(self, batch):
            for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
                self.toggle_optimizer(optimizer)
                made = self.maker(torch.randn(len(batch[0]), 2))
                scores = torch.cat([-self.critic(batch[0]), sign * self.critic(made)])
                self.manual_backward(functional.softplus(scores).mean())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), script.rate(2e-4)) for part in (self.maker, self.critic)]

    return fitted(Gan(), script, loader(script))


def with_accumulation_by_hand(script):
    class Accumulating(Classifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx) / 8)
            if (batch_idx + 1) % 8 == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()

    (module := Accumulating(script.rate(1e-3))).automatic_optimization = False
    return fitted(module, script, loader(script))


def with_a_warm_up_in_optimizer_step(script):
    class WarmingUp(Classifier):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            for group in optimizer.param_groups:
                group["lr"] = min(1, (self.trainer.global_step + 1) / 500) * self.hparams.rate

    return fitted(WarmingUp(script.rate(1e-3)), script, loader(script))


def with_simclr(script):
    class SimClr(Classifier):
        def training_step(self, batch, batch_idx):
            views = torch.cat([batch[0] + torch.randn_like(batch[0]) / 10 for _ in range(2)])
            codes = functional.normalize(self.net(views))
            logits = (codes @ codes.T / 0.1).masked_fill(torch.eye(len(views), dtype=torch.bool), -1e9)
            return functional.cross_entropy(logits, torch.arange(len(views)).roll(len(views) // 2))

    return fitted(SimClr(script.rate(1e-3)), script, loader(script))


@pytest.mark.parametrize("program", programs_in(globals()), ids=lambda program: program.__name__)
def test_a_program(program):
    assert_is_the_summarys_run(program)
