"""Two gloo ranks on loopback, where memory runs out in mid-run. Argument: "loop", "lightning" or "collective"."""

import contextlib
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import batchfit
from tools.processes import freeze_imports, let_gloo_finish_at_exit
from tools.rig.failing import Narrow

freeze_imports()
let_gloo_finish_at_exit()

PLACES = ("before", "forward", "loss", "backward")
SETTINGS = ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True})


class Model(nn.Module):
    def __init__(self, has_unused):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 300))
        self.narrow, self.last = Narrow(), nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
        self.unused = nn.Linear(2, 2) if has_unused else None
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, x):
        return self.last(self.narrow(self.first(x + self.shift.clone())))


def train(settings, accumulation, calls, place=None, failing_ranks=(), first_step=0):
    model, before, after = Model("find_unused_parameters" in settings).double(), Narrow(), Narrow()
    wrapper = DistributedDataParallel(model, bucket_cap_mb=0.1, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)

    def compute_loss(wrapper, x):
        return sum(after(wrapper(before(x) + call)).square().mean() for call in range(calls))

    guard, generator = batchfit.Guard(wrapper, compute_loss), torch.Generator().manual_seed(dist.get_rank())
    for step in range(4):
        if step == first_step and dist.get_rank() in failing_ranks:
            narrow = {"before": before, "loss": after}.get(place, model.narrow)
            narrow.rows, narrow.in_backward = 3, place == "backward"
        updates = (step + 1) % accumulation == 0
        with contextlib.nullcontext() if updates else wrapper.no_sync():
            guard.backward(torch.randn(10, 4, generator=generator).double(), 1 / accumulation)
        if updates:
            optimizer.step()
            optimizer.zero_grad()
    assert bool(guard.recoveries) == (dist.get_rank() in failing_ranks)
    return model.state_dict()


def loops(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    runs = 0
    for shape in [*itertools.product(SETTINGS, (1, 2), [1]), ({}, 1, 2)]:
        undisturbed = train(*shape)
        for failure in itertools.product(PLACES, [(1,), (0, 1)], (0, 1)):
            torch.testing.assert_close(
                train(*shape, *failure), undisturbed, rtol=0, atol=1e-13, msg=f"{shape} {failure}"
            )
            runs += 1
    print(f"rank {rank}: {runs} runs were exact")
    dist.destroy_process_group()


def lightning(has_collective):
    import lightning.pytorch as pl

    from tests.lightning.modules import loader, sizer, trainer

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(has_unused=False)

        def training_step(self, batch, batch_idx, name="loss"):
            loss = self.model(batch[0]).square().mean()
            self.log(name, loss, on_step=True, on_epoch=True, sync_dist=True)
            return self.all_gather(loss, sync_grads=True).mean() if has_collective else loss

        def validation_step(self, batch, batch_idx):
            self.training_step(batch, batch_idx, "val_loss")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    def fit(in_backward):
        def squeeze(trainer, module, *_):
            if trainer.global_rank and in_backward is not None:
                module.model.narrow.rows, module.model.narrow.in_backward = 3, in_backward

        squeezer = pl.callbacks.LambdaCallback(on_train_batch_end=squeeze)
        fitter = trainer(callback := sizer(10), squeezer, devices=2, strategy="ddp", accumulate_grad_batches=2)
        fitter.fit(module := Module(), loader(10, 120), loader(10, 60))
        assert bool(callback.recoveries) == (in_backward is not None and fitter.global_rank == 1)
        return [module.state_dict(), dict(fitter.callback_metrics)]

    undisturbed = fit(None)
    for in_backward in (False, True):
        torch.testing.assert_close(fit(in_backward), undisturbed)
    print(f"rank {dist.get_rank()}: 2 runs were exact")


if __name__ == "__main__":
    if sys.argv[1] == "loop":
        torch.multiprocessing.spawn(loops, (os.path.abspath("store"),), nprocs=2)
    else:
        lightning(has_collective=sys.argv[1] == "collective")
