"""Chooses the heaviest batch that can really occur, among rows that differ in weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np

#: The user's own size is judged by the heaviest batches of so many epochs.
LIKELY_EPOCHS = 4
#: A smaller size that batchfit chooses must bear those of more, as far as they hold no more rows than this.
RARE_EPOCHS, _MOST_DRAWN_ROWS = 32, 1 << 22


def _batches_of(weights: Any, size: int) -> Any:
    return np.pad(weights, (0, -len(weights) % size)).reshape(-1, size)


class Heaviest:
    """Only some rows are at hand, so each row of a batch is stood in for by the lightest of them that is as heavy.

    A weight is any number that rises with a row's memory.
    """

    def __init__(self, at_hand: Sequence[int], longest: Sequence[int], epoch: Sequence[int], keeps_order: bool) -> None:
        """`at_hand` and `epoch` are weights, the second in the epoch's order. `longest` are places in `at_hand`."""
        self._by_weight = np.argsort(at_hand, kind="stable")
        self._sorted = np.asarray(at_hand)[self._by_weight]
        self._longest, self._epoch, self._keeps_order = np.asarray(longest), np.asarray(epoch), keeps_order
        self._descending = np.sort(self._epoch)[::-1]

    def _weights(self, size: int) -> Any:
        if not self._keeps_order or size >= len(self._epoch):
            return np.resize(self._descending, size)
        batches = _batches_of(self._epoch, size)
        return batches[batches.sum(1).argmax()]

    def _stand_ins(self, weights: Any) -> Any:
        """The heaviest comes first. Rows of one weight take turns."""
        weights = np.minimum(np.sort(weights), self._sorted[-1])
        first = np.searchsorted(self._sorted, weights)
        equals = np.searchsorted(self._sorted, self._sorted[first], side="right") - first
        return self._by_weight[first + np.arange(len(weights)) % equals][::-1].copy()

    def batch(self, size: int) -> Any:
        """Places in `at_hand`. The longest rows are always there, since padding gives a batch all their lengths."""
        chosen = self._stand_ins(self._weights(size))
        others = chosen[~np.isin(chosen, self._longest)]
        return np.concatenate([self._longest, others[max(0, len(others) + len(self._longest) - size) :], chosen])[:size]

    def _likely_weights(self, size: int, epochs: int = LIKELY_EPOCHS) -> list[Any]:
        shuffler, epochs = (
            np.random.default_rng(0),
            max(LIKELY_EPOCHS, min(epochs, _MOST_DRAWN_ROWS // len(self._epoch))),
        )
        shuffled = [] if self._keeps_order else [shuffler.permutation(self._epoch) for _ in range(epochs)]
        batches = np.concatenate([_batches_of(epoch, size) for epoch in (self._epoch, *shuffled)])
        with_longest = batches[batches.max(1) == self._descending[0]]
        return [group[group.sum(1).argmax()] for group in (batches, with_longest)]

    def likely(self, size: int, epochs: int) -> list[Any]:
        """The heaviest batch that a run is likely to draw, and the heaviest that has the longest row."""
        return [self._stand_ins(weights) for weights in self._likely_weights(size, epochs)]

    def likely_share(self, size: int, of_size: int) -> float:
        """The weight of a likely batch of `size`, over that of the heaviest of `of_size`."""
        return float(self._likely_weights(size)[0].sum() / max(1, self._weights(of_size).sum()))
