"""Keras's functions on torch."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from batchfit._backends.keras import internals, layer_internals
from batchfit._backends.keras.isolation import SMALL_BYTES
from batchfit._backends.keras.recompute import recomputing
from batchfit._backends.keras.step_functions.base import HALF_UPDATED, Pass, Run, StepFunction
from batchfit._backends.keras.survey import Survey
from batchfit._data.nodes import Batch
from batchfit._recovery.work import CannotRecoverError

_WROTE_STATE = "It had written to a variable of 1 MiB or more, of which batchfit keeps no copy."


class Function(StepFunction):
    def __init__(self, model: keras.Model, kind: str, original: Callable[..., Any] | None) -> None:
        super().__init__(model, kind, original)
        self._calls = 0
        self._counters = [internals.step_counter(part) for part in internals.optimizers_of(model) if kind == "train"]

    def call(self, arguments: tuple[Any, ...], run: Run) -> Any:
        return [run(batch) for batch in arguments[0]][-1]

    def in_trial(self, batch: Batch, run: Run) -> Any:
        self.model.train()
        with torch.enable_grad():
            return run(batch)

    def whole(self, batch: Batch) -> Any:
        if self.original and not self.recomputed:
            return self.original([batch])
        with recomputing(self.model, self.recomputed):
            return self.model.train_step(batch)

    def without_update(self, batch: Batch, shares: Sequence[float], counts: bool) -> Pass:
        self.model.zero_grad()  # the step does so only after its forward pass, which would then have less room
        with recomputing(self.model, self.recomputed), self._diverting(counts) as (diverted, terms):
            (diverted.share,) = shares
            logs = self.model.train_step(batch)
        update = self._the_update(diverted)
        self.model.zero_grad()
        self._optimizer, self._weights = update.optimizer, update.weights
        return Pass(logs, list(update.gradients), terms[0].count if counts else None)

    @torch.no_grad()
    def added(self, total: Any, gradients: Any, weight: float) -> Any:
        for place, earlier in enumerate(total or [None] * len(gradients)):
            weighted = gradients[place] if gradients[place] is None or weight == 1 else gradients[place] * weight
            gradients[place] = earlier if weighted is None else weighted if earlier is None else weighted + earlier
        return gradients

    @torch.no_grad()
    def update(self, gradients: Any, factor: float) -> None:
        self._optimizer.apply(self.added(None, gradients, factor), self._weights)

    def survey(self, batch: Batch) -> Survey:
        self.model.zero_grad()
        (survey := Survey(self.model)).run(self.model.train_step, batch)
        return survey

    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        return [variable.value.detach().clone() for variable in variables]

    def _find_state(self) -> None:
        """Keras's own layers move nothing while they are frozen, but for their seeds."""
        layers = internals.layers_of(self.model)
        frozen = (layer for layer in layers if not layer.trainable and layer_internals.is_built_in(type(layer)))
        idle = {id(one) for layer in frozen for one in (*layer._trainable_variables, *layer._non_trainable_variables)}
        state = [variable for variable in internals.untrained_variables(self.model) if id(variable) not in idle]
        self._large = [variable.value for variable in state if internals.variable_bytes(variable) > SMALL_BYTES]
        self._small = [variable for variable in state if internals.variable_bytes(variable) <= SMALL_BYTES]
        self._small += self.model.metrics_variables
        self._layers = [layer for layer in layers if layer_internals.users_numbers(layer)]

    def before_step(self, updates: bool = True) -> None:
        if self._calls < 2 or self._calls.bit_count() == 1:  # the first step makes some, and looking for them is slow
            self._find_state()
        self._calls += 1
        self._saved, self._numbers = self.values_of(self._small), list(map(layer_internals.users_numbers, self._layers))
        self._versions = _versions([counter.value for counter in self._counters]), _versions(self._large)

    def has_updated(self) -> bool:
        return _versions([counter.value for counter in self._counters]) != self._versions[0]

    def go_back(self, error: Exception) -> None:
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        is_updating = any(isinstance(owner, keras.optimizers.Optimizer) for owner in owners)
        if is_updating or (self.has_updated() and not self.is_built_in_step):
            raise CannotRecoverError(HALF_UPDATED)
        if _versions(self._large) != self._versions[1]:
            raise CannotRecoverError(_WROTE_STATE)
        self.model.zero_grad()
        self._restore(self._small, self._saved)
        for layer, numbers in zip(self._layers, self._numbers, strict=True):
            vars(layer).update(numbers)


def _versions(tensors: Sequence[Any]) -> list[int]:
    return [tensor._version for tensor in tensors]
