"""What the jobs on several ranks share. Each is a list of scenarios, run in one launch since launches are slow."""

import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tools.processes import freeze_imports, let_gloo_finish_at_exit

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
_SCENARIOS = []


def start():
    """A rank that is left waiting fails after this time-out."""
    freeze_imports()
    let_gloo_finish_at_exit()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))


def scenario(function):
    _SCENARIOS.append(function)
    return function


def run_scenarios():
    """Those named on the command line, or else all."""
    for function in _SCENARIOS:
        if function.__name__ in sys.argv[1:] or not sys.argv[1:]:
            function()
            dist.barrier()
            print(f"rank {RANK} passed {function.__name__}\n", end="", flush=True)


class Gate(nn.Module):
    """Raises a stand-in error for a batch of more than `rows`, in the forward or the backward pass."""

    def __init__(self, rows=10**9, in_backward=False):
        super().__init__()
        self.rows, self.in_backward = rows, in_backward

    def forward(self, hidden):
        def fail(*_):
            raise torch.OutOfMemoryError

        if len(hidden) > self.rows and self.in_backward and hidden.requires_grad:
            hidden.register_hook(fail)
        elif len(hidden) > self.rows:
            fail()
        return hidden


class Network(nn.Module):
    def __init__(self, gate=None, has_unused=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 3)
        self.gate, self.unused = gate or Gate(), nn.Linear(3, 3) if has_unused else None

    def forward(self, inputs):
        return self.head(self.second(self.gate(self.first(inputs).tanh())).tanh())


def rows(count=480, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator))


def dealt_out(size=8, count=480, replicas=WORLD, rank=RANK):
    return DataLoader(data := rows(count), size, sampler=DistributedSampler(data, replicas, rank))


def train(model, optimizer, loader):
    for inputs, target in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()


def everyones(value):
    dist.all_gather_object(values := [None] * WORLD, value)
    return values


def weights_of(model):
    whole = (getattr(weight, "full_tensor", lambda weight=weight: weight)() for weight in model.state_dict().values())
    return torch.cat([weight.flatten() for weight in whole])


def assert_same_run(ours, plain, tolerance=0):
    """And the same on all ranks."""
    weights = weights_of(ours)
    torch.testing.assert_close(weights, weights_of(plain), rtol=0, atol=tolerance)
    assert all(torch.equal(weights, other) for other in everyones(weights))


def assert_one_answer(result):
    fields = ("batch_size", "effective_batch_size", "val_batch_size", "lr_factor", "steps_per_epoch", "limited_by")
    assert len(set(everyones(tuple(getattr(result, name) for name in fields)))) == 1
