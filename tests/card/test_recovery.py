"""A loop under `Guard` on a simulated card, whose allocator raises the errors."""

import gc

import pytest
import torch

import batchfit
from tools.rig import loops
from tools.rig.card import meta_as_card
from tools.rig.jobs import SMALL_JOB, loss_of

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")


def guarded_loop():
    model, sizes = SMALL_JOB.model(), []
    optimizer = SMALL_JOB.optimizer(model)
    guard = batchfit.Guard(
        model, lambda model, batch: sizes.append(len(batch[0])) or loss_of(model(batch[0]), batch[1])
    )

    def step(size):
        sizes.clear()
        guard.backward(SMALL_JOB.batch(size))
        optimizer.step()
        optimizer.zero_grad()
        return list(sizes)

    return guard, step


# The search's answer has the room for one step beside the neighbour. The larger batch has not.
@pytest.mark.parametrize(("rows", "failing_step"), [(60, 2), (None, 3)], ids=["a larger batch", "the answer"])
def test_a_neighbour_takes_a_third_of_the_card_for_a_while(rows, failing_step):
    with meta_as_card(SMALL_JOB.card()) as card:
        answer = loops.search(SMALL_JOB).batch_size
        size = rows or answer
        gc.collect()
        guard, step = guarded_loop()
        before = [step(size) for _ in range(2)]
        card.empty_cache()
        card.held_by_others += card.total // 3
        during = [step(size) for _ in range(4)]
        card.held_by_others -= card.total // 3
        after = [step(size) for _ in range(4)]
    assert before[-1] == after[-1] == [size]
    assert sum(during[-1]) == size > max(during[-1])
    assert (card.errors, guard.recoveries) == (1, [batchfit.Recovery(failing_step, size, 2)])


def test_a_healthy_step_takes_no_more_of_the_card():
    def peak(guarded):
        with meta_as_card(SMALL_JOB.card()) as card:
            if guarded:
                _, step = guarded_loop()
                for _ in range(3):
                    step(4)
            else:
                model = SMALL_JOB.model()
                list(loops.zero_grad_last(model, SMALL_JOB.optimizer(model), (SMALL_JOB.batch(4) for _ in range(3))))
        return card.peak_allocated

    assert 0 < peak(guarded=True) <= peak(guarded=False)


def test_a_healthy_step_runs_the_same_ops_and_so_never_waits_for_the_device():
    def ops(backward):
        with torch.profiler.profile() as profile:
            backward(torch.ones(4, 2))
        model.zero_grad()
        return [event.name for event in profile.events() if "detach" not in event.name]

    model = torch.nn.Linear(2, 2)
    assert ops(batchfit.Guard(model, lambda model, x: model(x).sum()).backward) == ops(
        lambda x: model(x).sum().backward()
    )


def test_a_leak_is_named():
    with meta_as_card(SMALL_JOB.card()) as card:
        (_, step), kept = guarded_loop(), []

        def leak():
            while True:
                kept.append(torch.empty(card.total // 40, dtype=torch.uint8, device="meta"))
                step(2)

        with pytest.raises(torch.OutOfMemoryError, match="The cause is a leak"):
            leak()
