"""Bad input, and other instruments in the process, get a message or the same answer."""

import io
import math
import signal
import tempfile

import pytest
import torch
from torch import nn

import batchfit

ROWS = torch.ones(20_000, 4), torch.ones(20_000, 1)


def net():
    return nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 1))


def find(model=None, data=ROWS, **options):
    defaults = {"loss_fn": nn.MSELoss(), "memory_limit": "8MiB", "min_steps_per_epoch": 1, "verbose": False}
    return batchfit.find_max_batch(model or net(), data, **defaults | options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"batch_size": -4}, "batch_size is -4"),
        ({"lr_factor": math.nan}, "lr_factor is nan"),
        ({"accumulation_steps": "2"}, "accumulation_steps is '2'"),
        ({"trials": None}, "is damaged"),
    ],
)
def test_a_damaged_result(damage, message):
    stored = find(max_batch_size=4).to_dict()
    with pytest.raises(batchfit.InputError, match=f"{message}.*search again"):
        batchfit.Result.from_dict(stored | damage)


def test_a_loss_class_in_place_of_an_instance():
    with pytest.raises(batchfit.InputError, match=r"Pass an instance: MSELoss\(\)"):
        find(loss_fn=nn.MSELoss)


def test_inference_mode():
    model = net()
    with torch.inference_mode():
        with pytest.raises(batchfit.InputError, match=r"inference_mode.*training=False"):
            find(model)
        assert find(model, training=False).limited_by == "memory"
        made_inside = net()
    with pytest.raises(batchfit.InputError, match="inference_mode"):
        find(made_inside)


def test_a_full_temporary_folder(monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(batchfit.BatchFitError, match=r"No space left on device\. Set TMPDIR"):
        find(nn.Sequential(nn.Linear(4, 8192), nn.Linear(8192, 1)))


def test_an_escape_in_a_layers_name_stays_text(capsys):
    model = nn.Sequential()
    model.add_module("\x1b[2Jwide", nn.Linear(4, 4096))
    model.add_module("narrow", nn.Linear(4096, 1))
    report = batchfit.explain(model, ROWS, loss_fn=nn.MSELoss(), batch_size=64)
    with pytest.raises(batchfit.NothingFitsError) as raised:
        find(model, memory_limit="20KiB", verbose=True)
    assert r"\x1b[2Jwide" in str(report)
    assert "\x1b" not in "".join([str(report), str(raised.value), *capsys.readouterr()])


def test_the_users_own_profiler_goes_on_and_the_answer_is_alike():
    alone = find()
    with torch.profiler.profile() as profiler:
        beside = find()
        torch.ones(2).cumsum(0)
    assert "aten::cumsum" in [event.name for event in profiler.events()]
    assert beside.batch_size == pytest.approx(alone.batch_size, rel=0.1)
    assert "profiler" in str(beside)


def test_ctrl_c_as_the_profiler_starts_changes_no_later_answer(monkeypatch):
    before, start = find(), torch.autograd._enable_profiler_legacy

    def interrupted_start(*arguments):
        start(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch.autograd, "_enable_profiler_legacy", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        find()
    monkeypatch.undo()
    after = find()
    assert (after.batch_size, after.notes) == (before.batch_size, before.notes)
