import functools

import pytest

from batchfit._recovery.by_length import measuring
from tests.by_length.texts import simulated_seconds


@pytest.fixture
def clock(monkeypatch):
    """Sets what a pass costs, in positions."""

    def set_to(cost_of_a_pass):
        monkeypatch.setattr(measuring, "seconds_of", functools.partial(simulated_seconds, cost_of_a_pass))

    set_to(12)
    return set_to
