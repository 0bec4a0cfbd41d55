"""LightningModules for the jobs on several ranks."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.end_to_end.jobs.ranks import common
from tests.lightning.modules import trainer


class Module(pl.LightningModule):
    def __init__(self, gate=None, has_unused=False):
        super().__init__()
        self.net, self.sizes, self.val_sizes = common.Network(gate, has_unused), [], []

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        self.sizes.append(len(batch[0]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), on_step=True, sync_dist=True)
        self.val_sizes.append(len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Sharded(Module):
    """As most are written, it would fail if it were configured twice."""

    def configure_model(self):
        for part in (self.net.first, self.net.second, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def loaders(size, val_size=None):
    """Lightning deals their rows out."""
    return DataLoader(common.rows(), size, shuffle=True), DataLoader(common.rows(96), val_size or size)


def fit(module, strategy, data, *callbacks, ckpt_path=None, **settings):
    fitted = trainer(*callbacks, strategy=strategy, devices=common.WORLD, **settings)
    fitted.fit(module, *data, ckpt_path=ckpt_path)
    return fitted
