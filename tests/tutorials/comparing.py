"""Runs a program with the added line and the default options, and then without it, with the summary typed in.

A program takes a `Script`, trains, and returns its weights. Equal weights show that both runs saw the same rows.
"""

import contextlib
import dataclasses
import re
import warnings

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import batchfit


@dataclasses.dataclass
class Script:
    """What differs between the two runs. A program writes `script.size(4)` and `script.rate(1e-3)` for its own."""

    has_batchfit: bool
    typed: batchfit.Result | None = None
    #: The callback, or what `attach` returned.
    added: object = None

    def size(self, own):
        return own * self.typed.effective_batch_size // self.typed.base_batch_size if self.typed else own

    def rate(self, own):
        return own * self.typed.lr_factor if self.typed else own

    def share_of_rate(self, update):
        """The warm-up that the summary announces."""
        found = self.typed and re.search(r"warms up over (\d+)", str(self.typed))
        progress = min(1, update / int(found[1])) if found else 1
        return 1 if progress == 1 else (1 + (self.typed.lr_factor - 1) * progress) / self.typed.lr_factor

    def lightning(self):
        from batchfit.lightning import BatchFit

        self.added = BatchFit() if self.has_batchfit else None
        return [self.added] if self.added else []

    def keras(self):
        import keras

        from batchfit.keras import BatchFit

        script = self

        class WarmUp(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                optimizers = (getattr(self.model, "optimizers", None) or {"": self.model.optimizer}).values()
                self.rates, self.updates = {one: float(one.learning_rate) for one in optimizers}, 0

            def on_train_batch_begin(self, batch, logs=None):
                if script.share_of_rate(self.updates - 1) < 1:
                    for optimizer, rate in self.rates.items():
                        optimizer.learning_rate = rate * script.share_of_rate(self.updates)
                self.updates += 1

        self.added = BatchFit() if self.has_batchfit else None
        return [self.added or WarmUp()]

    def train(self, trainer):
        from batchfit.transformers import attach

        self.added = attach(trainer) if self.has_batchfit else None
        trainer.train()
        return trainer.model


@contextlib.contextmanager
def torchs_warm_up(script):
    updates, whole = {}, {}

    def lower(optimizer, *_):
        whole[optimizer] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] *= script.share_of_rate(updates.setdefault(optimizer, 0))

    def lift(optimizer, *_):
        updates[optimizer] += 1
        for group, rate in zip(optimizer.param_groups, whole[optimizer], strict=True):
            group["lr"] = rate

    with contextlib.ExitStack() as hooks:
        if script.share_of_rate(0) < 1:
            hooks.enter_context(register_optimizer_step_pre_hook(lower))
            hooks.enter_context(register_optimizer_step_post_hook(lift))
        yield


def weights_of(model):
    if hasattr(model, "get_weights"):
        return model.get_weights()
    return [weight.detach().double().numpy() for weight in model.parameters() if weight.is_floating_point()]


def assert_is_the_summarys_run(program):
    with warnings.catch_warnings(action="error", category=batchfit.BatchFitWarning):
        torch.manual_seed(0)
        ours = weights_of(program(script := Script(has_batchfit=True)))
    result = script.added.result
    has_grown = result.effective_batch_size > result.base_batch_size
    assert has_grown == getattr(program, "grows", False), result
    with torchs_warm_up(plain := Script(False, result if has_grown else None)):
        torch.manual_seed(0)
        own = weights_of(program(plain))
    for weight, own_weight in zip(ours, own, strict=True):
        assert np.isfinite(weight).all()
        np.testing.assert_allclose(weight, own_weight, atol=2e-4 if has_grown else 2e-6)


def grows(program):
    program.grows = True
    return program


def programs_in(namespace):
    return [value for name, value in namespace.items() if name.startswith("with_")]
