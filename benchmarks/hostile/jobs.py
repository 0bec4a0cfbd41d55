"""The jobs, whatever trains them. Trouble comes by epoch, so it is the same at every batch size."""

import dataclasses
import importlib
import random

import numpy as np

from benchmarks import harness

TROUBLES = ("thawing", "a later stage", "random scales", "rare huge rows", "a neighbour")
WAYS = ("Lightning", "torch loop", "Lightning", "Keras on torch", "torch loop", "Keras on TensorFlow")
FEATURES, OWN_SIZE, ROWS, EPOCHS = 8, 32, 512, 6
#: The share of the memory that the neighbour holds, and the epochs in which it does.
NEIGHBOURS_SHARE, NEIGHBOURS_EPOCHS = 2 / 3, (1, 3)


@dataclasses.dataclass(frozen=True)
class Job:
    seed: int
    way: str
    trouble: str
    width: int
    length: int
    depth: int
    cap: int

    @classmethod
    def number(cls, index, first_seed):
        rng = random.Random(seed := first_seed + index)
        width, length, depth = rng.choice([96, 128]), rng.choice([192, 256, 320]), rng.choice([4, 5, 6])
        # The user's own batch keeps about this many MiB for its backward pass, once every layer trains.
        kept = OWN_SIZE * length * width * 4 * (depth + 2) / (1 << 20)
        trouble = TROUBLES[index % len(TROUBLES)]
        cap = 12 + kept * rng.uniform(*{"thawing": (0.4, 0.5)}.get(trouble, (1.1, 1.4)))
        return cls(seed, WAYS[index % len(WAYS)], trouble, width, length, depth, round(cap))

    @property
    def environment(self):
        backend = harness.tensorflow_cap(self.cap) if "TensorFlow" in self.way else {"KERAS_BACKEND": "torch"}
        return {"OMP_NUM_THREADS": "1", **backend}

    def run(self, name, *arguments):
        """In a process of its own, which imports only this job's framework."""
        module = importlib.import_module(f"benchmarks.hostile.in_{'keras' if 'Keras' in self.way else 'torch'}")
        return getattr(module, name)(self, *arguments)

    def body_trains(self, epoch):
        return self.trouble != "thawing" or epoch >= 2

    def passes(self, epoch):
        """How often a step goes through the body."""
        return 3 if self.trouble == "a later stage" and epoch >= 3 else 1

    def neighbours_bytes(self, epoch):
        is_there = self.trouble == "a neighbour" and epoch in NEIGHBOURS_EPOCHS
        return int(NEIGHBOURS_SHARE * self.cap * (1 << 20)) * is_there

    def batch(self, epoch, rows):
        """The inputs, and for each row a number that no other row of any epoch has."""
        rows, length = np.asarray(rows), self.length + rows[0] // len(rows) % 2
        if epoch and self.trouble == "random scales":
            length *= random.Random(f"{self.seed} {epoch} {rows[0] // 128}").choice([1, 1, 2, 3])
        if epoch and self.trouble == "rare huge rows":
            huge = np.random.default_rng([self.seed, epoch]).choice(ROWS, 3)
            length *= 6 if np.isin(rows, huge).any() else 1
        return np.full((len(rows), length, FEATURES), 0.1, "float32"), (epoch * ROWS + rows).astype("int32")


@dataclasses.dataclass(frozen=True)
class Outcome:
    #: From the first batch to the last, so without any search.
    seconds: float
    trained_every_row: bool
    size: int
    errors: int = 0
