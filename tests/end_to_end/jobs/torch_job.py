"""Finds a size against the real allocator, and trains at it. Arguments: job, device, way (see `capping.py`)."""

import os
import subprocess
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import batchfit
from tools.rig.capping import CARD_CAP, cap_card, cap_process, options_for, report, workspace_bytes

job, device, way = sys.argv[1:]
ON_CARD = device == "cuda"
SIDE, STEPS = (128, 20) if ON_CARD else (32, 5)
OPTIONS = options_for(way)
if ON_CARD and job != "shared":
    cap_card("torch")


def cnn():
    blocks = [(nn.Conv2d(before, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for before in (3, 32)]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)).to(device)


def images(size):
    return torch.randn(size, 3, SIDE, SIDE, device=device), torch.randint(10, (size,), device=device)


def classify(model, batch):
    torch.empty(workspace_bytes(way, len(batch[0])), dtype=torch.uint8, device=device)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def search_and_train(model, batch_of, loss, allowance, autocast=None, steps=STEPS):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    scaler = torch.amp.GradScaler(device, enabled=autocast is torch.float16)

    def train(size):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            value = loss(model.train(), batch_of(size))
        optimizer.zero_grad()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()

    def updates():
        return max((int(state["step"]) for state in optimizer.state.values()), default=0)

    train(2)
    if not ON_CARD:
        cap_process(allowance)
    result = batchfit.find_max_batch(
        model, sample=batch_of(2), optimizer=optimizer, autocast=autocast, **{"compute_loss": loss} | OPTIONS
    )
    before = updates()
    for _ in range(steps):
        train(result.batch_size)
    trained = updates() - before
    try:
        train(int(1.5 * result.batch_size) + 2)
        wasteful = True
    except RuntimeError as error:
        wasteful = not batchfit.is_oom(error)
    report(result, trained=trained, wasteful=wasteful)


def under_lightning():
    import lightning.pytorch as pl

    from batchfit.lightning import BatchFit, Tuner

    class Images(Dataset):
        def __len__(self):
            return 2000

        def __getitem__(self, index):
            return torch.ones(3, SIDE, SIDE), index % 10

    class Module(pl.LightningModule):
        def __init__(self, batch_size):
            super().__init__()
            self.net, self.batch_size, self.sizes = cnn(), batch_size, []

        def training_step(self, batch, batch_idx):
            self.sizes.append(len(batch[0]))
            return classify(self.net, batch)

        def train_dataloader(self):
            return DataLoader(Images(), self.batch_size)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def trainer(*callbacks):
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        return pl.Trainer(
            accelerator=device, devices=1, max_epochs=1, callbacks=list(callbacks), limit_train_batches=4, **off
        )

    trainer().fit(Module(2))
    if not ON_CARD:
        cap_process(150)
    model = Module(len(Images()))
    if job == "variable":
        os.environ["BATCHFIT"] = "1"
    fitted = trainer(*[BatchFit(**OPTIONS)] * (job == "callback"))
    if job == "tuner":
        Tuner(fitted).scale_batch_size(model, **OPTIONS)
    fitted.fit(model)
    result = next(each.result for each in fitted.callbacks if hasattr(each, "result"))
    assert set(model.sizes) == {result.batch_size}
    report(result, trained=fitted.global_step)


def beside_another_process():
    """The driver refuses here, where in the other jobs torch's own cap does."""
    floats = (torch.cuda.mem_get_info()[0] - CARD_CAP) // 4
    hog = f"import sys, torch; x = torch.empty({floats}, device=0); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hog], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        search_and_train(cnn(), images, classify, 0)


if job == "cnn":
    search_and_train(cnn(), images, classify, 150)
elif job == "float16":
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Flatten(), nn.AdaptiveAvgPool1d(10)).to(device)
    rows = SIDE * SIDE
    search_and_train(
        model, lambda size: (torch.randn(size, rows, 16, device=device), images(size)[1]), classify, 60, torch.float16
    )
elif job == "compiled":
    # On a CPU the cap would also bind the C++ compiler, so the graphs run without it there.
    search_and_train(torch.compile(cnn(), backend="inductor" if ON_CARD else "aot_eager"), images, classify, 200)
elif job == "many_ops":
    # The profiler's records of this step would by themselves be more than the cap leaves.
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(500)))
    search_and_train(model, lambda size: (torch.randn(size, 8), torch.zeros(size).long()), classify, 40, steps=2)
elif job == "shared":
    beside_another_process()
elif job == "distilgpt2":
    from transformers import AutoModelForCausalLM

    def text(size):
        tokens = torch.randint(50_000, (size, 32))
        return {"input_ids": tokens, "labels": tokens}

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    OPTIONS |= {"compute_loss": None}  # by its own `.loss`
    search_and_train(model, text, lambda model, batch: model(**batch).loss, 700, steps=1)
else:
    under_lightning()
