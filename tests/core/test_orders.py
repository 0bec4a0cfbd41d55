"""A step whose memory depends on the order that each compilation gives its ops."""

import itertools

import pytest

from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._plan.history import History
from batchfit._plan.run import Run
from batchfit._trainers.driver import decide
from batchfit._trial.device import Device
from batchfit._trial.reading import Reading
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Workload

BUDGET = 1_000_000


class Card(Device):
    on_host = False

    def measure(self, step):
        if (peak := step()) > BUDGET:
            raise RuntimeError("CUDA out of memory")
        return Reading(peak, budget=BUDGET)


class Reordered(Workload):
    def __init__(self, *bytes_per_row, power=1):
        self.device, self.run, self.compilations = Card(), Run(), 0
        self._orders, self._power = itertools.cycle(bytes_per_row), power
        self.forget_compiled()

    def order_varies(self):
        return True

    def forget_compiled(self):
        self.compilations += 1
        self._per_row = next(self._orders)

    def train_step(self, size, draw):
        return lambda: self._per_row * size**self._power

    def save(self):
        return Snapshot([], [])


def find(workload, **options):
    return decide(workload, Options(**options), Progress(False), History()).result(None)


@pytest.mark.parametrize("orders", [(1000, 1000, 1000, 1500), (1500, 1000), (1000, 2200)])
def test_the_answer_has_its_margin_in_the_heaviest_order(orders):
    result = find(Reordered(*orders))
    assert 0.85 <= result.batch_size * max(orders) / BUDGET <= 0.9
    assert result.limited_by == "memory"
    assert (result.trials[-1].batch_size, result.trials[-1].fits) == (result.batch_size, True)
    assert ("heaviest order" in str(result)) is (orders[0] < max(orders))


def test_an_order_too_heavy_to_measure_still_gets_an_answer_that_fits():
    assert 0 < find(Reordered(1000, 2600)).batch_size * 2600 <= BUDGET


def test_a_ceiling_that_fits_only_in_a_light_order_is_lowered():
    result = find(Reordered(1000, 1500), max_batch_size=800)
    assert (result.batch_size <= 600, result.limited_by) == (True, "memory")


def test_a_ceiling_far_below_the_limit_costs_no_compilation():
    workload = Reordered(1000, 1500)
    assert (find(workload, max_batch_size=200).batch_size, workload.compilations) == (200, 1)


def test_quadratic_memory_is_not_taken_for_a_heavier_order():
    assert 850 <= find(Reordered(1, power=2)).batch_size <= 900


def test_scratch_space_that_comes_and_goes_is_not_taken_for_a_heavier_order():
    class WithScratch(Reordered):
        def train_step(self, size, draw):
            return lambda: max(100 * size, 5000 * (size > 2 and self.compilations % 2))

    assert find(WithScratch(100)).batch_size >= 0.85 * BUDGET / 100
