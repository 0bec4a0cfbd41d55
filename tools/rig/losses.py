"""Ordinary losses, on a small model whose activations are most of its memory. The benchmarks time them too."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FEATURES, CLASSES = 8, 4


class Block(nn.Module):
    def __init__(self, width, has_batch_norm):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm = nn.BatchNorm1d(2 * width) if has_batch_norm else nn.LayerNorm(2 * width)

    def forward(self, x):
        return x + self.down(F.gelu(self.norm(self.up(x).flatten(0, 1)))).view_as(x)


class Model(nn.Module):
    """Gives each token of each row a score for each class."""

    def __init__(self, has_batch_norm=False, width=24, depth=6):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(FEATURES, width), nn.Linear(width, CLASSES)
        self.blocks = nn.ModuleList(Block(width, has_batch_norm) for _ in range(depth))
        self.memory, self.updates = None, 0

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def rows_of(count, tokens=16, dtype=torch.float64):
    """The second half has what the first lacks: empty masks, ignored labels and the last class."""
    generator = torch.Generator().manual_seed(1)
    is_late = torch.arange(count)[:, None] >= count // 2

    def share(of):
        return torch.rand(count, tokens, generator=generator) < of

    tags = torch.randint(CLASSES - 1, (count, tokens), generator=generator)
    is_empty = is_late & (torch.arange(count)[:, None] % 32 < 17)
    columns = {
        "x": torch.randn(count, tokens, FEATURES, generator=generator, dtype=dtype),
        "y": tags[:, 0].masked_fill(is_late[:, 0] & share(0.3)[:, 0], CLASSES - 1),
        "tags": tags.masked_fill(share(0.3), -100),
        "pixels": tags.masked_fill(is_late & share(0.4), 255),
        "mask": (share(0.6) & ~is_empty).to(dtype),
        "late_mask": (~(is_late & share(0.4)) & ~is_empty).to(dtype),
    }
    return [{name: column[row] for name, column in columns.items()} for row in range(count)]


def pooled(model, x):
    return model(x).mean(1)


def errors(model, batch):
    return (model(batch["x"]) - batch["x"][..., :CLASSES]).square().mean(2)


def mean(model, batch):
    return errors(model, batch).mean()


def summed(model, batch):
    return errors(model, batch).sum() / 500


def classes(model, batch):
    return F.cross_entropy(pooled(model, batch["x"]), batch["y"])


def token_mean(model, batch):
    return F.cross_entropy(model(batch["x"])[:, :-1].flatten(0, 1), batch["tags"][:, 1:].flatten())


def masked_mean(model, batch):
    return (errors(model, batch) * batch["mask"]).sum() / batch["mask"].sum()


def late_mask(model, batch):
    return (errors(model, batch) * batch["late_mask"]).sum() / batch["late_mask"].sum()


def selected_mean(model, batch):
    return errors(model, batch)[batch["late_mask"].bool()].mean()


def class_weights(model, batch):
    weights = torch.tensor([1, 1, 1, 9], dtype=batch["x"].dtype, device=batch["x"].device)
    return F.cross_entropy(pooled(model, batch["x"]), batch["y"], weight=weights)


def ignored_pixels(model, batch):
    return F.cross_entropy(model(batch["x"]).transpose(1, 2), batch["pixels"], ignore_index=255)


def masked_in_the_step(model, batch):
    labels = batch["y"].masked_fill(batch["x"][:, 0, 0] > 0, -100)
    return F.cross_entropy(pooled(model, batch["x"]), labels)


def with_a_weight_penalty(model, batch):
    return token_mean(model, batch) + 1e-3 * sum(weight.square().sum() for weight in model.parameters())


def clamped_count(model, batch):
    return (errors(model, batch) * batch["late_mask"]).sum() / batch["late_mask"].sum().clamp(min=1)


def normalised_weights(model, batch):
    return (errors(model, batch) * (batch["late_mask"] / batch["late_mask"].sum())).sum()


def label_smoothing(model, batch):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["tags"].flatten(), label_smoothing=0.1)


def mean_and_sum(model, batch):
    scores = pooled(model, batch["x"])
    return F.cross_entropy(scores, batch["y"]) + 0.01 * scores.square().sum()


def annealed_sum(model, batch):
    scores = pooled(model, batch["x"])
    return scores.sub(1).square().mean() + 0.01 * max(0, model.updates - 3) * scores.square().sum()


def free_bits(model, batch):
    scores = pooled(model, batch["x"])
    return scores.sub(1).square().mean() + scores.square().mean(0).clamp(min=0.15).sum()


def in_batch_negatives(model, batch):
    queries, answers = (F.normalize(pooled(model, x)) for x in batch["x"].chunk(2, 1))
    return F.cross_entropy(5 * queries @ answers.T, torch.arange(len(queries), device=queries.device))


def a_term_that_joins(model, batch):
    scores = pooled(model, batch["x"])
    loss = scores.sub(1).square().mean()
    return loss + (scores @ scores.T).logsumexp(1).mean() if model.updates > 3 else loss


def a_coefficient_that_leaves_zero(model, batch):
    scores = pooled(model, batch["x"])
    return (scores.sub(1).square() + 0.5 * (model.updates > 3) * (scores - scores.flip(0)).square()).mean()


def critic(model, batch):
    return pooled(model, batch["x"] + torch.randn_like(batch["x"])).mean() / 10


def focal_over_positives(model, batch):
    scores, is_positive = pooled(model, batch["x"])[:, 0], batch["y"] == CLASSES - 1
    each = F.binary_cross_entropy_with_logits(scores, is_positive.to(scores.dtype), reduction="none")
    return (each * (1 - each.neg().exp()).square()).sum() / max(1, int(is_positive.sum())) / 30


def dice(model, batch):
    found = model(batch["x"])[..., 0].sigmoid()
    return 1 - 2 * (found * batch["mask"]).sum() / (found.sum() + batch["mask"].sum())


def mixup(model, batch):
    """As timm's, which wants even batches."""
    assert len(batch["x"]) % 2 == 0
    share = np.random.beta(1, 1)
    scores = pooled(model, share * batch["x"] + (1 - share) * batch["x"].flip(0))
    return share * F.cross_entropy(scores, batch["y"]) + (1 - share) * F.cross_entropy(scores, batch["y"].flip(0))


def weighted_halves(model, batch):
    subject, prior = errors(model, batch).chunk(2)
    return subject.mean() + 0.3 * prior.mean()


def carried_state(model, batch):
    scores = pooled(model, batch["x"] if model.memory is None else batch["x"] + model.memory[:, None, :1])
    model.memory = scores.detach()
    return scores.sub(1).square().mean()


def smallest_losses(model, batch):
    """As in co-teaching, it keeps all rows at first."""
    each = errors(model, batch).mean(1)
    return each.topk(len(each) if model.updates < 3 else len(each) // 2, largest=False).values.mean()


def late_mixup(model, batch):
    x = batch["x"]
    if model.updates > 2:
        x = 0.7 * x + 0.3 * torch.cat([x[1:], x[:1]])
    return mean(model, {"x": x})


def batch_norm(model, batch):
    return class_weights(model, batch)


#: They are run in parts, with no second forward pass.
ADDITIVE = [mean, summed, classes, token_mean, masked_mean, late_mask, selected_mean, class_weights, ignored_pixels]
ADDITIVE += [masked_in_the_step, with_a_weight_penalty]
OTHERS = [clamped_count, normalised_weights, label_smoothing, mean_and_sum, annealed_sum, free_bits, in_batch_negatives]
OTHERS += [a_term_that_joins, a_coefficient_that_leaves_zero, critic, focal_over_positives, dice, mixup]
OTHERS += [weighted_halves, carried_state, smallest_losses, late_mixup, batch_norm]


def seed():
    torch.manual_seed(1)
    np.random.seed(1)
    random.seed(1)
