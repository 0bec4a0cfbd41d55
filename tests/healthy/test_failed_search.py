"""batchfit's own failure does not end a run that would have ended well."""

import copy
import pickle
import warnings

import accelerate
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import batchfit
from batchfit._backends import private_names
from batchfit._backends.torch import collating
from batchfit._search import sizing
from batchfit.lightning import BatchFit
from batchfit.transformers import attach
from tests.lightning.modules import Net, assert_same_weights, dataset, loader, sizer, trainer
from tests.trainer import models

GOES_ON = "so the run goes on as you wrote it"


def searched(module, *data, **arguments):
    with warnings.catch_warnings(action="error", category=batchfit.BatchFitWarning):
        (fitted := trainer(callback := BatchFit(), **arguments)).fit(module, *data)
    assert fitted.state.finished
    return callback.result


def test_an_empty_list_of_validation_loaders():
    class NoValidation(Net):
        def val_dataloader(self):
            return []

    assert searched(NoValidation(), loader()).val_batch_size is None


def test_a_step_that_uses_its_second_logger():
    class Second(Net):
        def training_step(self, batch, batch_idx):
            self.loggers[1].log_metrics({"step": batch_idx})
            return super().training_step(batch, batch_idx)

    assert searched(Second(), loader(), logger=[pl.loggers.CSVLogger(name) for name in "ab"]).batch_size == 10


class Batches:
    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        return iter(self.batches)


def test_another_default_device():
    """The meta device stands for a GPU. A `DataLoader` cannot run under it."""

    class OnTheHost(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch, self.limit, self.sizes)

    module, batches = OnTheHost(), Batches(map(tuple, loader()))
    with torch.device("meta"):
        assert searched(module, batches).batch_size == 10


class Stream(IterableDataset):
    def __init__(self):
        self.rows = iter(dataset())

    def __iter__(self):
        return self.rows


def fail_after_the_trials(monkeypatch):
    monkeypatch.setattr(sizing, "_fast_enough", lambda *_: {}["a slip"])


@pytest.mark.parametrize(
    "data", [lambda: loader(shuffle=True), lambda: DataLoader(Stream(), 10)], ids=["rows", "stream"]
)
def test_lightning_goes_on_as_written(monkeypatch, data):
    fail_after_the_trials(monkeypatch)
    with pytest.warns(batchfit.BatchFitWarning, match=f"KeyError: 'a slip'.*{GOES_ON}"):
        trainer(callback := BatchFit(), max_epochs=1).fit(ours := Net(), data())
    trainer(max_epochs=1).fit(plain := Net(), data())
    assert (callback.result, ours.sizes) == (None, plain.sizes)
    assert_same_weights(ours, plain)


def test_the_trainer_goes_on_as_written(monkeypatch):
    fail_after_the_trials(monkeypatch)
    with pytest.warns(batchfit.BatchFitWarning, match=GOES_ON):
        assert models.both_ways(lambda: models.trainer(models.causal()), rows=99, objective="quality").result is None


def test_no_run_goes_on_that_would_not_be_the_users(monkeypatch):
    (fitted := trainer(sizer(), max_epochs=1)).fit(Net(), loader())
    fitted.save_checkpoint("grown.ckpt")
    fail_after_the_trials(monkeypatch)
    with pytest.raises(KeyError):
        trainer(BatchFit()).fit(Net(), loader(), ckpt_path="grown.ckpt")
    monkeypatch.setattr(collating, "from_places", lambda *_: {}["after rows were drawn"])
    with pytest.raises(KeyError, match="drawn"):
        trainer(BatchFit()).fit(Net(), DataLoader(Stream(), 10))


def test_too_little_memory_to_collate_all_trial_rows():
    class Large(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.stack and len(args[0]) > 20:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

    rows = [(row.as_subclass(Large), label) for row, label in dataset()]
    assert searched(Net(), DataLoader(rows, 10)).batch_size == 10


def test_a_rare_heavy_graph_does_not_set_the_size():
    rng = np.random.default_rng(0)
    graphs = [torch.ones(300 if place % 40 == 0 else rng.integers(10, 41), 4) for place in range(400)]

    def epochs(size):
        shuffled = DataLoader(graphs, size, True, collate_fn=torch.cat, generator=torch.Generator().manual_seed(1))
        return [len(nodes) for _ in range(3) for nodes in shuffled]

    room = 0.9 * max(epochs(32))

    class Nodes(Net):
        def training_step(self, nodes):
            if len(nodes) > room:
                raise torch.OutOfMemoryError
            return self.net(nodes).mean()

    result = searched(Nodes(stateful=False), DataLoader(graphs, 32, True, collate_fn=torch.cat))
    assert result.batch_size >= 12
    assert max(epochs(result.batch_size)) <= room


@pytest.mark.parametrize("library", private_names.NAMES)
def test_the_installed_releases_have_every_private_name(library):
    __import__(library)
    assert private_names.missing(library) is None


def test_a_private_name_that_has_moved_changes_nothing(monkeypatch):
    monkeypatch.setitem(private_names.NAMES["torch"], "torch:optim.lr_scheduler.SequentialLR", "_parts")
    with pytest.warns(
        batchfit.BatchFitWarning, match=f"relies on torch.optim.lr_scheduler.SequentialLR._parts.*{GOES_ON}"
    ):
        trainer(sizer()).fit(ours := Net(), loader())
    assert ours.sizes == [10] * 40
    with pytest.warns(batchfit.BatchFitWarning, match="leaves the trainer alone"):
        assert models.both_ways(lambda: models.trainer(models.causal()), rows=99).result is None
    with pytest.raises(batchfit.BatchFitError, match="_parts"):
        batchfit.find_max_batch(Net().net, loader(), loss_fn=nn.CrossEntropyLoss())


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda sent: pickle.loads(pickle.dumps(sent))], ids=["copy", "pickle"]
)
def test_a_trainer_that_is_sent_to_another_process_keeps_batchfit(copied):
    accelerate.state.GradientState._reset_state()  # it remembers the loaders of earlier tests, which do not pickle
    finder = attach(original := models.trainer(models.causal()))
    ours, its_finder = copied((original, finder))
    models.Gate(ours.model, 13)
    ours.train()
    (plain := models.trainer(models.causal())).train()
    models.assert_same_weights(ours, plain)
    assert (its_finder.result.batch_size <= 13, finder.result) == (True, None)
