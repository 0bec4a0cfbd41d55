"""Four ranks in two dimensions: FSDP beside tensor parallelism, and FSDP within replicas."""

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import batchfit
from batchfit.lightning import BatchFit
from tests.end_to_end.jobs.ranks import common
from tests.end_to_end.jobs.ranks.common import RANK, Gate, Network, assert_one_answer, assert_same_run, scenario
from tests.end_to_end.jobs.ranks.modules import Module, fit, loaders


def uneven_gate():
    return Gate((200, 100, 300, 40)[RANK], in_backward=RANK % 2)


def spread(network, mesh):
    parallelize_module(network, mesh["tensor_parallel"], {"first": ColwiseParallel(), "second": RowwiseParallel()})
    return fully_shard(network, mesh=mesh["data_parallel"]) if mesh["data_parallel"].size() > 1 else network


@scenario
def the_call_counts_data_parallel_ranks_only():
    def mesh(*shape):
        return init_device_mesh("cpu", shape, mesh_dim_names=("data_parallel", "tensor_parallel"))

    square, row = mesh(2, 2), mesh(1, 4)
    layouts = [
        (lambda network: spread(network, square), 2, RANK // 2),
        (lambda network: spread(network, row), 1, 0),
        (lambda network: fully_shard(network, mesh=square), 4, RANK),
    ]
    for wrap, replicas, place in layouts:
        ours, plain = wrap(Network(uneven_gate())), wrap(Network())
        optimizers = [torch.optim.AdamW(model.parameters(), 0.01, foreach=False) for model in (ours, plain)]
        loader = common.dealt_out(8, 960, replicas, place)
        result = batchfit.find_max_batch(ours, loader, optimizer=optimizers[0], loss_fn=nn.CrossEntropyLoss())
        assert_one_answer(result)
        assert 34 <= result.batch_size <= 40
        assert result.effective_batch_size == replicas * result.batch_size
        assert "real ones" not in str(result)
        for model, optimizer in zip((ours, plain), optimizers, strict=True):
            common.train(model, optimizer, batchfit.rebatch(loader, result))
        assert_same_run(ours, plain)


@scenario
def lightning_counts_data_parallel_ranks_only():
    class Spread(Module):
        def configure_model(self):
            spread(self.net, self.device_mesh)

    ours, plain = Spread(uneven_gate()), Spread()
    callback = BatchFit(objective="memory", min_steps_per_epoch=1, lr_scaling=None)
    fit(ours, ModelParallelStrategy(2, 2), loaders(8), callback)
    assert_one_answer(result := callback.result)
    assert (result.effective_batch_size, result.base_batch_size) == (2 * result.batch_size, 16)
    assert 2 * result.steps_per_epoch == len(ours.sizes)
    fit(plain, ModelParallelStrategy(2, 2), loaders(result.batch_size, result.val_batch_size))
    assert_same_run(ours, plain)


common.start()
common.run_scenarios()
