"""The jobs under Keras. A row has trained if its entry in `tally` has moved."""

import time

import keras

from batchfit.keras import BatchFit
from benchmarks import harness
from benchmarks.hostile.jobs import EPOCHS, OWN_SIZE, ROWS, Outcome


class Network(keras.Model):
    def __init__(self, job):
        super().__init__()
        self.body = keras.Sequential([keras.layers.Dense(job.width, "tanh") for _ in range(job.depth)])
        self.head, self.tally = keras.layers.Dense(1), keras.layers.Embedding(EPOCHS * ROWS, 1, "zeros")
        self.body_trains, self.passes = job.body_trains(0), job.passes(0)

    def call(self, inputs):
        features = (self.body(inputs[0] + turn) for turn in range(self.passes))
        scores = sum(self.head(found if self.body_trains else keras.ops.stop_gradient(found)) for found in features)
        return keras.ops.mean(scores * scores, axis=1) + self.tally(inputs[1])


class Batches(keras.utils.PyDataset):
    def __init__(self, job, batch_size):
        super().__init__()
        self.job, self.batch_size, self.epochs = job, batch_size, [0]

    def __len__(self):
        return -(-ROWS // self.batch_size)

    def __getitem__(self, index):
        inputs = self.job.batch(self.epochs[0], range(ROWS)[index * self.batch_size : (index + 1) * self.batch_size])
        return inputs, inputs[0][:, 0, :1]


class Trouble(keras.callbacks.Callback):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def on_train_begin(self, logs=None):
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        job, model = self.data.job, self.model
        self.data.epochs[0] = epoch = min(epoch + 1, EPOCHS - 1)
        # In pieces, since the pool has no free block of that size.
        self.neighbour = [keras.ops.zeros((1 << 16,)) for _ in range(job.neighbours_bytes(epoch) >> 18)]
        if (model.body_trains, model.passes) != (stage := (job.body_trains(epoch), job.passes(epoch))):
            model.body_trains, model.passes = stage
            model.make_train_function(force=True)


def _fit(job, size, *callbacks, **arguments):
    model, data = Network(job), Batches(job, size)
    model(job.batch(0, range(2)))
    model.compile(keras.optimizers.Adam(1e-4), lambda _, losses: losses[:, 0], jit_compile=False)
    trouble = Trouble(data)
    model.fit(data, shuffle=False, verbose=0, callbacks=[*callbacks, trouble], **{"epochs": EPOCHS} | arguments)
    return time.perf_counter() - trouble.started, bool(model.tally.get_weights()[0].all())


def _under_the_cap(job):
    if keras.backend.backend() == "torch":
        import torch

        torch.set_num_threads(1)
        _fit(job, 2, epochs=1, steps_per_epoch=2)  # loads what is lazy
        harness.cap_process(job.cap)


def at_a_fixed_size(job, size):
    _under_the_cap(job)
    return Outcome(*_fit(job, size), size)


def with_batchfit(job):
    _under_the_cap(job)
    outcome = _fit(job, OWN_SIZE, callback := BatchFit(verbose=False))
    return Outcome(*outcome, callback.result.batch_size, len(callback.recoveries))
