"""The jobs under Lightning and in a hand-written loop. A row has trained if its entry in `tally` has moved."""

import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import batchfit
from batchfit.lightning import BatchFit
from benchmarks import harness
from benchmarks.hostile.jobs import EPOCHS, FEATURES, OWN_SIZE, ROWS, Outcome


class Network(nn.Module):
    def __init__(self, job):
        super().__init__()
        widths = [FEATURES, *[job.width] * job.depth]
        self.body = nn.Sequential(*(part for width in widths[:-1] for part in (nn.Linear(width, job.width), nn.Tanh())))
        self.head, self.tally = nn.Linear(job.width, 1), nn.Parameter(torch.zeros(EPOCHS * ROWS))
        self.job = job
        self.start_epoch(0)

    def start_epoch(self, epoch):
        self.epoch = epoch
        self.body.requires_grad_(self.job.body_trains(epoch))
        self.neighbour = torch.empty(self.job.neighbours_bytes(epoch), dtype=torch.uint8)

    def forward(self, batch):
        scores = sum(self.head(self.body(batch[0] + turn)) for turn in range(self.job.passes(self.epoch)))
        return (scores.square().mean((1, 2)) + self.tally[batch[1]]).mean()

    def loader(self, size):
        def collate(rows):
            return tuple(map(torch.from_numpy, self.job.batch(self.epoch, rows)))

        return DataLoader(range(ROWS), size, collate_fn=collate)

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 1e-4)

    def outcome(self, started, size, recoveries=()):
        return Outcome(time.perf_counter() - started, bool(self.tally.ne(0).all()), size, len(recoveries))


class Module(pl.LightningModule):
    def __init__(self, job, batch_size):
        super().__init__()
        self.network, self.batch_size = Network(job), batch_size

    def on_train_start(self):
        self.started = time.perf_counter()

    def on_train_epoch_start(self):
        self.network.start_epoch(self.current_epoch)

    def training_step(self, batch):
        return self.network(batch)

    def train_dataloader(self):
        return self.network.loader(self.batch_size)

    def configure_optimizers(self):
        return self.network.optimizer()


def _under_the_cap(job):
    torch.set_num_threads(1)
    harness.quiet_trainer(limit_train_batches=2).fit(Module(job, 2))  # loads what is lazy
    harness.cap_process(job.cap)


def _loop(network, size, backward):
    optimizer = network.optimizer()
    for epoch in range(EPOCHS):
        network.start_epoch(epoch)
        for batch in network.loader(size):
            backward(batch)
            optimizer.step()
            optimizer.zero_grad()


def at_a_fixed_size(job, size):
    _under_the_cap(job)
    if job.way == "Lightning":
        harness.quiet_trainer(max_epochs=EPOCHS).fit(module := Module(job, size))
        return module.network.outcome(module.started, size)
    network, started = Network(job), time.perf_counter()
    _loop(network, size, lambda batch: network(batch).backward())
    return network.outcome(started, size)


def with_batchfit(job):
    _under_the_cap(job)
    if job.way == "Lightning":
        harness.quiet_trainer(callback := BatchFit(verbose=False), max_epochs=EPOCHS).fit(
            module := Module(job, OWN_SIZE)
        )
        return module.network.outcome(module.started, callback.result.batch_size, callback.recoveries)
    network = Network(job)
    step = {"compute_loss": Network.__call__, "optimizer": network.optimizer()}
    size = batchfit.find_max_batch(network, network.loader(OWN_SIZE), **step, verbose=False).batch_size
    guard, started = batchfit.Guard(network, Network.__call__), time.perf_counter()
    _loop(network, size, guard.backward)
    return network.outcome(started, size, guard.recoveries)


def with_the_peer(job):
    """Lightning's finder, or accelerate's decorator, each with its defaults."""
    from accelerate.utils import find_executable_batch_size
    from lightning.pytorch.tuner import Tuner

    Tuner(harness.quiet_trainer()).scale_batch_size(Module(job, 2), max_trials=1)  # loads what is lazy
    find_executable_batch_size(lambda batch_size: None)()
    _under_the_cap(job)
    if job.way == "Lightning":
        Tuner(trainer := harness.quiet_trainer(max_epochs=EPOCHS)).scale_batch_size(module := Module(job, OWN_SIZE))
        trainer.fit(module)
        return module.network.outcome(module.started, module.batch_size)
    started = time.perf_counter()

    @find_executable_batch_size
    def train(batch_size):
        _loop(network := Network(job), batch_size, lambda batch: network(batch).backward())
        return network.outcome(started, batch_size)

    return train()
