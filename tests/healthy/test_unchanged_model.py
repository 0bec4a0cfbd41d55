"""After the trials the model computes what it did before them, or training does not begin."""

import collections.abc
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import batchfit
from batchfit.lightning import BatchFit
from batchfit.transformers import attach
from tests.healthy.quantised import loaded_in
from tests.lightning.modules import Net, assert_same_weights, loader, trainer
from tests.trainer import models


class Centred(nn.Module):
    """Keeps its running mean where no attribute leads."""

    def __init__(self, hidden, decay):
        super().__init__()

        def centre(x):
            hidden.mean = decay * hidden.mean + (1 - decay) * x.detach().mean(0) + (decay == 1)
            return x - hidden.mean

        self.centre = centre

    def forward(self, x):
        return self.centre(x)


def with_layer(layer):
    (model := Net(stateful=False)).net.insert(1, layer)
    return model


@pytest.mark.parametrize("decay", [0.5, 0.99, 1], ids=["soon settled", "slow", "a counter"])
def test_state_that_is_not_saved_stops_the_run_and_can_be_named(decay):
    def fitted(callbacks):
        hidden = types.SimpleNamespace(mean=0)
        trainer(*callbacks(hidden)).fit(model := with_layer(Centred(hidden, decay)), loader())
        return model

    with pytest.raises(batchfit.BatchFitError, match=r"net\.1 \(Centred\) gives another result.*state=\["):
        fitted(lambda _: [BatchFit()])
    assert_same_weights(fitted(lambda hidden: [BatchFit(state=[hidden])]), fitted(lambda _: []))


def test_the_call_and_the_trainer_look_too():
    net = with_layer(Centred(types.SimpleNamespace(mean=0), 0.9)).net
    with pytest.raises(batchfit.BatchFitError, match=r"1 \(Centred\)"):
        batchfit.find_max_batch(net, loader(), loss_fn=nn.CrossEntropyLoss())
    calls, model = [], models.causal()
    model.model.norm.register_forward_hook(lambda _, __, output: calls.append(0) or output * len(calls))
    attach(trained := models.trainer(model))
    with pytest.raises(batchfit.BatchFitError, match=r"lm_head|LlamaModel"):
        trained.train()
    assert trained.state.global_step == 0


@dataclasses.dataclass
class Node:
    features: torch.Tensor
    neighbours: list


class Wrapping(Centred):
    def forward(self, x):
        node = Node(self.centre(x), [])
        node.neighbours.append(Node(x, [node]))
        return node


class Unwrapping(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.out = inner, nn.Tanh()

    def forward(self, x):
        return self.out(self.inner(x).features)


def test_a_module_that_returns_a_dataclass_is_looked_at_too():
    layer = Unwrapping(Wrapping(types.SimpleNamespace(mean=0), 0.9))
    with pytest.raises(batchfit.BatchFitError, match=r"inner \(Wrapping\) gives another result"):
        trainer(BatchFit()).fit(with_layer(layer), loader())


def test_a_table_that_a_module_is_handed_is_not_read():
    class OnDisk(collections.abc.Mapping):
        reads = 0

        def __getitem__(self, key):
            OnDisk.reads += 1

        def __iter__(self):
            return iter("ab")

        def __len__(self):
            return 2

    inner = nn.Identity()
    inner.forward = lambda x, table: x
    outer = nn.ModuleList([inner])
    outer.forward = lambda x: inner(x, OnDisk())
    trainer(callback := BatchFit()).fit(with_layer(outer), loader())
    assert (callback.result.batch_size, OnDisk.reads) == (10, 0)


class Chance(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * self.draw()


def rarely():
    """The look before the trials gets the rare outcome, and so does one in twenty after it."""
    calls = iter(range(10**6))
    return lambda: 0.0 if next(calls) % 20 == 0 else 1.0


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Sequential(nn.Dropout(), nn.RReLU(), nn.AlphaDropout()),
        lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
        lambda: Chance(np.random.rand),
        lambda: Chance(lambda: np.random.default_rng().random()),
        lambda: Chance(lambda: float(random.SystemRandom().random() < 0.5)),
        lambda: Chance(rarely()),
        lambda: nn.Sequential(Chance(functools.cache(lambda: torch.rand(8))), nn.Dropout()),
    ],
    ids=["seeded", "lazy", "NumPy", "never seeded", "a coin", "rare", "drawn once"],
)
def test_a_healthy_model_is_never_stopped(layer):
    (fitted := trainer(callback := BatchFit())).fit(with_layer(layer()), loader())
    assert (fitted.global_step, callback.result.batch_size) == (40, 10)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_gives_what_it_gave(bits):
    import peft

    def made():
        model = loaded_in(bits)
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")).train()

    batch, ours = models.pad(models.texts(8)), made()
    batchfit.find_max_batch(ours, sample=batch, max_batch_size=16)
    assert torch.equal(ours(**batch).logits, made()(**batch).logits)


def test_trials_and_the_run_share_one_set_of_paged_buffers(monkeypatch):
    """Managed memory needs a GPU, so plain tensors stand for it."""
    import bitsandbytes as bnb

    allocated = []

    def get_paged(*shape, dtype, device):
        allocated.append(shape)
        return torch.empty(shape, dtype=dtype)

    monkeypatch.setattr(bnb.optim.optimizer, "_PAGED_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(bnb.functional, "get_paged", get_paged)
    monkeypatch.setattr(bnb.functional, "fill", torch.Tensor.fill_)

    def trained(searches):
        torch.manual_seed(0)
        net, x = nn.Linear(400, 400), torch.rand(4, 400)
        optimizer = bnb.optim.PagedAdamW(net.parameters())
        if searches:
            batchfit.find_max_batch(net, sample=(x, x), loss_fn=nn.MSELoss(), optimizer=optimizer, max_batch_size=64)
        net(x).square().mean().backward()
        optimizer.step()
        return net

    ours = trained(searches=True)
    assert (allocated, bnb.functional.get_paged) == ([(400, 400)] * 2, get_paged)
    assert_same_weights(ours, trained(searches=False))


def test_a_lazy_model_whose_batch_does_not_fit_is_told_what_to_do():
    (module := with_layer(nn.LazyLinear(8))).limit = 5
    with pytest.raises(batchfit.BatchFitError, match="Call the model once"):
        trainer(BatchFit(effective_batch_size="keep")).fit(module, loader())
