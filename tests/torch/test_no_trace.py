"""Whatever a step or a pipeline writes to is put back, at a bounded cost."""

import argparse
import collections
import contextlib
import dataclasses
import random
import tracemalloc
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

import batchfit
from tools.rig.failing import FailingAt

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@dataclasses.dataclass(slots=True)
class Slots:
    held: object


class ReplayBuffer:
    def __init__(self, held):
        self.held = held

    def __getitem__(self, index):
        return self.held


def advance(holder):
    holder["count"] += 1


#: For each kind of state: how to make it, write to it, and read it as plain values.
STATES = {
    "counter": (lambda: {"count": 0}, advance, dict),
    "list": (lambda: [1], lambda items: items.append(2), list),
    "deque": (lambda: collections.deque([1, 2], 2), lambda items: items.append(3), list),
    "set": (set, lambda items: items.add(len(items)), sorted),
    "array": (lambda: np.zeros(3), lambda array: np.add(array, 1, out=array), np.ndarray.tolist),
    "tensor": (lambda: torch.zeros(3), lambda tensor: tensor.add_(1), torch.Tensor.tolist),
    "random": (lambda: random.Random(0), random.Random.random, random.Random.getstate),
    "numpy": (lambda: np.random.default_rng(0), lambda rng: rng.random(), lambda rng: rng.bit_generator.state),
    "torch": (torch.Generator, lambda rng: torch.rand(1, generator=rng), lambda rng: rng.get_state().tolist()),
    "hook": (
        lambda: torch.zeros(1, requires_grad=True),
        lambda tensor: tensor.register_hook(torch.neg),
        lambda tensor: len(tensor._backward_hooks or ()),
    ),
}
#: For each way to hold state: how to wrap it, and how to get at it again.
HOLDERS = {
    "list": (lambda held: [held], lambda holder: holder[0]),
    "tuple": (lambda held: (held,), lambda holder: holder[0]),
    "dict": (lambda held: {"held": held}, lambda holder: holder["held"]),
    "slots": (Slots, lambda holder: holder.held),
    "argparse": (lambda held: argparse.Namespace(held=held), lambda holder: holder.held),
    "namespace": (lambda held: types.SimpleNamespace(held=held), lambda holder: holder.held),
    "replay buffer": (ReplayBuffer, lambda holder: holder[0]),
}
LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "dropout": nn.Dropout,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
    "traced": lambda: torch.jit.trace(nn.Linear(4, 4), torch.ones(2, 4)),
}


class Writer(nn.Module):
    def __init__(self, state, holders):
        super().__init__()
        self.kind, self.holders, self.state = state, holders, STATES[state][0]()
        for holder in holders:
            self.state = HOLDERS[holder][0](self.state)

    def innermost(self):
        state = self.state
        for holder in reversed(self.holders):
            state = HOLDERS[holder][1](state)
        return state

    def forward(self, x):
        STATES[self.kind][1](self.innermost())
        self.last_rows = len(x)
        return x


def everything(model, optimizer):
    writers = [layer for layer in model.modules() if isinstance(layer, Writer)]
    return {
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [weight.grad is not None and weight.grad.tolist() for weight in model.parameters()],
        "modes": [layer.training for layer in model.modules()],
        "state": [(STATES[layer.kind][2](layer.innermost()), sorted(vars(layer))) for layer in writers],
        "optimizer": [[value.tolist() for value in state.values()] for state in optimizer.state.values()],
        "generators": [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()],
    }


writers = st.tuples(st.sampled_from(list(STATES)), st.lists(st.sampled_from(list(HOLDERS)), max_size=3))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    parts=st.lists(writers | st.sampled_from(list(LAYERS)), min_size=2, max_size=6),
    op=st.integers(1, 300),
    error=st.sampled_from([torch.OutOfMemoryError, ZeroDivisionError, KeyboardInterrupt]),
    is_trained=st.booleans(),
)
def test_any_module_is_as_it_was_after_an_error_at_any_op(parts, op, error, is_trained):
    layers = [LAYERS[part]() if isinstance(part, str) else Writer(*part) for part in parts]
    model = nn.Sequential(nn.Linear(4, 4), *layers)
    optimizer, failing, steps = torch.optim.Adam(model.parameters()), FailingAt(op, error), []

    def train(size):
        optimizer.zero_grad()
        model.train()(torch.randn(size, 4)).square().sum().backward()
        optimizer.step()

    def step(size):
        steps.append(size)
        with failing:
            train(size)

    if is_trained:
        train(4)
    before = everything(model.eval(), optimizer)
    # TorchScript turns an error that is raised inside it into a RuntimeError without a text.
    has_script = any(isinstance(layer, torch.jit.ScriptModule) for layer in layers)
    with contextlib.suppress(error, batchfit.NothingFitsError, *[RuntimeError] * has_script):
        batchfit.find_max_batch(step, state=[model, optimizer], min_batch_size=2, max_batch_size=8, verbose=False)
    assert steps
    assert everything(model, optimizer) == before


def find(model, data=None, **options):
    data = (torch.arange(256.0).view(64, 4),) if data is None else data
    options = {"max_batch_size": 16, "min_steps_per_epoch": 1, "verbose": False} | options
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = {"compute_loss": lambda model, batch: model(batch[0]).square().sum()}
    return batchfit.find_max_batch(model, data, optimizer=optimizer, **loss | options), optimizer


@pytest.mark.parametrize("state", STATES)
def test_each_kind_of_state_in_each_kind_of_holder(state):
    model = nn.Sequential(nn.Linear(4, 4), *(Writer(state, [holder]) for holder in HOLDERS), Writer(state, []))
    before = everything(model, torch.optim.SGD(model.parameters()))
    assert everything(model, find(model)[1]) == before


@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_torchscript_as_the_whole_model(kind):
    model = LAYERS[kind]().eval()
    data = torch.randn(64, 4), torch.randn(64, 4)
    before = everything(model, torch.optim.SGD(model.parameters()))
    result, optimizer = find(model, data, compute_loss=None, loss_fn=nn.MSELoss())
    assert result.batch_size == 16
    assert everything(model, optimizer) == before


class Jitter:
    def __init__(self):
        self.random, self.calls = np.random.default_rng(0), 0

    def __call__(self, row):
        self.calls += 1
        return row + self.random.random()


class Transformed(Dataset):
    def __init__(self):
        self.transforms = [Jitter(), Jitter()]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.transforms[1](self.transforms[0](torch.zeros(4)))


class Masking:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        return (torch.stack(rows) * torch.rand(4, generator=self.generator),)


def test_generators_that_a_collator_or_a_list_of_transforms_owns():
    searched, untouched = (DataLoader(Transformed(), 8, collate_fn=Masking()) for _ in range(2))
    find(nn.Linear(4, 4), searched)
    assert searched.dataset.transforms[0].calls == 0
    torch.testing.assert_close(list(searched), list(untouched), rtol=0, atol=0)


def test_a_generator_that_a_librarys_collator_makes_on_first_use():
    collator = types.SimpleNamespace(generator=None)

    def collate(rows):
        collator.generator = collator.generator or torch.Generator().manual_seed(0)
        return (torch.stack(rows) * torch.rand(4, generator=collator.generator),)

    find(nn.Linear(4, 4), DataLoader(torch.ones(64, 4), 8, collate_fn=collate))
    assert collator.generator is None


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda: torch.full((64, 4), 2.0),
        lambda: np.full((64, 4), 2, "float32"),
        lambda: np.full((2 << 20, 4), 2, "float32"),
        lambda: [np.full(4, 2, "float32") for _ in range(30_000)],
    ],
)
def test_a_data_set_is_put_back_whole_or_not_at_all(make_rows):
    class HalvedOnFirstUse(Dataset):
        def __init__(self):
            self.rows, self.done = make_rows(), set()

        def __len__(self):
            return 64

        def __getitem__(self, index):
            if index not in self.done:
                self.rows[index] /= 2
                self.done.add(index)
            return (self.rows[index] + 0,)

    loader = DataLoader(HalvedOnFirstUse(), 8)
    find(nn.Linear(4, 4), loader)
    assert torch.cat([batch[0] for batch in loader]).unique().tolist() == [1]


@pytest.mark.parametrize("large", [lambda: torch.zeros(17 << 20), lambda: np.zeros(9 << 20)])
def test_a_write_beyond_the_bounds_is_named(large):
    class Bank(nn.Linear):
        def forward(self, x):
            self.bank[0] += 1
            return super().forward(x)

    model = Bank(4, 4)
    model.bank = large()
    with pytest.warns(batchfit.BatchFitWarning, match=r"Bank\.bank"):
        result, _ = find(model)
    assert "Bank.bank" in str(result)


def python_memory_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_sampler_of_ten_million_rows_is_not_listed(monkeypatch):
    class Zeros(Dataset):
        def __getitem__(self, index):
            return (torch.zeros(4),)

    monkeypatch.setattr(SubsetRandomSampler, "__iter__", lambda _: pytest.fail("it shuffles every key first"))
    loader = DataLoader(Zeros(), 8, sampler=SubsetRandomSampler(range(10_000_000)))
    assert find(nn.Linear(4, 4), loader)[0].steps_per_epoch == 625_000


def test_records_that_no_step_touches_are_not_copied():
    model = nn.Linear(4, 4)
    find(model)
    model.records = {key: {"tags": [key], "name": str(key)} for key in range(200_000)}
    assert python_memory_of(lambda: find(model)) < 16 << 20


def test_a_long_chain_of_objects_is_put_back_to_its_end():
    model = nn.Sequential(nn.Linear(4, 4), Writer("list", ["slots"] * 1000))
    find(model)
    assert model[1].innermost() == [1]
