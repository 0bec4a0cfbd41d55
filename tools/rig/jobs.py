"""Training jobs at real scale, each drawn from a seed."""

import dataclasses
import functools
import random
from collections.abc import Callable

import torch
from torch.nn import functional

from tools.rig import networks
from tools.rig.cuda_allocator import MIB, CudaAllocator

GIB = 1 << 30
CARDS = (8, 12, 16, 24, 40, 48, 80)
#: What the CUDA context and the libraries' kernels take, outside the allocator.
CONTEXT = 600 * MIB


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    network: Callable
    #: The shapes of one row of the input, and of its target. An input of one axis is tokens.
    row: tuple
    target: tuple
    card_gib: int = 16
    dtype: torch.dtype = torch.float32
    uses_sgd: bool = False
    is_fused: bool = False
    neighbour_gib: int = 0

    def __str__(self):
        shape, dtype = "x".join(map(str, self.row)), str(self.dtype).removeprefix("torch.")
        return f"{self.name}, {shape}, {dtype}, {self.card_gib - self.neighbour_gib} of {self.card_gib} GiB"

    def card(self, **traits):
        return CudaAllocator(self.card_gib * GIB, CONTEXT + self.neighbour_gib * GIB, **traits)

    def model(self, device="meta"):
        with torch.device(device):
            torch.set_default_dtype(self.dtype)
            try:
                return self.network()
            finally:
                torch.set_default_dtype(torch.float32)

    def optimizer(self, model):
        """With `foreach`, which is the default on a card only."""
        if self.uses_sgd:
            return torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, foreach=True)
        if self.is_fused and not next(model.parameters()).is_meta:  # which has no fused kernel
            return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        return torch.optim.AdamW(model.parameters(), 1e-5, foreach=True)

    def batch(self, size, device="meta"):
        dtype = torch.long if len(self.row) == 1 else self.dtype
        inputs = torch.zeros(size, *self.row, dtype=dtype, device=device)
        return inputs, torch.zeros(size, *self.target, dtype=torch.long, device=device)


def loss_of(logits, targets):
    return functional.cross_entropy(logits, targets.flatten() if logits.ndim == 2 else targets)


def text_job(name, network, shape, vocabulary, length, **settings):
    name = f"{name} {shape[0]}x{shape[1]}, {vocabulary:,} words"
    return Job(name, functools.partial(network, *shape, vocabulary), (length,), (length,), **settings)


def _gpt2(pick):
    shape = pick([(12, 768), (24, 1024), (36, 1280)])
    return text_job("GPT-2", networks.gpt2, shape, pick([50_257, 100_277]), pick([256, 512, 1024]))


def _llama(pick):
    shape = pick([(12, 768, 2048), (16, 2048, 8192), (22, 2048, 5632), (28, 3072, 8192)])
    return text_job("Llama", networks.llama, shape, pick([32_000, 128_256]), pick([256, 512, 1024]))


def _bert(pick):
    return text_job("BERT", networks.bert, pick([(12, 768), (24, 1024)]), 30_522, pick([128, 512]))


def _resnet(pick):
    side = pick([160, 224, 320])
    return Job("ResNet-50", networks.resnet50, (3, side, side), (), uses_sgd=True)


def _vit(pick):
    (layers, width), side = pick([(12, 768), (24, 1024)]), pick([224, 384])
    network = functools.partial(networks.VisionTransformer, layers, width)
    return Job(f"ViT {layers}x{width}", network, (3, side, side), ())


def _unet(pick):
    side = pick([128, 256, 512])
    return Job("U-Net", functools.partial(networks.UNet, 21), (3, side, side), (side, side))


FAMILIES = {"GPT-2": _gpt2, "Llama": _llama, "BERT": _bert, "ResNet-50": _resnet, "ViT": _vit, "U-Net": _unet}


def family_of(seed):
    return list(FAMILIES)[seed % len(FAMILIES)]


def seeded_job(seed):
    """Drawn again until weights, gradients and Adam's state take no more than half of the card."""
    pick = random.Random(seed).choice
    while True:
        job = dataclasses.replace(
            FAMILIES[family_of(seed)](pick),
            card_gib=pick(CARDS),
            dtype=pick([torch.float32, torch.bfloat16]),
            neighbour_gib=pick([0, 0, 0, 2]),
        )
        weights = sum(weight.nbytes for weight in job.model().parameters())
        if 4 * weights <= (job.card_gib - job.neighbour_gib) * GIB / 2:
            return job


SMALL_JOB = text_job("GPT-2", networks.gpt2, (4, 512), 16_000, 256, card_gib=8)
#: Optimizer state that is made at full size pins the segments of their logits, so a warm trial overrates them.
PINNING_JOBS = (
    text_job("Llama", networks.llama, (12, 768, 2048), 128_256, 1024, card_gib=16, dtype=torch.bfloat16),
    text_job("Llama", networks.llama, (16, 2048, 8192), 128_256, 512, card_gib=40),
)
