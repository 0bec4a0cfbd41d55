"""Remembers what surveys have shown of a model's step, for as long as it holds."""

import functools
from typing import Any

import keras

from batchfit._backends.keras import internals, layer_internals
from batchfit._backends.keras.checking import Findings
from batchfit._core.options import LossReduction
from batchfit._recovery.way import Evidence


class Known:
    """What has been seen of one model's step, in a search and in the run."""

    def __init__(self, model: keras.Model, loss_reduction: LossReduction) -> None:
        self._model, self.loss_reduction = model, loss_reduction
        #: Keyed by the number of arrays in a batch, since only some batches may have weights.
        self.evidence: dict[int, Evidence] = {}
        #: Keyed by the latest row shapes that were surveyed.
        self.findings: dict[object, Findings] = {}
        self.has_changed = False
        self._settings: object = None

    @functools.cached_property
    def _layers(self) -> list[Any]:
        return internals.layers_of(self._model)

    def note_settings(self) -> None:
        owners = (*self._layers, *layer_internals.compiled_losses(self._model))
        numbers = (value for owner in owners for value in layer_internals.users_numbers(owner).values())
        self._settings = [one.trainable for one in self._layers], [bool(n) if type(n) is float else n for n in numbers]

    def look_for_changes(self) -> None:
        """A callback may thaw a layer, or set an attribute that opens a branch. What was seen is then forgotten."""
        earlier = self._settings
        self.note_settings()
        if earlier not in (None, self._settings):
            self.evidence, self.findings, self.has_changed = {}, {}, True
