"""With rows of uneven length a run makes its own updates, whatever its loss, with ample memory or with 45% of it."""

import functools

import pytest
import torch

from tests.by_length import texts
from tests.exact.runs import ROWS, UPDATES, Job, distance, run
from tools.rig import losses

pytestmark = [pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning"), pytest.mark.usefixtures("clock")]
FILLERS = {"x": 0, "tags": -100, "pixels": 255, "mask": 0, "late_mask": 0}
#: They leave padded positions out, and add up over the rows.
CUT = (losses.token_mean, losses.masked_mean, losses.late_mask, losses.selected_mean, losses.ignored_pixels)
CUT += (losses.with_a_weight_penalty,)


def uneven_rows():
    rows = losses.rows_of(ROWS * UPDATES, tokens=32)
    for row, length in zip(rows, texts.lengths(len(rows), 6, 32), strict=True):
        for name, filler in FILLERS.items():
            row[name][length + 2 :] = filler
    return rows


@pytest.mark.parametrize(("trainer", "share"), [("Guard", 100), ("Guard", 0.45), ("Lightning", 100), ("Trainer", 0.45)])
@pytest.mark.parametrize("loss", [*losses.ADDITIVE, *losses.OTHERS], ids=lambda loss: loss.__name__)
def test_the_update_is_the_own(loss, trainer, share, capsys):
    has_batch_norm = loss is losses.batch_norm
    make_model = functools.partial(losses.Model, has_batch_norm, depth=10 if has_batch_norm else 2)
    job = Job(loss, make_model, uneven_rows())
    own = run(trainer, job)
    ours = run(trainer, job, share * own.budget.peak)
    assert distance(ours, own, job) < 1e-10
    assert ("sorted by length" in capsys.readouterr().out) == (loss in CUT)


def faint_mean_over_padding(model, batch):
    return losses.token_mean(model, batch) + 1e-9 * model(batch["x"]).square().mean()


def padding_that_counts_later(model, batch):
    errors, mask = losses.errors(model, batch), batch["tags"] >= 0
    return (errors if model.updates > 2 else errors * mask).sum() / mask.sum()


def a_coefficient_for_padding(model, batch):
    errors, mask = losses.errors(model, batch), batch["tags"] >= 0
    return (errors * mask + 0.5 * (model.updates > 2) * errors).sum() / mask.sum()


def a_neighbour_in_the_padding(model, batch):
    scores = model(batch["x"])
    scores = scores + torch.nn.functional.pad(scores[:, 1:], (0, 0, 0, 1))
    return torch.nn.functional.cross_entropy(scores.transpose(1, 2), batch["pixels"], ignore_index=255)


def padding_that_counts_in_some_rows(model, batch):
    errors, mask = losses.errors(model, batch), batch["tags"] >= 0
    return ((errors * mask).sum(1) + errors.sum(1) * (batch["y"] == losses.CLASSES - 1)).sum() / mask.sum()


def fails_on_some_widths(model, batch):
    assert batch["x"].shape[1] not in range(14, 30)
    return losses.token_mean(model, batch)


@pytest.mark.parametrize(("trainer", "accumulation"), [("Guard", 1), ("Guard", 2), ("Lightning", 1), ("Trainer", 2)])
@pytest.mark.parametrize(
    "loss",
    [
        losses.token_mean,
        faint_mean_over_padding,
        padding_that_counts_later,
        a_coefficient_for_padding,
        a_neighbour_in_the_padding,
        padding_that_counts_in_some_rows,
        fails_on_some_widths,
    ],
    ids=lambda loss: loss.__name__,
)
def test_padding_that_matters_in_any_way_is_kept(loss, trainer, accumulation):
    make_model = functools.partial(losses.Model, width=12, depth=1)
    job = Job(loss, make_model, uneven_rows(), ROWS // accumulation, accumulation)
    assert distance(run(trainer, job, 1 << 40), run(trainer, job), job) < 1e-12
