"""The same job starts from its earlier answer, and that answer is only a hint."""

import concurrent.futures
import dataclasses
import json
import os
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import batchfit
from batchfit._search import store
from batchfit._trial import host_memory
from batchfit.lightning import BatchFit
from batchfit.transformers import attach
from tests.lightning.modules import trainer
from tests.trainer import models

LIMIT = "8MiB"


def network(width=512):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))


def search(model=None, scratch=1000, rate=1e-3, optimizer=torch.optim.Adam, length=4, **options):
    """`scratch` is memory for each row that nothing in the key can see."""

    def loss(model, x):
        held = torch.ones(len(x), scratch)
        return model(x).square().mean() + held.mean()

    model = model or network()
    given = {"sample": torch.full((2, length, 8), 0.123456), "optimizer": optimizer(model.parameters(), rate)}
    return batchfit.find_max_batch(model, compute_loss=loss, **given | {"memory_limit": LIMIT} | options)


def is_remembered(result):
    return "remembered" in str(result)


def files():
    return sorted(Path(os.environ["BATCHFIT_CACHE"]).iterdir())


def test_a_sweep_over_the_rate_and_the_seed_runs_one_trial():
    first, again = search(base_batch_size=8), search(rate=0.01, base_batch_size=8)
    assert (len(first.trials) > 3, is_remembered(first)) == (True, False)
    assert [(trial.batch_size, trial.fits) for trial in again.trials] == [(first.batch_size, True)]
    assert (again.batch_size, again.limited_by, is_remembered(again)) == (first.batch_size, "memory", True)
    assert again.learning_rate == pytest.approx(10 * first.learning_rate)


def frozen():
    model = network()
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"model": network(500)},
        lambda: {"model": frozen()},
        lambda: {"length": 5},
        lambda: {"optimizer": torch.optim.SGD},
        lambda: {"autocast": torch.bfloat16},
        lambda: {"memory_limit": "9MiB"},
        lambda: {"margin": 0.2},
        lambda: {"multiple_of": 7},
        lambda: {"remember": False},
    ],
)
def test_what_memory_depends_on_is_searched_anew(change):
    search()
    assert not is_remembered(search(**change()))


def test_another_release_of_a_library_is_searched_anew(monkeypatch):
    search()
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert not is_remembered(search())


@pytest.mark.parametrize(("then", "now"), [(1000, 20_000), (1000, 1800), (50_000, 1000)])
def test_an_answer_that_lost_its_margin_or_is_far_too_small_is_searched_for_again(then, now):
    stale, afresh = search(scratch=then).batch_size, search(scratch=now, remember=False).batch_size
    result = search(scratch=now)
    assert (result.batch_size, is_remembered(result)) == (afresh, False)
    assert afresh != stale
    assert is_remembered(search(scratch=now))


def test_an_error_that_had_a_passing_cause_is_not_believed_for_ever():
    def refuse(_, inputs):
        if len(inputs[0]) > 10:
            raise torch.OutOfMemoryError

    (crowded := network()).register_forward_pre_hook(refuse)
    assert search(crowded).batch_size < 10 < search().batch_size


def test_an_answer_that_the_host_has_no_room_for_now_is_not_even_tried(monkeypatch):
    sizes = []
    (model := network()).register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    options = {"scratch": 100_000, "memory_limit": "200MiB"}
    earlier = search(**options).batch_size
    monkeypatch.setattr(host_memory, "room", lambda *_: host_memory.Room(100 << 20, fatal=True))
    assert search(model, **options).batch_size <= max(sizes) < 0.7 * earlier


def test_nothing_is_stored_without_remember_and_no_data_with_it():
    search(remember=False)
    assert files() == []
    search()
    (text,) = map(Path.read_text, files())
    assert (json.loads(text)["format_version"], len(text) < 10_000, "0.1234" in text) == (1, True, False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: '{"format_version": 1, "content": [1]}',
        lambda text: text.replace('"format_version":1', '"format_version":2'),
        lambda text: text.replace('"size":', '"size":1'),
        lambda text: text.replace('"trials"', '"tries"'),
    ],
)
def test_a_damaged_file_costs_one_search(damage):
    size = search().batch_size
    (path,) = files()
    path.write_text(damage(path.read_text()))
    assert [(result.batch_size, is_remembered(result)) for result in (search(), search())] == [
        (size, False),
        (size, True),
    ]


def test_a_folder_that_cannot_be_written_costs_a_search(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("BATCHFIT_CACHE", "file/answers")
    assert [is_remembered(search()) for _ in range(2)] == [False, False]


def test_twenty_writers_leave_whole_files_within_the_bound(monkeypatch):
    monkeypatch.setattr(store, "MOST_FILES", 30)
    (users := Path(os.environ["BATCHFIT_CACHE"], "notes.json")).touch()

    def job(number):
        for turn in range(20):
            store.write("shared", [number] * 5000)
            store.write(f"{number}-{turn}", {})
            assert len(set(store.read("shared") or [0])) == 1

    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        list(pool.map(job, range(20)))
    store.write("last", {})
    assert (len(files()), users.exists()) == (31, True)


class Module(pl.LightningModule):
    def __init__(self, loss=torch.mean):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss = network(), loss

    def training_step(self, x):
        return self.loss(self.net(x).square())

    def validation_step(self, x):
        self.net(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(model, size, **options):
    rows = torch.rand(1024, 8, 8, generator=torch.Generator().manual_seed(0))
    trainer(callback := BatchFit(memory_limit=LIMIT, **options), max_epochs=1).fit(
        model, DataLoader(rows, size), DataLoader(rows, size)
    )
    return callback.result


@pytest.mark.parametrize("loss", [torch.mean, torch.std], ids=["in parts", "recomputed"])
def test_the_way_is_remembered_and_a_second_fit_runs_no_trial(loss):
    models = [Module(loss), Module(loss)]
    first, again = (fit(model, 512, effective_batch_size="keep") for model in models)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    second_fit = fit(models[1], 512, effective_batch_size="keep")
    assert bool(first.recomputed) == (loss is torch.std) != (first.accumulation_steps > 1)
    assert len({(one.batch_size, one.recomputed, one.val_batch_size) for one in (first, again, second_fit)}) == 1
    assert [(len(one.trials), len(one.val_trials)) for one in (again, second_fit)] == [(1, 1), (0, 0)]


def test_a_loss_that_was_edited_is_not_run_in_the_remembered_parts():
    assert fit(Module(torch.mean), 512, effective_batch_size="keep").accumulation_steps > 1
    assert fit(Module(torch.std), 512, effective_batch_size="keep").accumulation_steps == 1


def test_a_loss_that_became_a_sum_does_not_get_the_remembered_rate():
    mean, total = (fit(Module(loss), 4, objective="memory") for loss in (torch.mean, torch.sum))
    assert (is_remembered(total), total.batch_size) == (True, mean.batch_size)
    assert (mean.lr_factor > 1, total.lr_factor) == (True, 1)


def test_the_trainer_runs_one_trial():
    def train(rate):
        trained = models.trainer(models.causal(intermediate_size=1024), models.arguments(learning_rate=rate))
        finder = attach(trained, memory_limit=LIMIT)
        trained.train()
        return finder.result

    first, again = train(0.1), train(0.2)
    assert (again.batch_size, again.accumulation_steps > 1, len(again.trials)) == (first.batch_size, True, 1)


def test_a_second_fit_whose_settings_have_changed_runs_its_trial():
    class Phased(Module):
        scratch = 1

        def training_step(self, x):
            return super().training_step(x) + torch.ones(len(x), self.scratch).mean()

    first = fit(model := Phased(), 4, objective="memory")
    model.scratch = 100_000
    assert fit(model, 4, objective="memory").batch_size < first.batch_size / 2


@dataclasses.dataclass(slots=True)
class Config:
    sizes: dict


class Endless(list):
    def __iter__(self):
        raise AssertionError("it might shuffle, or never end")


SCRATCH, CONFIG, UNUSED = np.int64(1), Config({"scratch": 1}), [Endless([1]), 2**20_000]


def scratch_for(x):
    return sum(torch.ones(len(x), SCRATCH * size).mean() for size in CONFIG.sizes.values())


class Configured(Module):
    factor = 1

    def __init__(self):
        super().__init__()
        self.config, self._copies = Config({"copies": 1}), 1

    def training_step(self, x):
        copies = self.factor * self._copies * self.config.sizes["copies"]
        return super().training_step(x) + scratch_for(x.repeat(copies, 1, 1))

    def never_called(self):
        return UNUSED


@pytest.mark.parametrize(
    "make_heavier",
    [
        lambda patch, _: patch.setitem(globals(), "SCRATCH", np.int64(100_000)),
        lambda patch, _: patch.setitem(CONFIG.sizes, "scratch", 100_000),
        lambda patch, _: patch.setattr(Configured, "factor", 4_000),
        lambda patch, model: patch.setitem(model.config.sizes, "copies", 4_000),
        lambda patch, model: patch.setattr(model, "_copies", 4_000),
    ],
    ids=["a global", "a global configuration", "a class attribute", "the model's configuration", "a private number"],
)
def test_a_second_fit_sees_a_changed_setting_wherever_it_is(make_heavier, monkeypatch):
    model = Configured()
    first, unchanged = (fit(model, 4, objective="memory") for _ in range(2))
    make_heavier(monkeypatch, model)
    assert (unchanged.batch_size, unchanged.trials) == (first.batch_size, ())
    assert fit(model, 4, objective="memory").batch_size < first.batch_size / 2
