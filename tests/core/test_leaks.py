import random
import warnings

import pytest

from batchfit import MemoryLeakWarning
from batchfit._explain import leaks
from batchfit._explain.growth import steady_growth
from batchfit._trial.device import Device

MIB = 1 << 20


class Card(Device):
    name, on_host, used = "card", False, 0

    def total(self):
        return 16_000 * MIB

    def in_use(self):
        return int(self.used)

    def wait(self, returned):
        pytest.fail("the watch waited for the device")


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr(leaks, "_TIME_SHARE", 1e9)

    def run(used_at, steps=2000, quiet_steps=0):
        card = Card()
        with warnings.catch_warnings(record=True, action="always") as caught:
            watcher = leaks.Watcher(lambda: [card], quiet_steps)
            for step in range(steps):
                card.used = used_at(step)
                watcher.step()
        return [str(each.message) for each in caught if each.category is MemoryLeakWarning]

    return run


def test_one_warning_with_bytes_per_step_and_steps_left(watch):
    (message,) = watch(lambda step: 6000 * MIB + step * MIB)
    assert "1 MiB per step, so it runs out in about 9,8" in message


def test_a_leak_shows_through_ragged_batches(watch):
    rng = random.Random(0)
    assert len(watch(lambda step: step * MIB + rng.uniform(0, 30) * MIB)) == 1


def test_a_fast_leak_is_reported_before_the_crash_even_in_the_first_epoch(watch):
    assert len(watch(lambda step: step * 150 * MIB, steps=100, quiet_steps=10_000)) == 1


@pytest.mark.parametrize(
    "used_at",
    [
        pytest.param(lambda step: min(step, 20) * 100 * MIB, id="warm-up"),
        pytest.param(lambda step: min(step, 100) * MIB, id="a cache that fills"),
        pytest.param(lambda step: 2000 * MIB * (1 - 0.99**step), id="a cache that fills ever more slowly"),
        pytest.param(lambda step: step * 1024 + (step > 500) * 15_900 * MIB, id="a thaw, after a list of losses"),
        pytest.param(lambda step: random.Random(step).uniform(100, 900) * MIB, id="ragged batches"),
        pytest.param(lambda step: (100 + 500 * (step % 50 > 44) + 300 * (step > 44)) * MIB, id="validation"),
    ],
)
def test_quiet_through(watch, used_at):
    assert watch(used_at) == []


def test_a_callback_knows_that_the_first_epoch_fills_caches(watch):
    assert watch(lambda step: min(step, 500) * MIB, quiet_steps=500) == []
    assert watch(lambda step: step % 500 * MIB, quiet_steps=500) == []
    assert len(watch(lambda step: step * MIB, quiet_steps=500)) == 1


def test_a_jump_after_slow_growth_is_not_put_down_to_a_leak():
    marks = [(step, (36 + step) * MIB) for step in (64, 128, 256, 512)]
    assert steady_growth(marks, MIB) == MIB
    assert steady_growth([*marks[:-1], (512, 9000 * MIB)], MIB) is None
