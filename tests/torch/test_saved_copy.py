"""The saved copy leaves out what trials do not change, keeps out of scarce memory, and still puts all back."""

import copy
import errno
import tempfile
import types

import pytest
import torch
from torch import nn

import batchfit
from batchfit._backends.torch import copies
from batchfit._backends.torch.state import TorchSaver
from batchfit._trial import host_memory
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.stash import Stash

MIB = 1 << 20


class Adapted(nn.Module):
    """384 MiB of frozen weights under a small head. `meddle(last_frozen_layer)` runs in each step."""

    def __init__(self, meddle=lambda layer: None):
        super().__init__()
        self.frozen = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24))).requires_grad_(False)
        self.head, self.meddle = nn.Linear(2048, 1), meddle

    def forward(self, x):
        self.meddle(self.frozen[-1])
        return self.head(self.frozen(x)).sum()


@pytest.fixture
def copied(monkeypatch):
    """The tensors whose values were copied."""
    addresses, copy_of = set(), copies.copy_of
    monkeypatch.setattr(copies, "copy_of", lambda each, stash: addresses.add(each.data_ptr()) or copy_of(each, stash))
    return lambda tensor: tensor.data_ptr() in addresses


def search(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return batchfit.find_max_batch(
        model, sample=torch.ones(2, 2048), optimizer=optimizer, max_batch_size=8, verbose=False
    )


def test_a_large_frozen_model_is_left_out(copied):
    model = Adapted()
    search(model)
    assert copied(model.head.weight)
    assert sum(layer.weight.nbytes for layer in model.frozen if copied(layer.weight)) <= 256 * MIB


@pytest.mark.parametrize(
    "meddle",
    [
        pytest.param(lambda layer: layer.weight.data.mul_(0.5), id="averaged"),
        pytest.param(lambda layer: torch._foreach_add_([layer.weight[5:7]], 1.0), id="through a view"),
        pytest.param(lambda layer: torch.ones(2048, 2048, out=layer.weight.data), id="as an output"),
        pytest.param(lambda layer: setattr(layer.weight, "data", layer.weight.data * 0.5), id="replaced"),
        pytest.param(lambda layer: setattr(layer.weight, "data", layer.weight.data.t()), id="by a view of itself"),
        pytest.param(lambda layer: layer.requires_grad_(), id="thawed"),
    ],
)
def test_a_frozen_weight_that_a_step_changes_is_put_back(meddle):
    model = Adapted(meddle)
    before = model.frozen[-1].weight.clone()
    search(model)
    assert torch.equal(model.frozen[-1].weight, before)
    assert not model.frozen[-1].weight.requires_grad


def test_a_frozen_weight_that_a_collective_writes_is_put_back(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = Adapted(lambda layer: torch.distributed.all_gather([layer.weight.data], torch.ones(2048, 2048)))
    before = model.frozen[-1].weight.clone()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        search(model)
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(model.frozen[-1].weight, before)


def test_a_slip_in_the_step_is_raised_without_copying_the_frozen_model(copied):
    model = Adapted(lambda layer: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        search(model)
    assert not copied(model.frozen[-1].weight)


def test_a_copy_that_fails_halfway_leaves_no_watch_behind():
    snapshot = Snapshot([TorchSaver()], [Adapted()], for_trials=True)
    (broken := nn.Linear(1, 1)).buffers = None
    with pytest.raises(TypeError):
        snapshot.add(broken, is_root=True)
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(())) == 1


def test_compiled_code_that_writes_to_a_frozen_weight_leaves_no_trace():
    model = Adapted(torch.compile(lambda layer: layer.weight.mul_(0.5), backend="aot_eager"))
    before = model.frozen[-1].weight.clone()
    assert search(model).batch_size == 8
    assert torch.equal(model.frozen[-1].weight, before)


def test_a_write_that_torch_cannot_see_is_reported():
    model = Adapted(lambda layer: layer.weight.numpy()[5, 7:8].fill(1))
    with pytest.warns(UserWarning, match="changed a frozen weight of shape"):
        search(model)


def test_copies_from_a_card_go_to_a_file_once_memory_is_short(monkeypatch):
    monkeypatch.setattr(host_memory, "room", lambda *_: host_memory.Room(10 * MIB, fatal=True))
    stash, arrays = Stash(), [torch.rand(MIB // 4).numpy() for _ in range(8)]
    kept = [stash.keep(array, shares_host=False)() for array in arrays]
    assert [copy is array for copy, array in zip(kept, arrays, strict=True)] == [True] * 3 + [False] * 5
    assert all((copy == array).all() for copy, array in zip(kept, arrays, strict=True))


def test_a_full_disk_is_named_before_anything_has_changed(monkeypatch):
    def write(data):
        raise OSError(errno.ENOSPC, "No space left on device")

    full = types.SimpleNamespace(seek=lambda *_: 0, write=write, close=list)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: full)
    model = nn.Linear(2048, 64)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(batchfit.BatchFitError, match=r"No space left on device\. Set TMPDIR"):
        search(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
