"""Six SGD updates of 32 rows under each trainer, with batchfit's default options or without it, inside a budget."""

import dataclasses
import math
import os
from unittest import mock

import lightning.pytorch as pl
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

import batchfit
from batchfit.lightning import BatchFit
from batchfit.transformers import attach
from tests.lightning.modules import trainer as lightning_trainer
from tools.rig import losses
from tools.rig.failing import Budget
from tools.rig.losses import seed

ROWS, UPDATES, RATE = 32, 6, 0.05


@dataclasses.dataclass
class Job:
    loss: object
    make_model: object = losses.Model
    rows: list = dataclasses.field(default_factory=lambda: losses.rows_of(ROWS * UPDATES))
    size: int = ROWS
    accumulation: int = 1
    collate: object = default_collate
    options: dict = dataclasses.field(default_factory=dict)
    device: str = "cpu"


@dataclasses.dataclass
class Outcome:
    model: torch.nn.Module
    budget: Budget
    result: object = None
    recoveries: list = dataclasses.field(default_factory=list)


def in_a_loop(job, model, before_update, has_batchfit):
    optimizer, guard = torch.optim.SGD(model.parameters(), RATE), batchfit.Guard(model, job.loss, **job.options)
    seed()
    for index, batch in enumerate(DataLoader(job.rows, job.size, collate_fn=job.collate)):
        before_update(index // job.accumulation)
        batch = {name: column.to(job.device) for name, column in batch.items()}
        if has_batchfit:
            guard.backward(batch, 1 / job.accumulation)
        else:
            (job.loss(model, batch) / job.accumulation).backward()
        if (index + 1) % job.accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return None, guard.recoveries


def under_lightning(job, model, before_update, has_batchfit):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return job.loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    (module := Module()).model = model
    callback = BatchFit(effective_batch_size="keep", **job.options)
    counter = pl.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: before_update(trainer.global_step))
    callbacks = [counter, callback] if has_batchfit else [counter]
    settings = {"accumulate_grad_batches": job.accumulation, "accelerator": job.device, "devices": 1}
    trainer = lightning_trainer(*callbacks, max_epochs=1, **settings)
    seed()
    trainer.fit(module, DataLoader(job.rows, job.size, collate_fn=job.collate))
    return callback.result, callback.recoveries


def under_the_trainer(job, model, before_update, has_batchfit):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return job.loss(model, inputs)

        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(job.rows)

    class Counter(transformers.TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            before_update(state.global_step)

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "output_dir": "run"}
    recipe = {"optim": "sgd", "learning_rate": RATE, "num_train_epochs": 1, "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": job.size, "gradient_accumulation_steps": job.accumulation}
    with mock.patch.dict(os.environ):
        args = transformers.TrainingArguments(
            remove_unused_columns=False, use_cpu=job.device == "cpu", **quiet, **recipe, **sizes
        )
        trainer = Trainer(model, args, job.collate, job.rows, callbacks=[Counter()])
        trainer.remove_callback(transformers.PrinterCallback)
        finder = attach(trainer, **job.options) if has_batchfit else None
        seed()
        trainer.train()
    return (finder.result, finder.recoveries) if finder else (None, [])


TRAINERS = {"Guard": in_a_loop, "Lightning": under_lightning, "Trainer": under_the_trainer}


def run(trainer, job, limit=None, first_short_update=0):
    """Without a `limit` it is the own run. The search has room if the shortage comes later."""
    model, budget = job.make_model().double(), Budget(limit if limit and not first_short_update else math.inf)

    def before_update(update):
        model.updates = update
        budget.limit = limit if limit and update >= first_short_update else math.inf

    with budget:
        return Outcome(model, budget, *TRAINERS[trainer](job, model, before_update, limit is not None))


def distance(ours, own, job):
    """Relative to the own run's change, in the weights and in the buffers."""
    start, found, expected = (
        torch.cat([value.flatten().double().cpu() for value in model.state_dict().values()])
        for model in (job.make_model().double(), ours.model, own.model)
    )
    return float((found - expected).norm() / (expected - start).norm())


def assert_own_update(trainer, job, share=0.45, first_short_update=0):
    own = run(trainer, job)
    ours = run(trainer, job, share * own.budget.peak, first_short_update)
    assert ours.budget.errors
    assert distance(ours, own, job) < 1e-10
    return ours


def is_recomputed(outcome):
    ways = {recovery.way for recovery in outcome.recoveries}
    return "recomputed" in ways or bool(outcome.result and outcome.result.recomputed)
