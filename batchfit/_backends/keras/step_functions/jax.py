"""Keras's functions on JAX, where the state is passed in and out. A program that gives none away can be run again."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from batchfit._backends.keras import internals
from batchfit._backends.keras.layer_internals import is_built_in
from batchfit._backends.keras.recompute import recomputing
from batchfit._backends.keras.step_functions.base import DONATED, Pass, Protection, Run, StepFunction
from batchfit._backends.keras.survey import Survey
from batchfit._data import batches
from batchfit._data.nodes import Batch
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.work import CannotRecoverError

#: Newer releases stack the batches of one execution.
_STACKS_BATCHES = "super_batch" in inspect.signature(DataAdapter.get_jax_iterator).parameters
#: A group of the state, and a place in it.
Place = tuple[int, int]


class _OfEachDevice(Slice):
    """A part under `DataParallel`, whose rows are counted for one device and stay on it."""

    @property
    def batch(self) -> Any:
        def cut(array: Any) -> Any:
            by_device = array.reshape(internals.devices_of_a_batch(), -1, *array.shape[1:])
            sliced = jax.lax.dynamic_slice_in_dim(by_device, self._start, self.rows, axis=1)
            return jax.device_put(sliced.reshape(-1, *array.shape[1:]), array.sharding)

        return self._whole if self.rows == self._all_rows else jax.tree.map(cut, self._whole)


class _Reader:
    """Waiting for a step would leave the device idle while the next batch is made, so that is drawn first."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self.batches = batches
        self._ahead: list[Any] = []

    def read_ahead(self) -> None:
        try:
            self._ahead = self._ahead or [next(self.batches)]
        except Exception as error:  # it is raised where the batch is due, also if it is the data's end
            self._ahead = [error]

    def __call__(self) -> Any:
        batch = self._ahead.pop() if self._ahead else next(self.batches)
        if isinstance(batch, Exception):
            raise batch
        return batch


class Function(StepFunction):
    def __init__(self, model: keras.Model, kind: str, original: Callable[..., Any] | None) -> None:
        super().__init__(model, kind, original)
        self._state: list[list[Any]] = []
        self._reader: _Reader | None = None
        self._has_given_away = False
        self._jit: Any = jax.jit if self.uses_xla else lambda function, **_: function
        self._add, self._apply = self._jit(_added, donate_argnums=1), self._jit(self._updated, donate_argnums=(0, 1))

    def _groups(self) -> list[list[Any]]:
        model = self.model
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if self.kind == "train" else []
        return groups + ([model.metrics_variables] if self.kind != "predict" else [])

    @functools.cached_property
    def _places(self) -> dict[int, Place]:
        return _places_in(self._groups())

    def call(self, arguments: tuple[Any, ...], run: Run) -> Any:
        state, batches = arguments
        if self._reader is None or self._reader.batches is not batches:
            self._reader = _Reader(batches)
        drawn = self._batches_of_a_call(self._reader)
        # Keras holds these lists too. They are changed in place, so that it holds no older state beside the new.
        self._state = [group if isinstance(group, list) else list(group) for group in state]
        try:
            return [run(batch) for batch in drawn][-1], tuple(self._state)
        finally:
            self._state = []

    def _batches_of_a_call(self, draw: _Reader) -> Iterator[Any]:
        first, count = draw(), self.model.steps_per_execution
        if count == 1 or not _STACKS_BATCHES:
            return itertools.chain([first], itertools.islice(iter(draw, None), count - 1))
        if type(first).__name__ == "PartialBatchList":
            return iter(first)
        places = range(len(jax.tree.leaves(first)[0]))
        return (jax.tree.map(functools.partial(_entry, place=place), first) for place in places)

    def in_trial(self, batch: Batch, run: Run) -> Any:
        internals.record_shardings(self.model)
        groups = self._groups()
        self._state = [[variable.value for variable in group] for group in groups]
        for variable in itertools.chain(*groups):  # as `fit` does, lest they hold the older state
            variable._value = None
        try:
            return run(batch)
        finally:
            for variable, value in zip(itertools.chain(*groups), itertools.chain(*self._state), strict=True):
                variable._value = value
            self._state = []

    def as_part(self, batch: Batch) -> Part:
        rows = batches.rows_of(batch) // internals.devices_of_a_batch()
        return (_OfEachDevice if internals.devices_of_a_batch() > 1 else Slice)(batch, rows, 0, rows)

    def _step(self, state: Any, batch: Batch) -> tuple[Any, Any]:
        # In a step that is not compiled, each loop and branch would be compiled anew at every call.
        with recomputing(self.model, self.recomputed), jax.disable_jit(bool(self.recomputed) and not self.uses_xla):
            logs, after = getattr(self.model, f"{self.kind}_step")(state, batch)
        return logs, (state[0], after) if self.kind == "predict" else after

    def _keeping_program(self) -> Callable[..., Any]:
        def step(state: Any, batch: Batch) -> tuple[Any, Any]:
            logs, after = self._step(state, batch)
            return logs, _changes(state, after)

        return self._jit(step, keep_unused=True)

    def _giving_program(self) -> Callable[..., Any]:
        return self._jit(functools.partial(self._step), donate_argnums=0)

    def _take(self, changes: Sequence[Sequence[Any]], *results: Any) -> None:
        """A failed program raises only when its results are waited for."""
        if self._reader and self.may_read_ahead:
            self._reader.read_ahead()
        jax.block_until_ready(results if self.uses_xla and jax.tree.leaves(results) else (changes, results))
        for group, changed in zip(self._state, changes, strict=True):
            group[:] = [old if new is None else new for old, new in zip(group, changed, strict=True)]

    def whole(self, batch: Batch) -> Any:
        self._has_given_away = self.kind == "train" and self.uses_xla and self.protection is Protection.NONE
        is_wrapped = self.kind == "train" and not is_built_in(self.original) and self.model.steps_per_execution == 1
        if self.original and is_wrapped and not self.recomputed:  # the user's function has to be called
            self._has_given_away = self.uses_xla
            logs, after = self.original(tuple(self._state), iter([batch]))
        elif self._has_given_away:
            logs, after = self._program(self._giving_program)(tuple(self._state), batch)
        else:
            logs, changes = self._program(self._keeping_program)(tuple(self._state), batch)
            self._take(changes, logs, next((new for group in changes for new in group if new is not None), None))
            return logs
        for group, values in zip(self._state, after, strict=True):
            group[:] = values
        return logs

    def without_update(self, batch: Batch, shares: Sequence[float], counts: bool) -> Pass:
        self._has_given_away, self._counts = False, counts
        changes, *results = self._program(self._part_program, counts)(tuple(self._state), batch, *shares)
        self._take(changes, *results)
        return Pass(*results)

    def _part_program(self) -> Callable[..., Any]:
        def step(state: Any, batch: Batch, share: Any) -> tuple[Any, ...]:
            with self._diverting(self._counts) as (diverted, terms):
                diverted.share = share
                logs, after = self._step(state, batch)
            update, places = self._the_update(diverted), _places_in(state)
            if not all(id(value) in places for value in (*update.weights, *update.slots)):
                raise CannotRecoverError("Its train_step changes the weights before it calls the optimizer.")
            self._optimizer = update.optimizer
            self._updated_places = [[places[id(value)] for value in group] for group in (update.weights, update.slots)]
            return _changes(state, after), logs, list(update.gradients), terms[0].count if self._counts else None

        return self._jit(step, keep_unused=True)

    def added(self, total: Any, gradients: Any, weight: float) -> Any:
        return (
            gradients if total is None and weight == 1 else jax.block_until_ready(self._add(total, gradients, weight))
        )

    def _updated(self, weights: Any, slots: Any, gradients: Any, factor: float) -> Any:
        return self._optimizer.stateless_apply(slots, _added(None, gradients, factor), weights)

    def update(self, gradients: Any, factor: float) -> None:
        self._has_given_away = self.uses_xla
        before = ([self._state[group][place] for group, place in places] for places in self._updated_places)
        after = self._apply(*before, gradients, factor)
        for (group, place), value in zip(itertools.chain(*self._updated_places), itertools.chain(*after), strict=True):
            self._state[group][place] = value

    def survey(self, batch: Batch) -> Survey:
        (survey := Survey(self.model)).run(self.model.train_step, tuple(self._state), batch)
        return survey

    def reading(self) -> contextlib.AbstractContextManager[object]:
        variables = [*self.model.trainable_variables, *self.model.non_trainable_variables]
        return keras.StatelessScope(list(zip(variables, itertools.chain(*self._state[:2]), strict=True)))

    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        return [self._state[group][place] for group, place in (self._places[id(one)] for one in variables)]

    def set_values(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            group, place = self._places[id(variable)]
            earlier = self._state[group][place]
            self._state[group][place] = jax.device_put(jax.numpy.asarray(value, earlier.dtype), earlier.sharding)

    def left_as_it_is(self) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        for group in self._state:
            stack.callback(group.__setitem__, slice(None), list(group))
        return stack

    def go_back(self, error: Exception) -> None:
        if self._has_given_away:
            raise CannotRecoverError(DONATED)


def _entry(array: Any, place: int) -> Any:
    return array[place]


def _places_in(groups: Sequence[Sequence[Any]]) -> dict[int, Place]:
    return {id(item): (group, place) for group, items in enumerate(groups) for place, item in enumerate(items)}


def _changes(state: Any, after: Any) -> list[list[Any]]:
    """None for each array that stays as it was, since to return it would be to copy it."""
    pairs = zip(state, after, strict=True)
    return [[None if new is old else new for old, new in zip(*pair, strict=True)] for pair in pairs]


def _added(total: Any, gradients: Any, weight: Any) -> Any:
    weighted = jax.tree.map(lambda gradient: gradient * weight, gradients)
    return weighted if total is None else jax.tree.map(jax.numpy.add, total, weighted)
