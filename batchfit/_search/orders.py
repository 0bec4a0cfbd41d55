"""Leaves room for a run whose own compilation of the step orders its ops differently from the trials'.

Tensors live longer in some orders than in others, so the trials may have been lucky. The step is compiled a few
more times at a size that fits in any order, and the answer is lowered to suit the heaviest. A run that
outlives errors does without this.
"""

import math
import time

from batchfit._plan.space import Space
from batchfit._search.bracket import Found
from batchfit._trial.forecast import Forecast
from batchfit._trial.reading import DEVICE, MeasuredTrial
from batchfit._trial.runner import Runner

#: More than any order has been seen to take, as a multiple of the lightest. Tuned on a CPU.
_WIDEST = 2.5
#: On a CPU one run in three got a heavier order. This many miss it, and the run then meets it, once in a hundred.
_COMPILATIONS = 8
#: A model that is slow to compile gets fewer.
_SECONDS = 60
#: Orders that differ by less are one order. Tuned on a CPU.
_NOISE = 1.02


def for_any_order(runner: Runner, space: Space, found: Found, margin: float) -> tuple[int, str]:
    """The size that was found, or a smaller one and the reason, if it would not have its margin in a heavier order."""
    if runner.workload.outlives_errors or not runner.workload.order_varies():
        return found.size, ""
    room = found.limit if found.limited_by == "memory" else Forecast(runner.training, found.max_fit).limit
    wanted = room * (1 - margin)
    if wanted >= _WIDEST * found.size or (spread := _spread(runner, found.max_fit, room)) < _NOISE:
        return found.size, ""
    return min(found.size, space.at_most(max(wanted / spread, 2)) or space.at_least(1) or found.size), (
        f"each compilation orders this step's ops anew, and the heaviest order seen takes {spread - 1:.0%} more "
        "memory, so the size leaves room for it"
    )


def _step_bytes(trial: MeasuredTrial) -> int:
    reading = trial.readings.get(DEVICE)
    return reading.peak - reading.resident if reading else 0


def _spread(runner: Runner, max_fit: int, room: int) -> float:
    """How many times the memory of the trial at `max_fit` the heaviest order takes."""
    passed = {trial.batch_size: _step_bytes(trial) for trial in runner.training if trial.fits}
    least = min(passed)
    # As many rows as fit in any order: on a few, scratch space that comes and goes would be taken for a heavier order.
    size = max(least, min(max_fit, math.floor(room / _WIDEST)))
    # Where each size has a compilation of its own, only the line to `max_fit` tells of the order that it had.
    on_line = passed[least] + (passed[max_fit] - passed[least]) * (size - least) / max(1, max_fit - least)
    seen = [_step_bytes(runner.reorder(size, recompile=False))]
    deadline = time.monotonic() + _SECONDS
    while len(seen) <= _COMPILATIONS and time.monotonic() < deadline:
        trial = runner.reorder(size, recompile=True)
        if not trial.fits:
            return room / max(1, size - 1)
        seen.append(_step_bytes(trial))
    usual = min(seen[0], on_line)
    return max(seen) / usual if usual > 0 else 1.0
