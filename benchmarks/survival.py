"""Does the answer last? Seeded jobs, each under a cap, each trained for a whole epoch with validation."""

import argparse
import concurrent.futures
import dataclasses
import random

import numpy as np

import batchfit
from benchmarks import harness

KINDS = ("dense", "convolutional", "recurrent", "attention", "pairwise")
FRAMEWORKS = ("torch", "Lightning", "Keras")
FEATURES = 8
LIGHTNING_MODES = {"its default, `power`": {}, "`binsearch`": {"mode": "binsearch", "max_trials": 14}}


@dataclasses.dataclass(frozen=True)
class Job:
    seed: int
    framework: str
    kind: str
    optimizer: str
    width: int
    length: int
    ragged: bool
    heavy_validation: bool
    cap: int

    @classmethod
    def number(cls, seed):
        rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
        shape = (rng.choice([96, 128, 192]), 4 if kind == "pairwise" else rng.choice([48, 64, 96]))
        traits = (rng.random() < 0.5, rng.random() < 0.4, rng.randrange(100, 200))
        return cls(seed, FRAMEWORKS[seed % 3], kind, rng.choice(["SGD", "Adam", "AdamW", "RMSprop"]), *shape, *traits)

    @property
    def environment(self):
        return {"OMP_NUM_THREADS": "1"} | (harness.tensorflow_cap(self.cap) if self.framework == "Keras" else {})

    def lengths(self, validation=False):
        """Ragged training rows are short, but for three that may be anywhere."""
        rng, count = np.random.default_rng(self.seed), 12_000 if self.kind == "pairwise" else 3000
        if validation:
            return np.full(count // 5, self.length * (6 if self.heavy_validation else 1))
        lengths = rng.integers(1, self.length // 3 + 2, count) if self.ragged else np.full(count, self.length)
        lengths[rng.choice(count, 3)] = self.length
        return lengths


def torch_parts(job):
    import lightning.pytorch as pl
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    torch.set_num_threads(1)
    torch.manual_seed(job.seed)
    width = job.width

    def loader(lengths, size):
        row = torch.randn(int(max(lengths)), FEATURES)
        return DataLoader(
            [row[:each] for each in lengths], size, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True)
        )

    class Model(pl.LightningModule):
        batch_size = 8

        def __init__(self):
            super().__init__()
            self.first = nn.Linear(FEATURES, width)
            self.body = {
                "convolutional": lambda: nn.Sequential(
                    nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()
                ),
                "recurrent": lambda: nn.GRU(width, width // 2, batch_first=True),
                "attention": lambda: nn.TransformerEncoderLayer(width, 4, width, batch_first=True),
            }.get(job.kind, lambda: nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, 8)))()

        def training_step(self, x, batch_idx=0):
            hidden = self.first(x)
            hidden = self.body(hidden.mT if job.kind == "convolutional" else hidden)
            pooled = (hidden[0] if job.kind == "recurrent" else hidden).mean(1)
            return (pooled @ pooled.T).logsumexp(1).mean() if job.kind == "pairwise" else pooled.square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return getattr(torch.optim, job.optimizer)(
                self.parameters(), 1e-4, **{"momentum": 0.9} if job.optimizer == "SGD" else {}
            )

    def loop(model, optimizer, training, validation=()):
        for batch in training:
            loss = model.train().training_step(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            for batch in validation:
                model.eval().validation_step(batch)

    harness.quiet_trainer().fit(Model(), loader([job.length] * 4, 2), loader([job.length] * 2, 2))
    return Model(), loader, loop


def keras_parts(job):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(job.seed)
    layers, width = keras.layers, job.width
    hidden = layers.Dense(width)(inputs := keras.Input((None, FEATURES)))
    if job.kind == "convolutional":
        hidden = layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(width, 3, padding="same")(hidden)))
    elif job.kind == "recurrent":
        hidden = layers.GRU(width // 2, return_sequences=True)(hidden)
    elif job.kind == "attention":
        hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(4, width // 4)(hidden, hidden))
    else:
        hidden = layers.Dense(8)(layers.Dense(2 * width, "gelu")(hidden))
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(hidden))

    def loss(_, pooled):
        if job.kind == "pairwise":
            return tf.reduce_logsumexp(tf.matmul(pooled, pooled, transpose_b=True), 1)
        return tf.reduce_mean(pooled**2, 1)

    model.compile(getattr(keras.optimizers, job.optimizer)(1e-4), loss)

    def pipeline(lengths, size):
        rows = tf.data.Dataset.from_tensor_slices(lengths).map(lambda length: (tf.ones((length, FEATURES)), 0.0))
        return rows.padded_batch(size)

    return model, pipeline


def three_steps_on_the_longest_rows(job, size):
    lengths = [job.length] * 3 * size
    if job.framework == "Keras":
        model, pipeline = keras_parts(job)
        # Each trace orders the ops anew, and a size that only a lucky order fits does not fit.
        for _ in range(8 if job.kind in ("recurrent", "attention") else 1):
            model.make_train_function(force=True)
            model.fit(pipeline(lengths, size), verbose=0)
        return
    model, loader, loop = torch_parts(job)
    training = loader(lengths, size)
    harness.cap_process(job.cap)
    if job.framework == "Lightning":
        harness.quiet_trainer().fit(model, training)
    else:
        loop(model, model.configure_optimizers(), training)


def epoch_with_batchfit(job):
    options = {"objective": "memory", "min_steps_per_epoch": 1, "verbose": False}
    if job.framework == "Keras":
        from batchfit.keras import BatchFit

        (model, pipeline), callback = keras_parts(job), BatchFit(**options)
        model.fit(
            pipeline(job.lengths(), 8), validation_data=pipeline(job.lengths(True), 8), callbacks=[callback], verbose=0
        )
        return callback.result
    model, loader, loop = torch_parts(job)
    training, validation = loader(job.lengths(), 8), loader(job.lengths(True), 8)
    harness.cap_process(job.cap)
    if job.framework == "Lightning":
        from batchfit.lightning import BatchFit

        harness.quiet_trainer(callback := BatchFit(**options)).fit(model, training, validation)
        return callback.result
    import torch

    optimizer, plain = model.configure_optimizers(), torch.nn.ModuleList([model])
    result = batchfit.find_max_batch(
        plain,
        training,
        val_data=validation,
        optimizer=optimizer,
        compute_loss=lambda _, x: model.training_step(x),
        **options,
    )
    loop(model, optimizer, batchfit.rebatch(training, result), batchfit.rebatch(validation, result.val_batch_size))
    return result


def epoch_with_lightnings_finder(job, options):
    from lightning.pytorch.tuner import Tuner

    model, loader, _ = torch_parts(job)
    training, validation = job.lengths(), job.lengths(True)
    type(model).train_dataloader = lambda self: loader(training, self.batch_size)
    type(model).val_dataloader = lambda self: loader(validation, self.batch_size)
    harness.cap_process(job.cap)
    Tuner(trainer := harness.quiet_trainer()).scale_batch_size(model, **options)
    trainer.fit(model)


def judge(job):
    traits = ", ".join([job.optimizer, *["ragged"] * job.ragged, *["heavy validation"] * job.heavy_validation])
    modes = LIGHTNING_MODES if job.framework == "Lightning" else {}
    theirs = {
        name: harness.completes(epoch_with_lightnings_finder, job, options, **job.environment)
        for name, options in modes.items()
    }
    outcome = "; ".join(f"{name}: {'survived' if survived else 'died'}" for name, survived in theirs.items())
    row = [job.seed, job.framework, f"{job.kind}, {traits}"]
    try:
        result = harness.isolated(epoch_with_batchfit, job, **job.environment)
    except Exception as error:
        harness.print_row(*row, f"DIED: {error!r:.200}", "", "", "", outcome)
        return None, theirs
    limit = harness.true_limit(
        lambda size: harness.completes(three_steps_on_the_longest_rows, job, size, **job.environment),
        0.035,
    )
    share = result.batch_size / limit
    harness.print_row(*row, result.batch_size, result.val_batch_size, limit, f"{share:.0%}", outcome)
    return share, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=harness.FIRST_SEED)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--workers", type=int, default=2)
    arguments, _ = parser.parse_known_args()  # `make bench-survival` passes the same to the hostile jobs
    harness.print_machine()
    harness.print_header(
        "job", "framework", "model", "answer", "validation", "true limit", "share", "Lightning's finder"
    )
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.jobs)
    jobs = [each for each in map(Job.number, seeds) if each.framework in arguments.frameworks]
    with concurrent.futures.ThreadPoolExecutor(arguments.workers) as pool:
        ours, theirs = zip(*pool.map(judge, jobs), strict=True)
    shares = [each for each in ours if each]
    print(f"\nbatchfit: {len(shares)} of {len(ours)} survived, at {min(shares):.0%} to {max(shares):.0%} of the limit")
    for name in LIGHTNING_MODES:
        survived = [by_mode[name] for by_mode in theirs if by_mode]
        print(f"Lightning's finder, {name}: {sum(survived)} of {len(survived)} survived")
    raise SystemExit(len(shares) < len(ours) or min(shares) < 0.8)


if __name__ == "__main__":
    main()
