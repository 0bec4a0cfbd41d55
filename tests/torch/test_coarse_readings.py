import contextlib
import types

import numpy as np
import pytest
import torch

import batchfit
from batchfit._trial import host_memory

MIB = 1 << 20


def test_a_peak_that_only_the_system_could_read_still_counts_the_model():
    model = torch.nn.Linear(4096, 4096).requires_grad_(False)
    with torch.autograd.profiler.profile():  # so that batchfit cannot start its own
        result = batchfit.find_max_batch(model, sample=torch.ones(2, 4096), training=False, max_batch_size=64)
    assert min(trial.peak_bytes for trial in result.trials) >= model.weight.nbytes


def size_with(scratch):
    def loss(model, x):
        scratch(len(x))
        return model(x).mean()

    model, sample = torch.nn.Linear(1024, 1), torch.ones(2, 1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"memory_limit": "4MiB", "remember": False, "verbose": False}
    return batchfit.find_max_batch(model, sample=sample, compute_loss=loss, optimizer=optimizer, **options).batch_size


@pytest.mark.parametrize("instrument", [contextlib.nullcontext, torch.autograd.profiler.profile])
def test_a_heap_that_reuses_no_freed_block_does_not_change_the_answer(instrument, monkeypatch):
    def short_lived_tensors(_):
        for _ in range(100):
            torch.ones(MIB, dtype=torch.uint8)

    def size_where_the_process_grows_by(nbytes):
        monkeypatch.setattr(host_memory, "Growth", lambda: contextlib.nullcontext(types.SimpleNamespace(nbytes=nbytes)))
        with instrument():
            return size_with(short_lived_tensors)

    assert size_where_the_process_grows_by(100 * MIB) == size_where_the_process_grows_by(0) > 100


def test_memory_that_torch_does_not_allocate_counts_where_it_is_nearly_all():
    with pytest.raises(batchfit.NothingFitsError):
        size_with(lambda rows: np.ones(rows * 64 * MIB, np.uint8))
