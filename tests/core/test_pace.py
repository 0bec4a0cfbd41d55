import math

import pytest

from batchfit._plan.pace import Pace


@pytest.mark.parametrize(
    ("pace", "stretch", "steps", "note"),
    [
        (Pace(100, 17, 6.0, epochs=100), 0.17, 1700, ""),
        (Pace(100, 50, 2.0, epochs=10), 0.5, 500, ""),
        (Pace(math.inf, math.inf, 8.0, epochs=10), 0.125, math.inf, ""),
        (Pace(100, 17, 6.0, max_steps=300), 1, 300, "max_steps=300 is kept, so the run sees 6 times as much data"),
        (Pace(100, 17, 6.0, epochs=2, max_steps=300), 0.17, 34, ""),
        (
            Pace(100, 25, 4.0, epochs=4, max_steps=200),
            0.5,
            100,
            "max_steps=200 is kept, so the run sees 2 times as much data",
        ),
    ],
)
def test_a_run_is_bounded_by_its_epochs_or_by_its_steps(pace, stretch, steps, note):
    assert (pace.stretch, pace.steps) == (stretch, steps)
    assert "".join(pace.notes).partition(";")[0] == note
