import itertools
import math
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from batchfit import BatchFitError
from batchfit._core.options import Options
from batchfit._core.trial import Outcome
from batchfit._data.data import Data
from batchfit._plan.run import Run
from batchfit._plan.space import Space, training_space
from batchfit._search.bracket import search
from batchfit._trial.reading import DEVICE, MeasuredTrial, Reading

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
GIB = 1 << 30


class Machine:
    """Sizes up to `limit` fit. `read(size)` is what the meter says, rightly or wrongly."""

    def __init__(self, limit, read=None, fails=Outcome.OUT_OF_MEMORY):
        self.fits = limit if callable(limit) else lambda size: size <= limit
        self.read, self.fails, self.trials = read, fails, []

    def __call__(self, size, steps, confirming):
        assert len(self.trials) < 150, "the search does not end"
        steps = steps if self.trials else max(steps, 2)
        readings = {DEVICE: self.read(size)} if self.read else {}
        if not self.fits(size):
            self.trials.append(MeasuredTrial.of(size, self.fails, steps, 0, {}, False))
        else:
            over = any(each.over_budget for each in readings.values())
            outcome = Outcome.OVER_BUDGET if over else Outcome.FITS
            self.trials.append(MeasuredTrial.of(size, outcome, steps, 0, readings, False))
        return self.trials[-1]

    def search(self, rows=None, **options):
        options = Options(**{"min_steps_per_epoch": 1} | options)
        return search(self, training_space(options, Run(Data(rows))), options)

    @property
    def sizes(self):
        return [each.batch_size for each in self.trials]

    @property
    def rows(self):
        return sum(each.batch_size * each.steps for each in self.trials)


def metered(limit, fixed=0, quadratic=0, detailed=True):
    """`fixed` is the model's share of the budget, and `quadratic` the parabola's share of the rest."""
    budget = 80 * GIB
    resident = int(fixed * budget)

    def read(size):
        share = size / (limit + 0.5)
        backward = resident + int((budget - resident) * ((1 - quadratic) * share + quadratic * share**2))
        if not detailed:
            return Reading(backward, resident, budget=budget)
        # At small sizes the optimizer step is the peak, and hides the slope.
        peak_by_op = {"backward": backward, "update": resident + (budget - resident) // 3}
        return Reading(max(peak_by_op.values()), resident, peak_by_op, budget)

    return Machine(limit, read)


def test_binsearch_doubles_then_bisects_then_confirms():
    machine = Machine(184)
    found = machine.search(mode="binsearch")
    assert machine.sizes == [2, 4, 8, 16, 32, 64, 128, 256, 192, 160, 176, 184, 188, 186, 165]
    assert (found.size, found.max_fit, found.limited_by) == (165, 184, "memory")
    assert machine.trials[-1].steps == 2


def test_power_tries_and_returns_powers_of_two_only():
    machine = Machine(184)
    assert machine.search(mode="power", min_batch_size=3).size == 128
    assert machine.sizes == [4, 8, 16, 32, 64, 128, 256, 128]


def test_power_halves_a_size_that_has_no_margin():
    machine = Machine(130, lambda size: Reading(size << 20, budget=130 << 20))
    assert machine.search(mode="power").size == 64


@pytest.mark.parametrize(("limit", "sizes", "answer"), [(0, [2, 1], None), (1, [2, 1], 1), (2, [2, 4, 3], 2)])
def test_one_row_is_tried_only_after_two_fail(limit, sizes, answer):
    machine = Machine(limit)
    found = machine.search()
    assert machine.sizes[: len(sizes)] == sizes
    assert (found and found.size) == answer


def test_a_kernel_limit_is_a_ceiling_without_margin():
    found = Machine(1000, fails=Outcome.KERNEL_LIMIT).search(tolerance=0)
    assert (found.size, found.limited_by) == (1000, "kernel_limit")


def test_everything_fits_in_two_trials():
    machine = Machine(10**9, lambda size: Reading(size * 1000, budget=80 * GIB))
    found = machine.search(rows=5000)
    assert (found.size, found.limited_by, machine.sizes) == (5000, "dataset", [2, 5000])


def test_a_ceiling_that_only_just_fits_still_gets_the_margin():
    found = Machine(101, lambda size: Reading(size << 20, budget=101 << 20)).search(max_batch_size=100)
    assert (found.size, found.limited_by) == (90, "memory")


def test_a_step_that_ignores_its_size_is_named():
    with pytest.raises(BatchFitError, match="does not follow the size"):
        Machine(math.inf).search()


def test_the_only_allowed_multiple_is_tried_even_inside_the_tolerance():
    assert Machine(1000).search(multiple_of=1000, tolerance=0.2).size == 1000
    assert Machine(999).search(multiple_of=1000, tolerance=0.2) is None


@seeded
@given(
    limit=st.integers(57, 2_000_000),
    fixed=st.floats(0, 0.9),
    quadratic=st.sampled_from([0, 0, 0.3, 0.9, 1]),
    detailed=st.booleans(),
)
def test_auto_takes_five_sizes_and_two_and_a_half_times_the_answer_in_rows(limit, fixed, quadratic, detailed):
    machine = metered(limit, fixed, quadratic, detailed)
    found = machine.search()
    assert 0.85 * limit <= found.size <= 0.9 * limit
    assert len(set(machine.sizes)) <= 5
    # Whole peaks that show no growth at first are approached warily, and have a test of their own.
    is_wary = quadratic == 1 and not detailed
    assert machine.rows <= (5 if is_wary else 2.5) * found.size
    assert all(each.fits for each in machine.trials)


@pytest.mark.xfail(strict=True, reason="the second size vouches for twice itself only, so they take 3.1 times")
def test_whole_peaks_of_a_pure_parabola_take_two_and_a_half_times_the_answer_in_rows():
    machine = metered(386_800, quadratic=1, detailed=False)
    assert machine.search().size * 2.5 >= machine.rows


@seeded
@given(limit=st.integers(57, 2_000_000), share=st.floats(0.01, 1), fixed=st.floats(0, 0.9), detailed=st.booleans())
def test_an_own_size_that_fits_takes_three_sizes_even_without_a_margin(limit, share, fixed, detailed):
    machine, own = metered(limit, fixed, detailed=detailed), max(2, int(0.98 * share * limit))
    assert search(machine, Space(maximum=own, capped_by="quality", user_size=own), Options()).size == own
    assert len(set(machine.sizes)) <= 3


@pytest.mark.parametrize("margin", [0.02, 0.05, 0.1, 0.3])
def test_the_search_ends_at_small_limits_beside_a_large_temporary(margin):
    for limit, share in itertools.product(range(2, 60), (0.1, 0.3, 0.7)):
        fixed, per_row = int(share * GIB), int((1 - share) * GIB / (limit + 0.5))
        machine = Machine(limit, lambda size, fixed=fixed, per_row=per_row: Reading(fixed + size * per_row, budget=GIB))
        assert 0.9 * limit * (1 - margin) - 1 <= machine.search(margin=margin).size <= max(2, limit * (1 - margin))


def test_an_own_size_that_fits_takes_three_sizes_where_fixed_memory_hides_the_growth():
    machine = Machine(1000, lambda size: Reading(max(GIB // 2, size * (GIB // 1000)), budget=GIB))
    assert search(machine, Space(maximum=256, capped_by="quality", user_size=256), Options()).size == 256
    assert machine.sizes == [2, 4, 256]


@pytest.mark.xfail(strict=True, reason="nothing vouches for more than twice a size until the growth shows")
def test_whole_peaks_whose_growth_is_hidden_take_five_sizes():
    machine = Machine(1000, lambda size: Reading(max(GIB // 2, size * (GIB // 1000)), budget=GIB))
    machine.search()
    assert len(set(machine.sizes)) <= 5


def test_a_leap_to_the_own_size_that_a_parabola_defeats_costs_one_error():
    machine = metered(5000, quadratic=1)
    found = search(machine, Space(maximum=20_000, capped_by="quality", user_size=20_000), Options())
    assert 0.85 * 5000 <= found.size <= 0.9 * 5000
    assert [each.batch_size for each in machine.trials if not each.fits] == [20_000]


def test_no_leap_is_made_where_a_parabola_would_be_fatal():
    machine = Machine(math.inf, lambda size: Reading((1 << 20) + 100 * size**2, budget=GIB, fatal=True))
    search(machine, Space(maximum=20_000, capped_by="quality", user_size=20_000), Options())
    assert all(each.fits for each in machine.trials)


@pytest.mark.parametrize("later_slope", [0.5, 1.15])
def test_a_foreseen_answer_that_its_own_trial_belies_is_not_returned(later_slope):
    def peak(size):
        return int(100_000 * (min(size, 4000) + later_slope * max(0, size - 4000)))

    limit = max(size for size in range(30_000) if peak(size) <= GIB)
    machine = Machine(limit, lambda size: Reading(peak(size), budget=GIB))
    assert 0.85 * limit <= machine.search().size <= 0.9 * limit


def test_a_foreseen_answer_that_fails_is_followed_by_a_search_for_the_boundary():
    machine = Machine(8000, lambda size: Reading(100_000 * size, budget=GIB))
    assert 0.85 * 8000 <= machine.search().size <= 0.9 * 8000


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"margin": 0}])
def test_without_a_tolerance_or_a_margin_the_boundary_itself_runs(options):
    assert metered(5000).search(**options).max_fit >= 0.98 * 5000


def lying_meter(seed, budget=GIB):
    rng = random.Random(seed)
    slope, power, jitter = 10 ** rng.uniform(1, 7), rng.choice([0, 0.5, 1, 2]), rng.choice([0, 0.02, 0.5])
    return lambda size: Reading(min(budget // 2, int(slope * size**power * rng.uniform(1 - jitter, 1))), budget=budget)


@seeded
@given(limit=st.integers(2, 10**6), seed=st.integers(), mode=st.sampled_from(["auto", "binsearch"]))
def test_wrong_predictions_cost_trials_but_not_the_answer(limit, seed, mode):
    found = Machine(limit, lying_meter(seed)).search(mode=mode, tolerance=0, margin=0)
    assert found.size == found.max_fit == limit


@seeded
@given(
    limit=st.integers(0, 10**5),
    noise=st.floats(0, 0.6),
    seed=st.integers(),
    metered=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["auto", "binsearch", "power"]),
            "min_batch_size": st.integers(1, 40),
            "max_batch_size": st.none() | st.integers(40, 10**5),
            "multiple_of": st.sampled_from([1, 1, 3, 8]),
            "margin": st.floats(0, 0.9),
            "tolerance": st.sampled_from([0, 0.02, 0.5]),
            "steps_per_trial": st.integers(1, 3),
            "effective_batch_size": st.none() | st.sampled_from([48, 512, 1009]),
        }
    ),
)
def test_the_search_ends_and_its_answer_ran_whatever_the_noise(limit, noise, seed, metered, options):
    rng = random.Random(seed)
    machine = Machine(lambda size: size <= limit * rng.uniform(1 - noise, 1), lying_meter(seed) if metered else None)
    try:
        found = machine.search(**options)
    except BatchFitError as refusal:
        assume("No batch size" not in str(refusal))
        raise
    assert all(options["min_batch_size"] <= size <= (options["max_batch_size"] or size) for size in machine.sizes)
    if found:
        runs = [each for each in machine.trials if each.batch_size == found.size]
        assert all(each.fits for each in runs)
        assert max(each.steps for each in runs) >= options["steps_per_trial"]
        assert found.size % options["multiple_of"] == 0
        assert (options["effective_batch_size"] or found.size) % found.size == 0


def test_a_forecast_that_creeps_is_overtaken():
    # Memory flattens just under the budget, as when XLA recomputes rather than stores.
    machine = Machine(5000, lambda size: Reading(int(GIB * (1 - 1 / (1 + size / 20))), budget=GIB))
    assert machine.search().size <= 5000
    assert len(machine.sizes) < 30


@pytest.mark.parametrize("mode", ["auto", "binsearch", "power"])
def test_a_size_that_would_be_fatal_is_never_tried(mode):
    machine = Machine(math.inf, lambda size: Reading(size << 20, budget=600 << 20, fatal=True))
    assert 512 <= machine.search(mode=mode).size <= 540
    assert max(machine.sizes) <= 600


def test_hidden_growth_cannot_carry_a_peaks_only_search_far_past_the_budget():
    def read(size):
        return Reading(max(50 << 20, size << 16) + size * 100, budget=GIB, fatal=True)

    machine = Machine(math.inf, read)
    assert machine.search().size > 0.85 * (GIB >> 16)
    assert all(each.fits for each in machine.trials)


def test_a_peak_hidden_behind_fixed_scratch_space_provokes_no_error():
    def read(size):
        return Reading(max((12 << 20) + size * 165_000, size * 300_000), budget=157 << 20, slack=0.03, blur=0.11)

    machine = Machine((157 << 20) // 300_000, read)
    assert machine.search().size > 0.85 * (157 << 20) / 300_000
    assert all(each.fits for each in machine.trials)


def test_a_size_just_over_the_budget_is_followed_by_one_just_under_it():
    # Concave, as when a compiled step's temporaries replace the eager ones.
    machine = Machine(math.inf, lambda size: Reading(int(10_000 * size * (1 + min(size, 900) / 3000)), budget=32 << 20))
    assert machine.search().limit > 0.98 * (32 << 20) / 13_000
    assert len(set(machine.sizes)) <= 8
