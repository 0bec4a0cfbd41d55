"""Steps that train, but that the tracer which surveys a card cannot follow. They have values, so they use the CPU."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import batchfit
from batchfit._backends.torch import devices
from tools.rig.cuda_allocator import CudaAllocator


@pytest.fixture(autouse=True)
def cpu_served_as_a_card(monkeypatch):
    monkeypatch.setattr(devices, "Cpu", functools.partial(devices.Accelerator, backend=CudaAllocator(1 << 30)))


def flex_loss(model, batch):
    heads = batch[0].view(-1, 1, 4, 16)
    with torch.no_grad():  # a CPU has its forward pass only
        attended = flex_attention(heads, heads, heads)
    return model(attended).sum()


def nested_loss(model, batch):
    rows = torch.nested.as_nested_tensor([row.view(4, 16)[: 1 + index % 3] for index, row in enumerate(batch[0])])
    return model(rows).to_padded_tensor(0).sum()


def search(model, loss):
    sample = (torch.ones(2, 64),)
    return batchfit.find_max_batch(model, sample=sample, compute_loss=loss, max_batch_size=24, verbose=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("loss", "can_be_followed"), [(flex_loss, False), (nested_loss, True)])
def test_the_search_goes_on_without_the_tracer(loss, can_be_followed):
    model = nn.Linear(16, 4)
    before = model.weight.clone()
    result = search(model, loss)
    assert result.batch_size == 24
    assert ("could not be followed op by op" not in str(result)) == can_be_followed
    assert torch.equal(model.weight, before)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_explain_goes_on_without_the_tracer():
    report = batchfit.explain(nn.Linear(16, 4), sample=(torch.ones(2, 64),), compute_loss=nested_loss, batch_size=8)
    assert "its tensors are not listed" in str(report)


def test_a_step_that_is_at_fault_raises_its_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        search(nn.Linear(16, 4), lambda model, batch: model(batch[0]).sum())


def test_an_error_that_poisons_the_card_is_raised_with_the_steps_own_traceback(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def loss_with_a_label_out_of_range(model, batch):
        monkeypatch.setattr(CudaAllocator, "empty_cache", fail)
        fail()

    with pytest.raises(RuntimeError, match="device-side assert") as raised:
        search(nn.Linear(16, 4), loss_with_a_label_out_of_range)
    assert "loss_with_a_label_out_of_range" in [entry.name for entry in raised.traceback]
