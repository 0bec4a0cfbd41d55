"""A job as a LightningModule, on a real card or a simulated one."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from tools.rig.jobs import loss_of

ROWS = 1_000_000


class JobModule(pl.LightningModule):
    def __init__(self, job, device="meta", batch_size=2):
        super().__init__()
        self.job, self.network, self.batch_size = job, job.model(device), batch_size

    def train_dataloader(self):
        # Only the rows' numbers are loaded, so that the host's speed and memory play no part.
        return DataLoader(range(ROWS), self.batch_size)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return self.job.batch(len(batch), device)

    def training_step(self, batch, batch_idx):
        return loss_of(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.job.optimizer(self.network)


class OnMeta(SingleDeviceStrategy):
    def __init__(self):
        super().__init__("meta")

    def setup_environment(self):
        """The CPU accelerator would refuse another device."""

    def reduce(self, tensor, *args, **kwargs):
        """Lightning sums the loader's length over the ranks, to see that it is not empty."""
        return torch.ones(()) if tensor.is_meta else tensor

    def teardown(self):
        """Lightning would move the model to the CPU, and `meta` has no values to move."""


def trainer_on(device, **arguments):
    place = {"accelerator": "cpu", "strategy": OnMeta()} if device == "meta" else {"accelerator": device, "devices": 1}
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(**place, **off, **arguments)


def lightnings_answer(job, mode, device="meta"):
    return Tuner(trainer_on(device, max_epochs=1)).scale_batch_size(JobModule(job, device), mode=mode)
