"""batchfit beside other finders: the same model and cap, a fresh process for each. Uses a GPU if there is one."""

import argparse
import dataclasses
import tempfile
import time
from unittest import mock

import lightning.pytorch as pl
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

import batchfit
from batchfit._trial import meter
from benchmarks import harness

ON_CARD = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_CARD else "cpu"
#: MiB that training may take beyond a warmed-up process.
CAP = 8192 if ON_CARD else 300
ROWS = 1_000_000
#: Each search is run this often, and the one with the median time is reported.
RUNS = 3
REMEMBERED = "batchfit, remembered"
#: The sizes of the steps that were begun, and of those that ended. Global, so that no finder restores them.
begun, ended = [], []


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        halves = [(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(2)]
        self.body = nn.Sequential(*sum(halves, ())[:-1])

    def forward(self, x):
        return (x + self.body(x)).relu()


class Gpt(nn.Module):
    def __init__(self, words=4096, width=128, length=64):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return (self.body(self.words(x) + self.places, mask, is_causal=True) @ self.words.weight.T).flatten(0, 1)


def mlp():
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(512, 10)), torch.randn(512), torch.tensor(0)


def resnet():
    stages = [(nn.Conv2d(a, b, 3, stride, 1), Block(b)) for a, b, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2))]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return nn.Sequential(*sum(stages, ()), *head), torch.randn(3, 32, 32), torch.tensor(0)


MODELS = {"MLP": mlp, "ResNet": resnet, "GPT-2 style": lambda: (Gpt(), *[torch.randint(4096, (64,))] * 2)}


class Module(pl.LightningModule):
    def __init__(self, name, batch_size=2):
        super().__init__()
        self.net, *row = MODELS[name]()
        self.rows, self.batch_size = TensorDataset(*(each.expand(ROWS, *each.shape) for each in row)), batch_size

    def training_step(self, batch, batch_idx=0):
        begun.append(len(batch[0]))
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1].flatten())

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


def trainer(**arguments):
    return harness.quiet_trainer(accelerator=DEVICE, **arguments)


def capped(name, batch_size=2):
    trainer(max_steps=2).fit(Module(name))
    model = Module(name, batch_size)
    if ON_CARD:
        torch.cuda.set_per_process_memory_fraction((CAP << 20) / torch.cuda.get_device_properties(0).total_memory)
    else:
        harness.cap_process(CAP)
    begun.clear()
    register_optimizer_step_post_hook(lambda *_: ended.append(begun[-1]))
    return model


def train(name, size, steps):
    model = capped(name, size)
    trainer(max_steps=steps).fit(model)


def two_steps(model):
    optimizer = model.to(DEVICE).configure_optimizers()

    def run(batch_size):
        for _ in range(2):
            loss = model.training_step([each.contiguous().to(DEVICE) for each in model.rows[:batch_size]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return batch_size

    return run


def search(name, finder, start):
    """`start` is for the finders that only ever shrink."""
    import accelerate.utils
    import toma
    from lightning.pytorch.tuner import Tuner

    from batchfit import lightning

    model = capped(name)
    started = time.perf_counter()
    if finder == "batchfit":
        size = (tuner := lightning.Tuner(trainer())).scale_batch_size(model, verbose=False)
    elif finder == "accelerate":
        size = accelerate.utils.find_executable_batch_size(two_steps(model), start)()
    elif finder == "toma":
        size = toma.simple.batch(two_steps(model), start)
    else:
        size = Tuner(trainer()).scale_batch_size(model, mode=finder.split()[1], max_val=ROWS)
    seconds, errors = time.perf_counter() - started, len(begun) - len(ended)
    if finder == "batchfit":  # it also runs forward passes that make no update
        errors = sum(trial.outcome == "out of memory" for trial in tuner.result.trials)
    return Search(size, len(set(begun)), sum(begun), errors, seconds)


def keeping_a_batch_that_fits(name, size):
    """What the callback's search costs, in the run's own steps: by samples, and by time."""
    from batchfit.lightning import BatchFit

    class Clock(pl.Callback):
        def on_train_batch_start(self, *_):
            starts.append((time.perf_counter(), sum(begun)))

    def fit(*callbacks):
        starts.clear()
        begun.clear()
        started = time.perf_counter()
        harness.quiet_trainer(*callbacks, Clock(), accelerator=DEVICE, max_steps=8).fit(Module(name, size))
        return starts[0][0] - started, starts[0][1], (starts[-1][0] - starts[1][0]) / (len(starts) - 2)

    starts = []
    fit()  # loads what is lazy
    set_up, _, step = fit()
    with_search, samples, _ = fit(BatchFit(effective_batch_size="keep", verbose=False))
    return f"{samples / size:.1f} steps by samples, and {(with_search - set_up) / step:.1f} by time"


@dataclasses.dataclass
class Search:
    size: int
    sizes: int
    rows: int
    errors: int
    seconds: float


def keras_model():
    import keras
    import numpy as np

    blocks = [keras.layers.Conv1D(128, 3, padding="same", activation="relu") for _ in range(4)]
    model = keras.Sequential(
        [keras.Input((128, 4)), *blocks, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return model, np.ones((8192, 128, 4), "float32"), np.ones((8192, 1), "float32")


def keras_train(size, steps):
    model, x, y = keras_model()
    model.fit(x[: size * steps], y[: size * steps], batch_size=size, verbose=0)


def keras_search(finder):
    model, x, y = keras_model()
    started = time.perf_counter()
    if finder == "batchfit":
        # The result leaves out the steps that compare batches and op orders, so every step is counted as it runs.
        measure, tried = meter.measure, []

        def counted(device, *arguments):
            tried.append((rows := device.subject[1], 1, True))
            readings = measure(device, *arguments)
            tried[-1] = (rows, 1, False)
            return readings

        with mock.patch.object(meter, "measure", counted):
            size = batchfit.find_max_batch(model, (x, y), verbose=False).batch_size
    else:
        size, high, trying, tried = 0, None, 2, []
        while high is None or high - size > max(1, 0.02 * size):
            try:
                for _ in range(2):
                    model.train_on_batch(x[:trying], y[:trying])
                size = trying
            except Exception as error:
                if not batchfit.is_oom(error):
                    raise
                high = trying
            tried.append((trying, 1 if high == trying else 2, high == trying))
            trying = (size + high) // 2 if high else 2 * trying
    rows, errors = sum(each * steps for each, steps, _ in tried), sum(failed for *_, failed in tried)
    return Search(size, len({each[0] for each in tried}), rows, errors, time.perf_counter() - started)


def remembered(run_search):
    """The second of two searches, each in its own process, with one cache."""
    with tempfile.TemporaryDirectory() as cache:
        return [run_search("batchfit", None, BATCHFIT_CACHE=cache) for _ in range(2)][1]


def compare(model, finders, run_search, survives, baseline):
    limit = harness.true_limit(lambda size: survives(size, 2))
    finders, start = ["batchfit", REMEMBERED, *finders], 1 << (4 * limit).bit_length()
    finished = {finder: [] for finder in finders}
    for finder in finders * RUNS:
        try:
            finished[finder].append(remembered(run_search) if finder == REMEMBERED else run_search(finder, start))
        except Exception as error:  # the peers do not know oneDNN's way of running out of memory
            if "batchfit" in finder or not harness.ran_out_of_memory(error):
                raise
    medians = {
        finder: sorted(runs, key=lambda run: run.seconds)[len(runs) // 2] for finder, runs in finished.items() if runs
    }
    for finder in finders:
        deaths = RUNS - len(finished[finder])
        label = f"{finder}, which died in {deaths} of {RUNS} searches" if deaths else finder
        if finder not in medians:
            harness.print_row(model, label, *[""] * 6)
            continue
        found = medians[finder]
        work = (found.sizes, f"{found.rows / found.size:.1f}", found.errors)
        share = f" ({found.seconds / medians[baseline].seconds:.2f})" if baseline in medians else ""
        survived = "yes" if survives(found.size, 5) else "no"
        answer = f"{found.size:,} ({found.size / limit:.0%})"
        harness.print_row(model, label, answer, *work, f"{found.seconds:.1f}{share}", survived)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*MODELS, "Keras"], default=[*MODELS, *["Keras"] * (not ON_CARD)]
    )
    harness.print_machine(torch.cuda.get_device_name() if ON_CARD else None)
    harness.print_header(
        "model",
        "finder",
        "answer (of the true limit)",
        "sizes",
        "rows / answer",
        "errors",
        "seconds (of the baseline)",
        "survives",
    )
    for name in (names := parser.parse_args().models):
        if name == "Keras":
            cap = harness.tensorflow_cap(CAP)
            compare(
                "Keras CNN",
                ["double and bisect"],
                lambda finder, _, cap=cap, **cache: harness.isolated(keras_search, finder, **cap, **cache),
                lambda size, steps, cap=cap: harness.completes(keras_train, size, steps, **cap),
                "double and bisect",
            )
        else:
            compare(
                name,
                ["Lightning binsearch", "Lightning power", "accelerate", "toma"],
                lambda finder, start, name=name, **cache: harness.isolated(search, name, finder, start, **cache),
                lambda size, steps, name=name: harness.completes(train, name, size, steps),
                "Lightning binsearch",
            )
    for name in [name for name in names if name in MODELS]:
        cost = harness.isolated(keeping_a_batch_that_fits, name, 256)
        print(f"\n{name}, a batch of 256 that fits and is kept: the search costs {cost}")


if __name__ == "__main__":
    main()
