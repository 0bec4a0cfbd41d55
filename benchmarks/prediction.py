"""How near is `explain()`'s peak to the measured one, at 16 times the largest size that it tried?"""

import numpy as np

import batchfit
from benchmarks import harness

ARCHITECTURES = ("MLP", "CNN with BatchNorm", "LSTM", "transformer", "pairwise loss")
TRACES = 5


def torch_case(name):
    import torch
    from torch import nn

    model, shape = {
        "MLP": (nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()), (64,)),
        "CNN with BatchNorm": (
            nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)),
            (3, 32, 32),
        ),
        "LSTM": (nn.LSTM(16, 64, batch_first=True), (32, 16)),
        "transformer": (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), (32, 64)),
        "pairwise loss": (nn.Linear(64, 16), (64,)),
    }[name]

    def loss(model, x):
        output = model(x)[0] if name == "LSTM" else model(x)
        return (output @ output.T).logsumexp(1).mean() if name == "pairwise loss" else output.square().mean()

    return model, {"sample": torch.randn(2, *shape), "compute_loss": loss}


def keras_case(name):
    import keras
    from keras import layers, ops

    def attention(x):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        return layers.Dense(64)(layers.Dense(128, "relu")(x))

    convolutions = [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU(), layers.Conv2D(16, 3)]
    body, shape = {
        "MLP": (keras.Sequential([layers.Dense(512, "relu"), layers.Dense(512, "relu")]), (64,)),
        "CNN with BatchNorm": (keras.Sequential(convolutions), (32, 32, 3)),
        "LSTM": (layers.LSTM(64, return_sequences=True), (32, 16)),
        "transformer": (attention, (32, 64)),
        "pairwise loss": (layers.Dense(16), (64,)),
    }[name]
    model = keras.Model(inputs := keras.Input(shape), body(inputs))
    pairwise = name == "pairwise loss"
    model.compile("adam", lambda _, y: ops.logsumexp(y @ ops.transpose(y), 1) if pairwise else ops.mean(y**2))
    return model, {"sample": (np.ones((2, *shape), "float32"), np.ones(2, "float32"))}


def predict(case, name):
    model, inputs = case(name)
    report = batchfit.explain(model, batch_size=2, **inputs)
    size = 16 * max(report.sizes_tried)
    return max(report.sizes_tried), size, np.interp(size, *np.array(report.curve, float).T)


def peaks_in_torch(name, size):
    """A plain loop, and the sum of the allocations that torch's profiler lists. It is the same every time."""
    import torch

    with torch.profiler.profile(profile_memory=True) as profile:
        model, inputs = torch_case(name)
        optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(size, *inputs["sample"].shape[1:])
        for _ in range(2):
            loss = inputs["compute_loss"](model, x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()]


def peaks_in_tensorflow(name, size):
    """Keras's own step, and the peak that TensorFlow's allocator reports."""
    import tensorflow as tf

    (model, inputs), peaks = keras_case(name), []
    # Each trace orders independent ops anew, which moves the peak by whole tensors.
    for _ in range(TRACES):
        model.make_train_function(force=True)
        # From the second size on, the step is traced with the batch axis left open, as in a usual `fit`.
        for rows in (2, 3, size):
            tf.config.experimental.reset_memory_stats("CPU:0")
            model.train_on_batch(*(tf.ones((rows, *array.shape[1:])) for array in inputs["sample"]))
        peaks.append(tf.config.experimental.get_memory_info("CPU:0")["peak"])
    return peaks


if __name__ == "__main__":
    harness.print_machine()
    harness.print_header("framework", "model", "largest tried", "batch", "predicted MiB", "measured MiB", "error")
    in_a_large_pool = harness.tensorflow_cap(16_000) | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    for framework, case, measure, environment in (
        ("torch", torch_case, peaks_in_torch, {}),
        ("Keras on TensorFlow", keras_case, peaks_in_tensorflow, in_a_large_pool),
    ):
        for name in ARCHITECTURES:
            tried, size, predicted = harness.isolated(predict, case, name, **environment)
            peaks = harness.isolated(measure, name, size, **environment)
            forecast, least, median, most = (each / 2**20 for each in (predicted, *np.percentile(peaks, (0, 50, 100))))
            measured = f"{median:,.1f}" + f" ({least:,.1f} to {most:,.1f})" * bool(most > 1.01 * least)
            error = f"{forecast / median - 1:+.1%}"
            harness.print_row(framework, name, f"{tried:,}", f"{size:,}", f"{forecast:,.1f}", measured, error)
