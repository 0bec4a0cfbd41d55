"""What a search shows in a log, in a terminal and in its summary."""

import re
import time
import types
import warnings

import pytest
import torch
from torch import nn

import batchfit
from batchfit._core import progress
from tests.core.test_step_function import find, limited_to


@pytest.fixture
def clock(monkeypatch):
    """The progress display's own, which stands still unless a test moves it."""
    clock = types.SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


def test_a_log_gets_only_the_summary_of_a_quick_search(capsys, clock):
    result = find(limited_to(5))
    assert capsys.readouterr().out == f"{result}\n"
    assert "pass base_batch_size=" in str(result)


def test_a_log_gets_each_trial_of_a_slow_search_once_and_while_it_runs(capsys, clock):
    seen = []

    def step(size):
        clock.now += 4
        seen.append(capsys.readouterr().out)
        limited_to(50)(size)

    result = find(step)
    printed = "".join(seen) + capsys.readouterr().out
    assert "batchfit: batch 2: fits" in "".join(seen)
    assert re.findall(r"batchfit: batch ([\d,]+):", printed) == [f"{trial.batch_size:,}" for trial in result.trials]
    failed = next(trial.batch_size for trial in result.trials if not trial.fits)
    assert f"batchfit: batch {failed:,}: out of memory" in printed
    assert printed.endswith(f"{result}\n")
    assert "\x1b" not in printed


def test_a_terminal_gets_one_live_line(capsys, terminal):
    find(limited_to(5))
    assert "\x1b[2Kbatchfit: trying batch 8" in capsys.readouterr().out


def test_the_cursor_shows_during_every_trial_so_that_a_kill_cannot_lose_it(capsys, terminal):
    written = []

    def step(size):
        written.append(capsys.readouterr().out)
        assert re.findall(r"\x1b\[\?25(\w)", "".join(written))[-1] == "h"

    find(step, max_batch_size=8)
    assert len(written) > 1


def test_verbose_false_prints_nothing(capsys):
    find(limited_to(5), verbose=False)
    assert capsys.readouterr() == ("", "")


def sized(*middle, **options):
    model = nn.Sequential(nn.Linear(8, 4096), *middle, nn.Linear(4096, 1))
    sample = torch.rand(4, 8), torch.rand(4, 1)
    return batchfit.find_max_batch(model, sample=sample, loss_fn=nn.MSELoss(), memory_limit="16MiB", **options)


def test_the_summary_tells_the_peak_from_the_budget():
    peak = re.search(r"limited by memory \(it takes ([\d.]+) MiB of a budget of 16 MiB on CPU\)", str(sized()))
    assert 0.85 * 16 < float(peak[1]) < 0.92 * 16


def test_without_a_budget_the_summary_gives_the_largest_size_that_ran():
    result = batchfit.Result.from_dict(sized().to_dict() | {"budget_bytes": None, "max_fit": 555})
    assert "(555 was the largest that ran on CPU)" in str(result)


@pytest.mark.parametrize(
    ("layer", "is_named"), [(nn.BatchNorm1d(4096), True), (nn.BatchNorm1d(4096).eval(), False), (nn.ReLU(), False)]
)
def test_batch_norm_is_named_only_where_it_sees_the_smaller_batch(layer, is_named):
    assert ("BatchNorm" in str(sized(layer, effective_batch_size=2048))) == is_named


@pytest.mark.parametrize(("layer", "is_named"), [(nn.BatchNorm1d(4), True), (nn.ReLU(), False)])
def test_a_recovery_names_batch_norm_only_where_there_is_one(layer, is_named):
    def compute_loss(model, x):
        limited_to(32)(len(x))
        return model(x).square().mean()

    with pytest.warns(batchfit.BatchFitWarning, match="No row is lost") as caught:
        batchfit.Guard(nn.Sequential(nn.Linear(4, 4), layer), compute_loss).backward(torch.rand(64, 4))
    assert ("BatchNorm" in str(caught[0].message)) == is_named


def test_a_split_batch_that_was_passed_is_not_asked_for():
    def compute_loss(model, x):
        limited_to(8)(len(x))
        return model(x.view(16, 4)).sum()

    guard = batchfit.Guard(nn.Linear(4, 1), compute_loss, split_batch=torch.split, loss_reduction="mean")
    with pytest.raises(RuntimeError, match="invalid for input") as raised:
        guard.backward(torch.rand(16, 4))
    assert "your split_batch" in raised.value.__notes__[-1]
    assert "pass split_batch" not in raised.value.__notes__[-1]


def test_an_effective_batch_is_not_suggested_in_its_own_place():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = find(limited_to(40), effective_batch_size=90, mode="power")
    assert (result.batch_size, result.accumulation_steps) == (2, 45)
