"""In 45% of the memory that it needs, a run makes its own updates, whatever its loss."""

import functools

import pytest

from tests.exact.runs import TRAINERS, Job, assert_own_update, is_recomputed
from tools.rig import losses

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
#: They add up at first, and so may start in parts.
CHANGING = (
    losses.a_term_that_joins,
    losses.focal_over_positives,
    losses.late_mixup,
)


@pytest.mark.parametrize("first_short_update", [0, 2], ids=["from the start", "in mid-run"])
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("loss", [*losses.ADDITIVE, *losses.OTHERS], ids=lambda loss: loss.__name__)
def test_the_update_is_the_own(loss, trainer, first_short_update):
    has_batch_norm = loss is losses.batch_norm
    job = Job(loss, functools.partial(losses.Model, has_batch_norm, depth=10 if has_batch_norm else 2))
    ours = assert_own_update(trainer, job, first_short_update=first_short_update)
    if loss not in CHANGING:
        assert is_recomputed(ours) == (loss in losses.OTHERS)
