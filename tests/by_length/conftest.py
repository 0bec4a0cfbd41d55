import pytest

from batchfit._data.nodes import arrays_in
from batchfit._recovery.by_length import measuring


@pytest.fixture
def clock(monkeypatch):
    """Passes still run, but take a simulated time: a fixed cost, and one for each position of their sequences."""

    def set_to(positions_of_a_pass):
        def seconds_of(run, batch):
            run(batch)
            sequences = {array.shape[:2] for array in arrays_in(batch) if len(array.shape) > 1}
            return positions_of_a_pass + sum(rows * width for rows, width in sequences)

        monkeypatch.setattr(measuring, "seconds_of", seconds_of)

    set_to(12)
    return set_to
