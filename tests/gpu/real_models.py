"""Models from other libraries, with random weights. Arguments: the job, and "cuda" or "cpu".

On a GPU a job has its real size, and runs out of memory as written. On a CPU it is tiny, and only shows that the code
runs. Each job checks itself, and prints what batchfit chose.
"""

import dataclasses
import functools
import os
import random
import sys
import time

import lightning.pytorch as pl
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import batchfit
from batchfit.lightning import BatchFit
from tools.rig import capping

JOB, DEVICE = sys.argv[1:]
ON_GPU = DEVICE == "cuda"
CAP_MIB = 4096
#: How far the change of the weights may be from the uncapped run's, as a share of that. 16 bits round coarsely.
TOLERANCE = {"32": 0.01, "bf16": 0.05, "fp16": 0.05}


def sized(real, tiny):
    return real if ON_GPU else tiny


@functools.cache
def vision():
    from tools.vision import timm, torchvision

    return torchvision, timm


class Images(Dataset):
    def __init__(self, count, side):
        self.count, self.pixels = count, torch.rand(16, 3, side, side, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.pixels[index % 16], index % 10


class Module(pl.LightningModule):
    def __init__(self, make_network, loss=None, learning_rate=0.01):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.loss, self.learning_rate = make_network(), loss or classify, learning_rate

    def training_step(self, batch, batch_idx):
        return self.loss(self.network, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate, momentum=0.9)


def classify(network, batch):
    return functional.cross_entropy(network(batch[0]), batch[1])


def weights_of(model):
    return torch.cat([each.detach().float().cpu().flatten() for each in model.parameters() if each.requires_grad])


@dataclasses.dataclass
class Run:
    change: torch.Tensor
    updates: int
    seconds: float
    finder: object


def timed(model, train):
    before, started = weights_of(model), time.perf_counter()
    updates, finder = train()
    return Run(weights_of(model) - before, updates, time.perf_counter() - started, finder)


def lightning_run(module, loader, callback, bits="32", **arguments):
    precision = {"32": "32", "bf16": "bf16-mixed", "fp16": sized("16-mixed", "bf16-mixed")}[bits]
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(
        accelerator=DEVICE, devices=1, max_epochs=1, precision=precision, callbacks=callback, **off | arguments
    )

    def train():
        trainer.fit(module, loader)
        return trainer.global_step, callback

    return timed(module, train)


def report(result, **facts):
    errors = sum(trial.outcome == "out of memory" for trial in result.trials)
    facts = {"recomputed": len(result.recomputed), "trials": len(result.trials), "errors": errors} | facts
    details = ", ".join(f"{name} {value:.3g}" for name, value in facts.items())
    size = f"{result.batch_size} x {result.accumulation_steps}"
    print(f"VERDICT {size}, limited by {result.limited_by} on {result.device}; {details}")


def keeps_the_update(run, tolerance):
    """`run(has_batchfit)` trains. Without a cap it gives the weights that batchfit must reach under one."""
    uncapped = run(False)
    if ON_GPU:
        capping.cap_torch(DEVICE, CAP_MIB)
        with pytest.raises(torch.OutOfMemoryError):
            run(False)
    ours = run(True)
    distance = float((ours.change - uncapped.change).norm() / uncapped.change.norm())
    times = {"seconds": ours.seconds, "uncapped seconds": uncapped.seconds}
    report(ours.finder.result, recoveries=len(ours.finder.recoveries), distance=distance, **times)
    assert ours.updates == uncapped.updates
    assert ours.change.isfinite().all()
    assert tolerance is None or distance < tolerance


def keep(has_batchfit):
    return BatchFit(effective_batch_size="keep") if has_batchfit else None


def resnet_50():
    """BatchNorm mixes the samples, so only recomputing gives the same update."""
    size = sized(96, 4)
    make = functools.partial(vision()[0].models.resnet50, num_classes=10, zero_init_residual=True)
    loader = DataLoader(Images(3 * size, sized(224, 32)), size)
    keeps_the_update(lambda ours: lightning_run(Module(make), loader, keep(ours)), TOLERANCE["32"])


def faster_rcnn():
    """Lists of images of several sizes, with a dict of boxes for each. It samples anchors, so weights will differ."""
    side, size = sized(800, 64), sized(12, 2)
    counts = sized({}, {"rpn_post_nms_top_n_train": 4, "rpn_pre_nms_top_n_train": 4, "box_batch_size_per_image": 4})

    def make():
        detector = vision()[0].models.detection.fasterrcnn_resnet50_fpn
        return detector(weights_backbone=None, num_classes=3, min_size=side, max_size=2 * side, **counts)

    def sample(index):
        boxes = torch.tensor([[4.0, 4.0, 30.0 + box, 40.0] for box in range(1 + index % 3)]) * side / 64
        return torch.rand(3, side, side + index % 3 * side // 8), {"boxes": boxes, "labels": boxes[:, 0].gt(0).long()}

    def loss(network, batch):
        return sum(network(*batch).values())

    samples = [sample(index) for index in range(3 * size)]
    loader = DataLoader(samples, size, collate_fn=lambda rows: tuple(map(list, zip(*rows, strict=True))))
    keeps_the_update(lambda ours: lightning_run(Module(make, loss, 1e-4), loader, keep(ours), "fp16"), None)


def make_vit():
    return vision()[1].create_model("vit_small_patch16_224", img_size=sized(224, 32), depth=sized(6, 1), num_classes=10)


def vit(**compiling):
    """The one call, and then a plain loop at its answer, with nothing to catch an error."""
    model = make_vit().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    compiled = torch.compile(model, **sized(compiling, {"backend": "eager"})) if compiling else model

    def batch_of(size):
        side = sized(224, 32)
        return torch.rand(size, 3, side, side, device=DEVICE), torch.randint(10, (size,), device=DEVICE)

    if ON_GPU:
        capping.cap_torch(DEVICE, CAP_MIB)
    started = time.perf_counter()
    options = {"compute_loss": classify, "optimizer": optimizer, "max_batch_size": sized(None, 4)}
    result = batchfit.find_max_batch(compiled, sample=batch_of(2), autocast=torch.bfloat16, **options)
    seconds = time.perf_counter() - started
    for _ in range(sized(10, 1)):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = classify(compiled, batch_of(result.batch_size))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    share = torch.cuda.max_memory_reserved() / (CAP_MIB << 20) if ON_GPU else 1
    report(result, seconds=seconds, **{"share of the cap": share})
    assert share > 0.7


def in_a_process_group(strategy):
    """NCCL takes one rank for each GPU, so the group has one."""
    size = sized(256, 4)
    loader = DataLoader(Images(3 * size, sized(224, 32)), size)

    def run(ours):
        return lightning_run(Module(make_vit), loader, keep(ours), "bf16", strategy=strategy)

    keeps_the_update(run, TOLERANCE["bf16"])
    assert torch.distributed.get_backend() == sized("nccl", "gloo")


def language_model(make_model, bits, size, length):
    import transformers

    from batchfit.transformers import attach
    from tools.rig.fine_tuning import pad

    lengths = random.Random(0)
    tokens = torch.randint(100, (3 * size, length), generator=torch.Generator().manual_seed(0)).tolist()
    samples = [{"input_ids": row[: lengths.randint(length // 8, length)]} for row in tokens]

    def run(has_batchfit):
        transformers.set_seed(0)
        # Adam would blow the rounding of a gradient near 0 up to a whole step.
        recipe = {"per_device_train_batch_size": size, "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.01}
        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": not ON_GPU}
        arguments = transformers.TrainingArguments("run", **recipe, **quiet, **{bits: ON_GPU})
        trainer = transformers.Trainer(make_model(transformers), arguments, pad, samples)
        finder = attach(trainer) if has_batchfit else None
        return timed(trainer.model, lambda: (trainer.train().global_step, finder))

    keeps_the_update(run, TOLERANCE[bits])


def gpt2():
    def make(transformers):
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        shape = sized({}, {"n_layer": 1, "n_embd": 24, "vocab_size": 100})
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**no_dropout, **shape))

    language_model(make, "fp16", sized(16, 4), sized(512, 16))


def llama_with_lora():
    import peft

    def make(transformers):
        width = sized(1024, 32)
        shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": sized(8, 1)}
        config = transformers.LlamaConfig(num_attention_heads=8, vocab_size=sized(32_000, 100), **shape)
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(task_type="CAUSAL_LM"))

    language_model(make, "bf16", sized(16, 4), sized(512, 16))


def largest_on_the_whole_gpu(make_network, samples, **loading):
    loader = DataLoader(samples, 2, **loading)
    callback = BatchFit(objective="memory", recover=False, max_batch_size=sized(None, 4))
    run = lightning_run(Module(make_network), loader, callback, limit_train_batches=1.0, max_steps=3)
    report(callback.result, seconds=run.seconds)
    assert run.updates == 3
    assert run.change.isfinite().all()
    return callback.result


def index_limits():
    """Long before the GPU is full, the activations have 2^31 values, which some kernels cannot index."""

    def make():
        resized = (nn.Upsample(scale_factor=4, mode="bilinear"), nn.ReflectionPad2d(1), nn.MaxPool2d(4))
        return nn.Sequential(nn.Conv2d(3, 64, 3), *resized, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))

    largest_on_the_whole_gpu(make, Images(1 << 20, sized(64, 8)))


def host_memory():
    """A sample is decoded to far more than reaches the GPU, so the host's memory ends first."""
    decoded = sized(psutil.virtual_memory().total // 512, 1024)

    class Decoded(Images):
        def __getitem__(self, index):
            return torch.ones(decoded, dtype=torch.uint8), *super().__getitem__(index)

    def collate(rows):
        return torch.utils.data.default_collate([row[1:] for row in rows])

    def make():
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10))

    assert largest_on_the_whole_gpu(make, Decoded(1 << 14, 8), collate_fn=collate).batch_size < 512


JOBS = {
    "llama_with_lora": llama_with_lora,
    "gpt2": gpt2,
    "resnet_50": resnet_50,
    "faster_rcnn": faster_rcnn,
    "vit": vit,
    "vit_compiled": functools.partial(vit, mode="default"),
    "vit_with_cuda_graphs": functools.partial(vit, mode="reduce-overhead"),
    "nccl": functools.partial(in_a_process_group, "ddp"),
    "index_limits": index_limits,
    "host_memory": host_memory,
}
os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
JOBS[JOB]()
