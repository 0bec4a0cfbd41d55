"""What a search costs on several gloo ranks, and how near it comes to the limit of a model that must be sharded."""

import datetime
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import batchfit
from benchmarks import harness
from tools.processes import let_gloo_finish_at_exit, torchrun

WIDTH, TOKENS = 512, 16
#: Blocks, and the MiB that each rank may take. The large model has 96 MiB of weights, and four times that in training.
SMALL, LARGE = (2, 250), (12, 360)
OUT_OF_MEMORY = ("allocate memory", "MemoryError", "bad_alloc", "could not create a primitive", "oneDNN hit")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, hidden):
        return hidden + self.inner(hidden)


def built(wrapper, blocks):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(blocks)))
    if wrapper == "DDP":
        model = DistributedDataParallel(model)
    if wrapper == "FSDP":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), 1e-4)


def loss_of(model, batch):
    return model(batch[0].expand(-1, TOKENS, WIDTH).clone()).square().mean()


def loader(size, rows_per_rank):
    data = TensorDataset(torch.rand(rows_per_rank * dist.get_world_size(), 1, 1))
    return DataLoader(data, size, sampler=DistributedSampler(data))


def train(model, optimizer, batches):
    rows = 0
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        rows += len(batch[0])
    return rows


def collectives_so_far():
    """Each backend's own count, so it owes nothing to batchfit."""
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def searched(model, optimizer, mode):
    data, before, started = loader(8, 1024), collectives_so_far(), time.perf_counter()
    result = batchfit.find_max_batch(model, data, optimizer=optimizer, compute_loss=loss_of, mode=mode, verbose=False)
    cost = {"seconds": time.perf_counter() - started, "collectives": collectives_so_far() - before}
    return result, {"size": result.batch_size, "trials": len(result.trials), **cost}


def job(wrapper, blocks, cap, task, setting):
    let_gloo_finish_at_exit()
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    train(*built(wrapper, 1), loader(2, 4))  # loads what is lazy
    harness.cap_process(int(cap))
    model, optimizer = built(wrapper, int(blocks))
    if task == "steps":
        return {"rows": train(model, optimizer, loader(int(setting), 3 * int(setting)))}
    if task == "epoch by step":

        def step(size):
            train(model, optimizer, [(torch.rand(size, 1, 1),)])

        size = batchfit.find_max_batch(step, state=[model, optimizer], verbose=False).batch_size
        return {"size": size, "rows": train(model, optimizer, loader(size, 1024))}
    result, facts = searched(model, optimizer, setting)
    if task == "epoch":
        facts["rows"] = train(model, optimizer, loader(result.batch_size, 1024))
    return facts


def launched(ranks, wrapper, model, task, setting):
    """What the first rank reports. None if a rank ran out of memory."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        ended = torchrun("benchmarks.ranks", report, wrapper, *model, task, setting, ranks=ranks, check=False)
        if ended.returncode and not any(sign in ended.stderr for sign in OUT_OF_MEMORY):
            raise RuntimeError(ended.stderr[-3000:])
        return None if ended.returncode else json.loads(report.read_text())


def cost_of_searching():
    harness.print_header("wrapper", "ranks", "mode", "answer", "trials", "collectives", "seconds (of one rank)")
    for wrapper in ("DDP", "FSDP"):
        for mode in ("auto", "binsearch"):
            runs = {ranks: launched(ranks, wrapper, SMALL, "search", mode) for ranks in (1, 2, 4)}
            for ranks, run in runs.items():
                if not run:
                    harness.print_row(wrapper, ranks, mode, "ended with an error", "", "", "")
                    continue
                seconds = f"{run['seconds']:.1f}" + (f" ({run['seconds'] / runs[1]['seconds']:.2f})" if runs[1] else "")
                harness.print_row(wrapper, ranks, mode, run["size"], run["trials"], run["collectives"], seconds)


def too_large_for_one_rank():
    print()
    harness.print_header(
        "target", "one row on one rank", "true limit on two", "answer", "rows of the epoch trained by each"
    )
    alone = launched(1, "none", LARGE, "steps", 1)
    low, high = 0, 256
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if launched(2, "FSDP", LARGE, "steps", middle) else (low, middle)
    for target, task in (("the module", "epoch"), ("the loop's step", "epoch by step")):
        run = launched(2, "FSDP", LARGE, task, "auto")
        outcome = (f"{run['size']} ({run['size'] / low:.0%})", f"{run['rows']:,} of 1,024") if run else ("failed", 0)
        harness.print_row(target, "fits" if alone else "out of memory", low, *outcome)


if __name__ == "__main__" and "RANK" in os.environ:
    reported = job(*sys.argv[2:])
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(reported))
elif __name__ == "__main__":
    harness.print_machine()
    cost_of_searching()
    too_large_for_one_rank()
