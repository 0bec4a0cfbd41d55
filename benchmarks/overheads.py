"""What batchfit costs beside the search's own steps. Each figure is a ratio or a count from this one run."""

import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

import batchfit
from batchfit._trial import host_memory
from benchmarks import harness


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def quickest(*works, rounds=5):
    """Taking turns, so that a busy spell falls on all alike."""
    return [min(each) for each in zip(*([seconds(work) for work in works] for _ in range(rounds)), strict=True)]


def importing():
    def run(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    ours, everything, numpy = quickest(
        run("import batchfit"), run("from batchfit import *"), run("import numpy"), rounds=9
    )
    return f"{ours / numpy:.2f} times `import numpy`; {everything / numpy:.2f} after `from batchfit import *`"


def mlp(width=512, depth=2):
    import torch

    return torch.nn.Sequential(
        *(layer for _ in range(depth) for layer in (torch.nn.Linear(width, width), torch.nn.Tanh()))
    )


def search(model, **arguments):
    return batchfit.find_max_batch(model, compute_loss=lambda model, x: model(x[0]).sum(), verbose=False, **arguments)


def data_growth():
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    def at(rows):
        loader = DataLoader(TensorDataset(torch.ones(rows, 512)), 32, shuffle=True)
        return lambda: search(mlp(), data=loader, memory_limit="64MiB")

    small, large = quickest(at(20_000), at(200_000))
    return f"{large / small:.2f} times"


def saved_state():
    import torch

    from batchfit._backends import registry
    from batchfit._trial.snapshot import Snapshot

    figures = []
    for depth in (4, 40):
        model = mlp(1024, depth)
        weights, before = sum(each.nbytes for each in model.parameters()), host_memory.resident()
        with torch.no_grad(), Snapshot(registry.savers(), [model]) as snapshot:
            figures.append(((host_memory.resident() - before) / weights, snapshot.stash._file.tell() / weights))
    sizes = zip(("small model", "large model"), figures, strict=True)
    return "; ".join(f"{which}: {memory:.2f} copies in memory, {file:.2f} in a file" for which, (memory, file) in sizes)


def frozen_model(spare_mebibytes=300):
    """A head on 1.5 GiB of frozen weights, in a process that may take little more."""
    import torch

    model = torch.nn.Sequential(mlp(2048, 96).requires_grad_(False), torch.nn.Linear(2048, 1 << 12))
    model(torch.ones(2, 2048)).sum().backward()
    weights, process = sum(each.nbytes for each in model.parameters()), psutil.Process()
    harness.cap_process(spare_mebibytes)
    written_before = process.io_counters().write_chars
    size = search(model, sample=(torch.ones(2, 2048),), max_batch_size=256).batch_size
    saved = process.io_counters().write_chars - written_before
    model(torch.ones(size, 2048)).sum().backward()
    times_the_room = weights / (spare_mebibytes << 20)
    return f"{times_the_room:.1f} times the free RAM: sized at {size}, with {saved / weights:.2f} of it in a file"


def torch_compile():
    import torch

    compilations = []

    def backend(graph, inputs):
        compilations.append(None)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def model_of_its_own():
        code = compile("def forward(self, x): return self.net(x)", "<model>", "exec")  # caches belong to code objects
        exec(code, namespace := {})
        model = type("Model", (torch.nn.Module,), {"forward": namespace["forward"]})()
        model.net = mlp()
        return torch.compile(model, backend=backend)

    searched, fresh = model_of_its_own(), model_of_its_own()
    x = torch.ones(search(searched, sample=(torch.ones(2, 512),), memory_limit="32MiB").batch_size, 512)
    count = len(compilations)
    after, plain = quickest(*(lambda model=model: model(x).sum().backward() for model in (searched, fresh)), rounds=40)
    return f"{count}; the steps that follow take {after / plain:.2f} times as long"


def keras_net(**arguments):
    import keras

    model = keras.Sequential([keras.Input((32, 8)), *(keras.layers.Dense(each, "tanh") for each in (256, 256, 8))])
    model.compile("adam", "mse", **arguments)
    return model


def xla():
    x, searched, fresh = np.ones((2, 32, 8), "float32"), keras_net(jit_compile=True), keras_net(jit_compile=True)
    result = batchfit.find_max_batch(searched, sample=(x, x), memory_limit="128MiB", verbose=False)
    x = np.ones((result.batch_size, 32, 8), "float32")
    after, plain = quickest(*(lambda model=model: model.train_on_batch(x, x) for model in (searched, fresh)), rounds=25)
    count = len({each.batch_size for each in result.trials})  # XLA compiles once for each shape
    return f"{count}; the steps that follow take {after / plain:.2f} times as long"


def xla_where_the_quality_size_fits():
    from batchfit.keras import BatchFit

    x, callback = np.ones((20_000, 32, 8), "float32"), BatchFit(verbose=False)
    keras_net(jit_compile=True).fit(x, x, batch_size=8, epochs=3, callbacks=[callback], verbose=0)
    assert callback.result.limited_by == "quality"
    return len({each.batch_size for each in callback.result.trials})


def time_in(owner, name):
    """Times a method from now on. The steps' own noise would drown a comparison of two runs."""
    method, spent = getattr(owner, name), []
    setattr(owner, name, lambda *args, **kwargs: spent.append(seconds(lambda: method(*args, **kwargs))))
    return spent


def share_of_run(spent, run_seconds):
    return f"{sum(spent) / run_seconds:.2%} of a {1000 * run_seconds / len(spent):.0f} ms step"


def keras_callback():
    import keras

    from batchfit.keras import BatchFit

    x, marks = np.ones((64 * 200, 32, 8), "float32"), []
    callback = BatchFit(objective="memory", max_batch_size=64, verbose=False)
    clock = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: marks.append(time.perf_counter()))
    spent = time_in(callback, "on_train_batch_begin")
    keras_net().fit(x, x, batch_size=32, epochs=3, callbacks=[callback, clock], verbose=0)
    return share_of_run(spent[1:], statistics.median(np.diff(marks)) * (len(marks) - 1)) + ", warm-up included"


def watch():
    import torch

    model, x, watcher = mlp(), torch.ones(128, 512), batchfit.watch()
    spent = time_in(watcher, "step")
    return share_of_run(spent, seconds(lambda: [(model(x).sum().backward(), watcher.step()) for _ in range(2000)]))


def in_turns(guarded, plain, rounds):
    """Each is a function that runs some steps and returns the seconds of each."""
    pairs = [(statistics.median(guarded()), statistics.median(plain())) for _ in range(rounds)]
    more = statistics.median(ours / theirs for ours, theirs in pairs) - 1
    return f"{more:+.1%} on a {1000 * statistics.median(theirs for _, theirs in pairs):.0f} ms step"


def healthy_loop():
    import torch

    def steps(backward, model):
        optimizer = torch.optim.Adam(model.parameters())
        return lambda: [seconds(lambda: (backward(x), optimizer.step(), optimizer.zero_grad()))]

    x, guarded, plain = torch.ones(128, 512), mlp(depth=4), mlp(depth=4)
    guard = batchfit.Guard(guarded, lambda model, x: model(x).mean())
    return in_turns(steps(guard.backward, guarded), steps(lambda x: plain(x).mean().backward(), plain), 1000)


def healthy_lightning():
    import lightning.pytorch as pl
    import torch

    from batchfit.lightning import BatchFit

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(depth=4)

        def training_step(self, x):
            self.log("loss", loss := self.net(x).mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def steps(recover):
        marks, loader = [], torch.utils.data.DataLoader([torch.ones(128, 512)] * 20, batch_size=None)
        clock = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: marks.append(time.perf_counter()))
        harness.quiet_trainer(BatchFit(recover=recover, verbose=False), clock).fit(Module(), loader)
        return np.diff(marks)

    return in_turns(lambda: steps(True), lambda: steps(False), 30)


def healthy_keras():
    import keras

    from batchfit.keras import BatchFit

    def steps(recover):
        marks, x = [], np.ones((64 * 60, 32, 8), "float32")
        clock = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: marks.append(time.perf_counter()))
        callback = BatchFit(effective_batch_size="keep", recover=recover, verbose=False)
        keras_net().fit(x, x, batch_size=64, callbacks=[callback, clock], verbose=0)
        return np.diff(marks)

    return in_turns(lambda: steps(True), lambda: steps(False), 12)


def under_xla(loss, **options):
    """Steps of 256 rows, and the highest peak of a trial at the answer."""
    import keras

    from batchfit.keras import BatchFit

    def steps(*callbacks):
        """The second epoch is timed as a whole, since JAX hands steps over before they have run."""
        marks, x = [], np.ones((256 * 20, 32, 8), "float32")

        def mark(*_):
            marks.append(time.perf_counter())

        (model := keras_net()).compile("adam", loss, jit_compile=True)
        clock = keras.callbacks.LambdaCallback(on_epoch_end=mark)
        model.fit(x, x, batch_size=256, epochs=2, callbacks=[*callbacks, clock], verbose=0)
        return np.diff(marks) / 20

    ours, whole = (BatchFit(effective_batch_size="keep", verbose=False, **each) for each in (options, {}))
    more = in_turns(lambda: steps(ours), steps, 8)
    steps(whole)
    return f"{more}, at {ours.result.trials[-1].peak_bytes / whole.result.trials[-1].peak_bytes:.0%} of its peak"


def healthy_xla():
    return under_xla("mse").partition(",")[0]


def parts_under_xla():
    return under_xla("mse", max_batch_size=64)


def rows_under_xla():
    return under_xla("dice", max_batch_size=64)


XLA_BACKENDS = {
    "TensorFlow": harness.tensorflow_cap(2048) | {"KERAS_BACKEND": "tensorflow"},
    "JAX": {"KERAS_BACKEND": "jax"},
}
FIGURES = [
    ("`import batchfit`", "at most 1.2 times `import numpy`", importing, {}),
    ("Search time, data set 10 times larger", "unchanged", data_growth, {}),
    ("Saved state, model 10 times larger", "one host copy, none on the device", saved_state, {}),
    ("A frozen model larger than free RAM", "is sized", frozen_model, {}),
    ("Compilations, `torch.compile`", "at most 5, and no slower after", torch_compile, {}),
    ("Compilations, XLA on TensorFlow", "at most 5, and no slower after", xla, harness.tensorflow_cap(2048)),
    ("Compilations, XLA on JAX", "at most 5, and no slower after", xla, {"KERAS_BACKEND": "jax"}),
    ("The same, where the quality size fits", "at most 3", xla_where_the_quality_size_fits, {"KERAS_BACKEND": "jax"}),
    ("Keras callback after the search", "under 1% of a step", keras_callback, {"KERAS_BACKEND": "tensorflow"}),
    ("`watch()`", "under 1% of a step", watch, {}),
    ("A healthy step under `Guard`", "under 1% more", healthy_loop, {}),
    ("A healthy step with `recover`, Lightning", "under 1% more", healthy_lightning, {}),
    *(
        (
            f"A healthy step with `recover`, Keras on {name}",
            "under 1% more",
            healthy_keras,
            {"KERAS_BACKEND": name.lower()},
        )
        for name in ("TensorFlow", "torch")
    ),
    *(
        (f"{figure}, XLA on {name}", target, measure, environment)
        for figure, target, measure in (
            ("A healthy step that would outlive an error", "under 3% more", healthy_xla),
            ("A step in four parts", "under 10% more", parts_under_xla),
            ("A step recomputed in four pieces", "under 50% more", rows_under_xla),
        )
        for name, environment in XLA_BACKENDS.items()
    ),
]

if __name__ == "__main__":
    harness.print_machine()
    harness.print_header("figure", "target", "measured")
    for figure, target, measure, environment in FIGURES:
        if all(word in figure for word in sys.argv[1:]):
            harness.print_row(figure, target, harness.isolated(measure, **environment))
