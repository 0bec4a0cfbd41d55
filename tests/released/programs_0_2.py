"""Accumulated runs that release 0.2.0 was stopped in, one for each trainer.

`files/0.2.0/` holds what they left behind. It was written, with commit a08c87c first on the path, by
`python -m tests.released.programs_0_2`. Never write it again with a later commit.
"""

import json
import os
import shutil

import keras
import lightning.pytorch as pl
import torch
import transformers

import batchfit
import batchfit.keras
import batchfit.lightning
import batchfit.transformers
from tests.released import programs
from tests.released.programs import X, Y, keras_model

FILES = programs.FILES / "0.2.0"
#: Each batch of 20 rows became four accumulation steps.
KEPT = {"effective_batch_size": "keep", "max_batch_size": 5, "verbose": False}
#: The batch grew from 20 rows to 2 x 20, under a scheduler that counts the user's own steps.
GROWN = {"effective_batch_size": 40, "max_batch_size": 20, "warmup_steps": 0, "verbose": False}


class Module(programs.Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), "interval": "step"}]


def fit_lightning(*callbacks, checkpoint=None):
    """Every batch holds the same rows, since Lightning resumes an epoch at its first."""
    rows = torch.utils.data.TensorDataset(*(torch.tensor(column[::10]).repeat(10, 1) for column in (X, Y)))
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(callbacks=list(callbacks), max_epochs=2, accelerator="cpu", **off)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(rows, 20), ckpt_path=checkpoint)
    return module


class SaveAfterThreeUpdates(pl.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3 and self.path:
            trainer.save_checkpoint(self.path)
            self.path = None


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}


def hugging_face_trainer():
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "output_dir": "run", "save_steps": 3}
    args = transformers.TrainingArguments(
        per_device_train_batch_size=20, num_train_epochs=2, learning_rate=0.01, **quiet
    )
    rows = [{"x": torch.tensor(x), "labels": torch.tensor(y)} for x, y in zip(X, Y, strict=True)]
    return transformers.Trainer(Regression(), args, train_dataset=rows)


def fit_keras(model, *callbacks, **arguments):
    model.fit(X, Y, 20, shuffle=False, callbacks=list(callbacks), verbose=0, **arguments)
    return model


def write_files():
    FILES.mkdir()
    os.chdir(FILES)
    (FILES / "names.json").write_text(json.dumps(programs.public_names()) + "\n")

    fit_lightning(batchfit.lightning.BatchFit(**KEPT), SaveAfterThreeUpdates("kept.ckpt"))
    grown = fit_lightning(batchfit.lightning.BatchFit(**GROWN), SaveAfterThreeUpdates("grown.ckpt"))
    torch.save(grown.state_dict(), "grown_at_the_end.pt")

    batchfit.transformers.attach(trainer := hugging_face_trainer(), **KEPT)
    trainer.train()
    shutil.move("run/checkpoint-3", "checkpoint-3")
    shutil.rmtree("run")

    fit_keras(keras_model(), batchfit.keras.BatchFit(**KEPT), keras.callbacks.ModelCheckpoint("kept.keras"))
    print("written by", batchfit.__file__)


if __name__ == "__main__":
    write_files()
