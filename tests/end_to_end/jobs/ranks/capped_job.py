"""Each rank is under a real cap, in MiB by its node, searches with the default options, and trains an epoch.

Arguments: "ddp" or "fsdp", and the caps.
"""

import os
import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import batchfit
from batchfit._trial import host_memory
from tests.end_to_end.jobs.ranks import common
from tools.rig.capping import cap_process, report


class Wide(common.Network):
    """A row takes about 1 MiB."""

    def forward(self, inputs):
        sharers.add(host_memory._sharers)
        return super().forward(inputs[:, None].expand(-1, 4096, -1)).mean(1)


def wrapped(model):
    if sys.argv[1] == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (common.WORLD,))
    return [fully_shard(part, mesh=mesh) for part in (model.first, model.second, model)][-1]


common.start()
sharers, model = set(), wrapped(Wide())
optimizer, loader = torch.optim.AdamW(model.parameters()), common.dealt_out(8, 600 * common.WORLD)
common.train(model, optimizer, common.dealt_out(2, 4 * common.WORLD))
cap_process(int(sys.argv[2:][int(os.environ["GROUP_RANK"])]))
result = batchfit.find_max_batch(model, loader, optimizer=optimizer, loss_fn=nn.CrossEntropyLoss())
common.assert_one_answer(result)
common.train(model, optimizer, batchfit.rebatch(loader, result))
common.assert_same_run(model, model)
steps = int(optimizer.state[next(model.parameters())]["step"]) - 2
largest = max(trial.batch_size for trial in result.trials if trial.fits)
report(
    result, rank=common.RANK, effective=result.effective_batch_size, steps=steps, largest=largest, sharers=max(sharers)
)
