"""Sizes a model on several ranks, and trains an epoch: `torchrun --nproc-per-node 2 examples/distributed.py fsdp`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import batchfit

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
torch.get_device_module(device).set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 1)).to(device)
if sys.argv[1:] == ["fsdp"]:
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
else:
    model = DistributedDataParallel(model)
optimizer, loss_fn = torch.optim.AdamW(model.parameters()), nn.MSELoss()
inputs = torch.rand(40_000, 32)
data = TensorDataset(inputs, inputs.amax(1, keepdim=True))
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))

result = batchfit.find_max_batch(model, loader, optimizer=optimizer, loss_fn=loss_fn, objective="quality")
loader = batchfit.rebatch(loader, result)
batchfit.scale_learning_rate(optimizer, result)

for batch, target in loader:
    optimizer.zero_grad()
    loss = loss_fn(model(batch.to(device)), target.to(device))
    loss.backward()
    optimizer.step()
print(f"rank {dist.get_rank()} took {len(loader)} steps, to a loss of {loss.item():.4f}\n", end="")
dist.destroy_process_group()
