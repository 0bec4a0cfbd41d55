"""What holds of a plan after any sequence of resumes, second fits and changes of card. No framework takes part."""

import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchfit import InputError
from batchfit._core.options import CALLBACK_OPTIONS
from batchfit._data.data import Data
from batchfit._plan.history import History, Request
from batchfit._plan.plan import FoundRate
from batchfit._plan.rates import RateRule
from batchfit._plan.run import Length, OptimizerFacts, Run
from batchfit._plan.space import training_space

seeded = settings(derandomize=True, deadline=None, max_examples=500, database=None)
RATE, UPDATES = 0.01, 1000
RULES = {"SGD": lambda ratio: ratio, "Adam": math.sqrt}
#: How each kind of later fit meets the plan before it.
LATER_FITS = {
    "a checkpoint that brings its rate": {"resumes": True, "restores_rate": True},
    "a resume on the same optimizer": {"resumes": True},
    "a second fit": {},
}

runs = st.builds(
    Run,
    data=st.builds(Data, st.sampled_from([5_000, 60_000, 1_000_003]), st.sampled_from([8, 24, 32, 100])),
    devices=st.sampled_from([1, 2, 4]),
    accumulation=st.sampled_from([1, 3]),
    optimizer=st.sampled_from([OptimizerFacts((name,), RATE) for name in RULES]),
    length=st.sampled_from([Length(1), Length(30)]),
)
option_sets = st.sampled_from(
    [
        {},
        {"objective": "memory"},
        {"max_batch_size": 64},
        {"effective_batch_size": 96},
        {"effective_batch_size": "keep"},
    ]
)
#: A card is the largest size that fits on it.
cards = st.integers(1, 600)
later_fits = st.lists(st.tuples(st.sampled_from(list(LATER_FITS)), cards), min_size=1, max_size=5)


def plan_on(card, run, options, history, updates_done=0):
    request = Request.after(history, CALLBACK_OPTIONS.read(options, plan_on), run)
    space = training_space(request.search_options, run)
    size = space.at_most(card)
    limited_by = space.capped_by if size == space.at_most(space.maximum) else "memory"
    plan = request.plan(space.sizes_at(size, run), limited_by, run)
    rate = FoundRate(RATE, RATE, history.plan.lr_factor if history.plan else 1.0, updates_done)
    return plan.warmed_up(request.options, history.plan, rate, UPDATES)


def plans_of(run, options, first_card, later):
    plans = [plan_on(first_card, run, options, History())]
    for kind, card in later:
        stored = dataclasses.replace(plans[-1], rule=RateRule(), lr_reason="")
        history = History(stored, **LATER_FITS[kind])
        # An optimizer that lives on has kept the accumulation that the last plan gave it.
        accumulation = run.accumulation if history.restores_rate else stored.accumulation_steps
        plans.append(plan_on(card, dataclasses.replace(run, accumulation=accumulation), options, history, UPDATES))
    return plans


@seeded
@given(runs, option_sets, cards, later_fits)
def test_the_effective_batch_holds_and_each_size_fits_its_card(run, options, first_card, later):
    first, *others = plans_of(run, options, first_card, later)
    for plan, (_, card) in zip(others, later, strict=True):
        assert plan.batch_size <= card
        assert plan.batch_size * plan.accumulation_steps * run.devices == first.effective_batch_size
        assert plan.effective_batch_size == first.effective_batch_size


@seeded
@given(runs, option_sets, cards, later_fits)
def test_the_rate_is_scaled_once_and_warms_up_once(run, options, first_card, later):
    plans = plans_of(run, options, first_card, later)
    ratio = plans[0].effective_batch_size / run.effective_batch_size
    factor = min(16, RULES[run.optimizer.lineage[0]](ratio))
    for plan in plans:
        assert plan.lr_factor == pytest.approx(factor)
        assert (plan.warm_up.first_update, plan.warm_up.updates) == (0, 50 if factor > 1 else 0)


def test_a_second_fit_that_asks_for_another_batch_is_scaled_from_the_users_own_rate():
    run = Run(Data(60_000, 32), optimizer=OptimizerFacts(("SGD",), RATE))
    first = plan_on(1000, run, {"effective_batch_size": 128}, History())
    second = plan_on(1000, run, {"effective_batch_size": 256}, History(first), updates_done=UPDATES)
    assert (first.lr_factor, second.lr_factor) == (4, 8)
    assert (second.warm_up.first_update, second.warm_up.share(0)) == (UPDATES, 0.5)


def test_a_second_fit_with_a_lower_ceiling_does_not_make_up_for_it_by_accumulating():
    run = Run(Data(60_000, 8), optimizer=OptimizerFacts(("SGD",), RATE))
    first = plan_on(1000, run, {"max_batch_size": 64, "base_batch_size": 32}, History())
    second = plan_on(1000, run, {"max_batch_size": 16}, History(first))
    assert (second.effective_batch_size, second.lr_factor) == (16, 0.5)


def test_a_resume_on_devices_that_do_not_divide_the_effective_batch_is_refused():
    run = Run(Data(60_000, 32), optimizer=OptimizerFacts(("SGD",), RATE))
    history = History(plan_on(100, run, {"objective": "memory"}, History()), resumes=True, restores_rate=True)
    with pytest.raises(InputError, match="100 samples per update, which cannot be split evenly over 3 devices"):
        plan_on(100, dataclasses.replace(run, devices=3), {}, history)
