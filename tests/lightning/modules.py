"""Small modules and data for the Lightning tests."""

import os

import lightning.pytorch as pl
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from batchfit.lightning import BatchFit


def dataset(rows=200):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator))


def loader(size=10, rows=200, **arguments):
    return DataLoader(dataset(rows), batch_size=size, **arguments)


class Steps:
    """Raises a stand-in error over `limit` rows. For either namespace's LightningModule."""

    def __init__(self, lr=0.01, limit=10**9, val_limit=10**9, stateful=True):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), *[nn.BatchNorm1d(8), nn.Dropout(0.3)] * stateful, nn.Linear(8, 3))
        self.lr, self.limit, self.val_limit = lr, limit, val_limit
        self.sizes, self.val_sizes, self.rates = [], [], []

    def loss(self, batch, limit, sizes):
        sizes.append(len(batch[0]))
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        if len(batch[0]) > limit:
            raise torch.OutOfMemoryError
        return loss

    def training_step(self, batch, batch_idx):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        loss = self.loss(batch, self.limit, self.sizes)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch, self.val_limit, self.val_sizes))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class Net(Steps, pl.LightningModule):
    pass


class OwnLoaders(Net):
    def __init__(self, batch_size=10, **arguments):
        super().__init__(**arguments)
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(self.batch_size, shuffle=True)

    def val_dataloader(self):
        return loader(self.batch_size)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 10):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(self.hparams.batch_size, shuffle=True)


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.OneCycleLR(optimizer, self.lr, self.total_steps())
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def total_steps(self):
        return self.trainer.estimated_stepping_batches


class Manual(Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()[batch_idx % 2]
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), self.lr, momentum=0.9) for index in (0, -1)]


def passed(size):
    return loader(size, shuffle=True), loader(size)


EXACT = {"min_steps_per_epoch": 1, "warmup_steps": 0, "max_lr_factor": None, "margin": 0, "tolerance": 0}


def sizer(size=40, **options):
    return BatchFit(**EXACT | {"objective": "memory", "max_batch_size": size, "verbose": False} | options)


def trainer(*callbacks, namespace=pl, **arguments):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"max_epochs": 2, "accelerator": "cpu", "default_root_dir": os.getcwd(), "num_sanity_val_steps": 0}
    return namespace.Trainer(callbacks=list(callbacks), **off | defaults | arguments)


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **{"rtol": 0, "atol": 0} | tolerance)
