"""Losses that do not add up, and steps that talk to the other ranks, make their own updates on two ranks."""

import copy
import math

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, default_collate

import batchfit
from batchfit.lightning import BatchFit
from tests.end_to_end.jobs.ranks import common
from tests.end_to_end.jobs.ranks.common import RANK, assert_one_answer, assert_same_run, scenario
from tests.end_to_end.jobs.ranks.modules import fit
from tools.rig import losses
from tools.rig.failing import Budget


def in_a_loop(loss, limit, first_short_step, has_batch_norm, compile_with=None, **settings):
    """Only the second rank runs short."""
    model = losses.Model(has_batch_norm, depth=10 if has_batch_norm else 3).double()
    wrapper = DistributedDataParallel(torch.compile(model, backend=compile_with) if compile_with else model, **settings)
    optimizer, guard = torch.optim.SGD(model.parameters(), 0.05), batchfit.Guard(wrapper, loss, verbose=False)
    batches = [default_collate(rows) for rows in DataLoader(losses.rows_of(256)[RANK::2], 32, collate_fn=list)]
    with Budget() as budget:
        for step, batch in enumerate(batches):
            budget.limit = limit if RANK and step >= first_short_step else math.inf
            guard.backward(batch)
            optimizer.step()
            optimizer.zero_grad()
    assert bool(guard.recoveries) == bool(RANK and limit < math.inf)
    return list(model.parameters()), budget.peak


@scenario
def one_rank_recovers_in_every_way():
    for settings in ({}, {"static_graph": True}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        for loss in (losses.masked_mean, losses.dice, losses.batch_norm):
            own, peak = in_a_loop(loss, math.inf, 0, loss is losses.batch_norm, **settings)
            for share, step in ((0.45, 0), (0.45, 2), (0.97, 2)):  # the last fails in the backward pass
                ours, _ = in_a_loop(loss, share * peak, step, loss is losses.batch_norm, **settings)
                torch.testing.assert_close(ours, own, rtol=0, atol=1e-12, msg=f"{settings} {loss} {share} {step}")


@scenario
def a_compiled_rank_stays_compiled():
    def backend(graph, inputs):
        return lambda *arguments: (steps.append(len(steps)), graph(*arguments))[1]

    def loss(model, batch):
        before, value = len(steps), losses.classes(model, batch)
        were_compiled.append(len(steps) > before)
        return value

    steps, were_compiled = [], []
    own, peak = in_a_loop(losses.classes, math.inf, 0, False)
    ours, _ = in_a_loop(loss, 0.45 * peak, 1, False, backend)
    torch.testing.assert_close(ours, own, rtol=0, atol=1e-12)
    assert were_compiled[-1]


class SyncedNorm(nn.Module):
    """As SyncBatchNorm, which torch runs only on a GPU."""

    def forward(self, x):
        return x - all_reduce(x.mean(0)) / dist.get_world_size()


class Module(pl.LightningModule):
    def __init__(self, loss, is_synced=False, shards=False):
        super().__init__()
        self.model, self.loss, self.shards = losses.Model(depth=10).double(), loss, shards
        for block in self.model.blocks if is_synced else ():
            block.norm = nn.Sequential(SyncedNorm(), block.norm)

    def configure_model(self):
        for part in (*self.model.blocks, self.model) if self.shards else ():
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def recomputes_from_the_start(make_strategy, module, tolerance=1e-12):
    """The second rank has less room than the first."""
    data, callback = [DataLoader(losses.rows_of(128), 32)], BatchFit(effective_batch_size="keep", verbose=False)
    with Budget() as whole:
        own = fit(copy.deepcopy(module), make_strategy(), data, max_epochs=1)
    with Budget((0.8, 0.55)[RANK] * whole.peak):
        ours = fit(module, make_strategy(), data, callback, max_epochs=1)
    assert_one_answer(callback.result)
    assert (bool(callback.result.recomputed), callback.recoveries) == (True, [])
    assert_same_run(ours.model, own.model, tolerance)


@scenario
def a_static_graph():
    recomputes_from_the_start(lambda: DDPStrategy(static_graph=True), Module(losses.in_batch_negatives))


@scenario
def a_model_whose_layers_talk_to_the_other_ranks():
    recomputes_from_the_start(DDPStrategy, Module(losses.mean, is_synced=True))


@scenario
def fully_sharded():
    for loss in (losses.token_mean, losses.in_batch_negatives):
        recomputes_from_the_start(lambda: ModelParallelStrategy(2, 1), Module(loss, shards=True))


@scenario
def under_the_older_fsdp():
    class OnTheCpu(FSDPStrategy):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

    blocks = ModuleWrapPolicy([losses.Block])
    recomputes_from_the_start(lambda: OnTheCpu(auto_wrap_policy=blocks), Module(losses.dice), 1e-6)  # it uses float32


common.start()
common.run_scenarios()
