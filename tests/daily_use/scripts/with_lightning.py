import json
import sys

import lightning.pytorch as pl
import torch


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, x):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


devices = int(sys.argv[1]) if sys.argv[1:] else 1
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = pl.Trainer(accelerator="cpu", devices=devices, max_epochs=1, **quiet)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.rand(960, 4), 48))
print(f"TRAINED {json.dumps({'updates': trainer.global_step})}\n", end="")  # in one write, for ranks
trainer.strategy.barrier()
