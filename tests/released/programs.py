"""Programs that were run on release 0.1.0, and a description of its public names.

`files/` holds what they left behind. It was written, with commit d9789de first on the path, by
`python -m tests.released.programs`. Never write it again with a later commit.
"""

import dataclasses
import importlib
import inspect
import json
import os
import pickle
from pathlib import Path

import keras
import lightning.pytorch as pl
import numpy as np
import torch

import batchfit
import batchfit.keras
import batchfit.lightning

FILES = Path(__file__).parent / "files"
PUBLIC_MODULES = ("batchfit", "batchfit.keras", "batchfit.keras_tuner", "batchfit.lightning")
X = np.linspace(0, 1, 800, dtype="float32").reshape(200, 4)
Y = X.sum(1, keepdims=True)
#: The runs grow from 10 rows to 20 x 2, and are interrupted after 5 of their 8 updates of warm-up.
OPTIONS = {"max_batch_size": 20, "effective_batch_size": 40, "warmup_steps": 8, "verbose": False}


def describe_parameters(function):
    return [
        [parameter.name, parameter.kind.name, "" if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if not isinstance(value, type):
        return {"calls": {"": describe_parameters(value)}}
    own_classes = [kind for kind in value.__mro__ if kind.__module__.startswith("batchfit")]
    names = sorted({name for kind in own_classes for name in vars(kind) if name == "__init__" or name[0] != "_"})
    methods = [name for name in names if inspect.isroutine(getattr(value, name))]
    return {
        "calls": {name: describe_parameters(getattr(value, name)) for name in methods},
        "fields": [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else [],
        "properties": [name for name in names if isinstance(getattr(value, name), property)],
        "bases": [kind.__name__ for kind in value.__mro__ if kind.__module__ == "builtins" or is_exported(kind)],
    }


def is_exported(kind):
    return kind.__name__ in batchfit.__all__


def public_names():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    names = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {name: describe(value) for name, value in (names | {"the watcher": type(batchfit.watch())}).items()}


def loader():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 10)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.sizes, self.rates = [], []

    def training_step(self, batch, batch_idx):
        self.sizes.append(len(batch[0]))
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def lightning_trainer(callback, epochs):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(callbacks=[callback], max_epochs=epochs, accelerator="cpu", **off)


def keras_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt


def write_files():
    os.chdir(FILES)
    Path("names.json").write_text(json.dumps(public_names()) + "\n")

    layer = torch.nn.Linear(4, 1)
    step = {"optimizer": torch.optim.SGD(layer.parameters(), 0.01), "loss_fn": torch.nn.MSELoss()}
    result = batchfit.find_max_batch(layer, loader(), val_data=loader(), max_batch_size=40, **step)
    Path("result.json").write_text(json.dumps(result.to_dict()) + "\n")
    Path("result.pickle").write_bytes(pickle.dumps(result))
    Path("trials.pickle").write_bytes(pickle.dumps(result.trials))
    Path("report.pickle").write_bytes(pickle.dumps(batchfit.explain(layer, loader(), batch_size=40, **step)))

    trainer = lightning_trainer(batchfit.lightning.BatchFit(**OPTIONS), epochs=1)
    trainer.fit(Module(), loader())
    trainer.save_checkpoint("lightning.ckpt")

    savers = [keras.callbacks.ModelCheckpoint("model.keras"), keras.callbacks.BackupAndRestore("backup")]
    try:
        keras_model().fit(X, Y, 10, epochs=2, callbacks=[batchfit.keras.BatchFit(**OPTIONS), *savers, Crash()])
    except KeyboardInterrupt:
        print("written by", batchfit.__file__)


if __name__ == "__main__":
    write_files()
