"""Losses that are put together at random, of means, sums, masks, weights and terms that mix rows."""

import functools
import random

import pytest
import torch

from tests.exact.runs import Job, assert_own_update
from tools.rig import losses

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")

#: Each gives a value for each token, from the model's scores.
VALUES = [
    lambda scores, batch: (scores - batch["x"][..., :4]).square().mean(2),
    lambda scores, batch: -scores.log_softmax(2).gather(2, batch["tags"].clamp(min=0)[..., None])[..., 0],
    lambda scores, batch: scores[..., 0].sin() * (1 + batch["y"][:, None]),
    lambda scores, batch: (scores - scores.mean(0)).square().sum(2),
    lambda scores, batch: (scores - scores.roll(1, 0)).square().sum(2),
    lambda scores, batch: (scores[:, 0] @ scores[:, 1].T).logsumexp(1, keepdim=True) * scores[..., 2].cos(),
]
REDUCTIONS = [
    lambda values, mask: values.mean(),
    lambda values, mask: values.mean(0).mean(),
    lambda values, mask: values.sum() / 400,
    lambda values, mask: (values * mask).mean(),
    lambda values, mask: (values * mask).sum() / mask.sum(),
    lambda values, mask: (values * mask).sum() / (mask.sum() + 1),
    lambda values, mask: (values * mask).sum() / float(mask.sum() or 1),
    lambda values, mask: values[mask.bool()].mean(),
    lambda values, mask: (values * mask).sum() * (1 / mask.sum()),
    lambda values, mask: ((values * mask).sum(1) / mask.sum(1).clamp(min=1)).mean(),
    lambda values, mask: values.square().mean().sqrt(),
    lambda values, mask: values.mean() + values.mean().clamp(max=1),
]
COEFFICIENTS = [lambda _: 1, lambda _: 0.1, lambda update: 0.3 * (update >= 3), lambda update: 1e-4 * 4**update]


def composed(seed):
    rng = random.Random(seed)
    terms = [
        (
            rng.choices(VALUES, [4, 4, 4, 1, 1, 1])[0],
            rng.choice(REDUCTIONS),
            rng.choice(["mask", "late_mask"]),
            rng.choice(COEFFICIENTS) if place else COEFFICIENTS[0],
            rng.choice([0, 0, 4]) if place else 0,
        )
        for place in range(rng.choice([1, 1, 2, 3]))
    ]

    def loss(model, batch):
        scores = model(batch["x"])
        present = (term for *term, first_update in terms if model.updates >= first_update)
        weighted = [
            weight(model.updates) * reduce(of(scores, batch), batch[mask]) for of, reduce, mask, weight in present
        ]
        return torch.stack(weighted).sum() if seed % 2 else sum(weighted)

    return loss


@pytest.mark.parametrize("seed", range(60))
def test_the_update_is_the_own(seed):
    accumulation = 1 + (seed % 3 == 0)
    model, rows = functools.partial(losses.Model, depth=2), losses.rows_of(32 * 6 * accumulation)
    assert_own_update("Guard", Job(composed(seed), model, rows, accumulation=accumulation), 0.45, seed % 2)
