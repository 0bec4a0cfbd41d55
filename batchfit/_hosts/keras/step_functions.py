"""Keras's train, test and predict functions on each backend: a whole batch, a part, and the way back after an error."""

import abc
import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import keras

from batchfit._backends.keras import internals, steps, updates
from batchfit._hosts.keras.internals import release

#: Weights that are not trained and are no larger than this are statistics and seeds, which a step may move.
_SMALL_BYTES = 1 << 20
#: On TensorFlow, older releases draw each batch inside the graph of the step.
_DRAWS_IN_GRAPH = release() < (3, 16)


class StepFunction(abc.ABC):
    """Stands for `own`, the model's function of that kind."""

    #: Its logs are then running means, and the last part's speak for all.
    uses_metrics = True

    def __init__(self, model: Any, kind: str, own: Callable[..., Any]) -> None:
        self.model, self.kind, self.own = model, kind, own
        self.optimizers = updates.outer_optimizers(model) if kind == "train" else []

    @abc.abstractmethod
    def call(self, arguments: tuple[Any, ...], run: Callable[[Any], Any]) -> Any:
        """What `own(*arguments)` returns, where `run(batch)` gives a batch's logs or outputs."""

    @abc.abstractmethod
    def whole(self, batch: Any) -> Any:
        """As without batchfit. It is also a part that is a step of its own."""

    @abc.abstractmethod
    def part(self, batch: Any, earlier: Any, share: float, is_last: bool) -> tuple[Any, Any]:
        """The logs, and the sum of gradients so far. The last part makes the update."""

    @abc.abstractmethod
    def metric_values(self) -> list[Any]:
        """Of `model.metrics_variables`. Later steps do not change them."""

    @abc.abstractmethod
    def set_metric_values(self, values: Sequence[Any]) -> None: ...

    @abc.abstractmethod
    def left_as_it_is(self) -> contextlib.AbstractContextManager[object]:
        """Around steps that make no update."""

    def before_step(self) -> None:  # noqa: B027 - optional
        """Note what `go_back` needs."""

    def go_back(self) -> None:  # noqa: B027 - optional
        """Take what a failed step has added out of the metrics."""

    def why_stuck(self, error: Exception) -> str | None:
        """Why the step that raised `error` cannot be run again."""
        return None

    def has_updated(self) -> bool:
        """Whether the step failed only after its update."""
        return False


_HALF_UPDATED = "It failed while the optimizer was updating the weights, which fewer rows would not help."
_DONATED = "XLA has given the weights' memory to the step that failed. Use a larger margin, or a memory_limit."


class _WithVariables(StepFunction):
    """For the backends whose steps change variables in place."""

    def __init__(self, model: Any, kind: str, own: Callable[..., Any]) -> None:
        super().__init__(model, kind, own)
        self._calls = 0
        self._variables: list[Any] = []
        self._saved: list[Any] = []

    @abc.abstractmethod
    def _copy(self, variable: Any) -> Any: ...

    def _counters(self) -> list[Any]:
        return [internals.step_counter(internals.parts_of(optimizer)[0]) for optimizer in self.optimizers[:1]]

    def before_step(self) -> None:
        if self._calls < 2:  # the first step makes them, and looking for them is slow
            self._variables = [] if self.kind == "predict" else [*self.model.metrics_variables, *self._counters()]
        self._calls += 1
        self._saved = list(map(self._copy, self._variables))

    def go_back(self) -> None:
        saved = dict(zip(map(id, self._variables), self._saved, strict=True))
        for variable in self.model.metrics_variables if self.kind != "predict" else ():
            variable.assign(saved.get(id(variable), keras.ops.zeros(variable.shape, variable.dtype)))

    def _updates_before(self) -> int:
        return int(self._saved[-1])

    def metric_values(self) -> list[Any]:
        return list(map(self._copy, self.model.metrics_variables))

    def set_metric_values(self, values: Sequence[Any]) -> None:
        variables = self.model.metrics_variables
        # Metrics that were made since the values were read start from nothing.
        known = values if len(values) == len(variables) else [keras.ops.zeros(v.shape, v.dtype) for v in variables]
        for variable, value in zip(variables, known, strict=True):
            variable.assign(value)

    def left_as_it_is(self) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        stack.callback(self.set_metric_values, self.metric_values())
        for variable in self.model.non_trainable_variables:
            if steps.variable_bytes(variable) <= _SMALL_BYTES:
                stack.callback(variable.assign, self._copy(variable))
        return stack

    def _summing_step(self, batch: Any, earlier: Any, share: Any, finish: updates.Intercept | None) -> tuple[Any, Any]:
        total = updates.Sum(earlier, share, finish)
        with updates.intercepted(self.optimizers, total):
            return self.model.train_step(batch), total.gradients


class OnTorch(_WithVariables):
    def call(self, arguments: tuple[Any, ...], run: Callable[[Any], Any]) -> Any:
        return run(arguments[0][0])

    def whole(self, batch: Any) -> Any:
        return self.own([batch])

    def part(self, batch: Any, earlier: Any, share: float, is_last: bool) -> tuple[Any, Any]:
        self.model.zero_grad()  # the step does so only after its forward pass, which would then have less room
        return self._summing_step(batch, earlier, share, updates.plainly if is_last else None)

    def _copy(self, variable: Any) -> Any:
        return variable.value.detach().clone()

    def why_stuck(self, error: Exception) -> str | None:
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        return _HALF_UPDATED if any(isinstance(owner, keras.optimizers.Optimizer) for owner in owners) else None

    def has_updated(self) -> bool:
        return bool(self.optimizers) and int(self._counters()[0].value) > self._updates_before()


class OnTensorFlow(_WithVariables):
    def __init__(self, model: Any, kind: str, own: Callable[..., Any]) -> None:
        import tensorflow as tf

        super().__init__(model, kind, own)
        self._tf, self._uses_xla = tf, steps.is_jit_compiled(model)
        self._drawn = self._spec = None
        self._is_guarded = kind == "train" and not self._uses_xla
        if self._is_guarded and "update_begun" not in vars(own):
            # The step that is traced with it may outlive this object, so the function holds it.
            vars(own)["update_begun"] = tf.Variable(-1, dtype=tf.int64, trainable=False)
        self._part = tf.autograph.experimental.do_not_convert(self._part_step)
        if not model.run_eagerly:
            self._part = tf.function(
                functools.partial(self._part), jit_compile=model.jit_compile, reduce_retracing=True
            )

    def call(self, arguments: tuple[Any, ...], run: Callable[[Any], Any]) -> Any:
        if self.kind == "predict":
            return run(arguments[0][0])
        self._drawn, self._spec = next(arguments[0], None), arguments[0].element_spec
        if self._drawn is None:  # the data has run out, which each release of Keras handles in its own way
            return self.own(*arguments)
        try:
            return run(self._drawn)
        finally:
            self._drawn = None

    def whole(self, batch: Any) -> Any:
        with updates.intercepted(self.optimizers if self._is_guarded else (), self._marked_update):
            return self._as_keras_traces()(batch) if batch is self._drawn and _DRAWS_IN_GRAPH else self.own([batch])

    def _as_keras_traces(self) -> Callable[[Any], Any]:
        """For the shapes that the data declares, and not for those of one batch, which would round differently."""
        traces, own = vars(self.own).setdefault("traces", []), self.own
        if not (traces and traces[0] == self._spec):
            step = self._tf.function(lambda batch: own([batch]), input_signature=[self._spec], autograph=False)
            traces[:] = self._spec, step.python_function if self.model.run_eagerly else step
        return traces[1]

    def _marked_update(self, update: Callable[[Sequence[Any]], Any], gradients: Sequence[Any], *_: object) -> Any:
        def mark() -> Any:
            return vars(self.own)["update_begun"].assign(self._tf.cast(self._counters()[0].value, "int64"))

        updates.wait_for_gradients(self.model, gradients, then=mark)
        return update(gradients)

    def _part_step(self, batch: Any, earlier: Any, share: Any, is_last: bool) -> tuple[Any, Any]:
        finish = self._marked_update if self._is_guarded else updates.plainly
        return self._summing_step(batch, earlier, share, finish if is_last else None)

    def part(self, batch: Any, earlier: Any, share: float, is_last: bool) -> tuple[Any, Any]:
        return self._part(batch, earlier, self._tf.constant(share, "float64"), is_last)

    def _copy(self, variable: Any) -> Any:
        # This is a second reference, which also keeps XLA from freeing the variable when it fails.
        # `read_value()` gives the same, and takes several times as long.
        return self._tf.raw_ops.ReadVariableOp(resource=variable.value.handle, dtype=variable.value.dtype)

    def why_stuck(self, error: Exception) -> str | None:
        if self.kind != "train":
            return None
        if self._uses_xla:
            return _DONATED
        return _HALF_UPDATED if int(vars(self.own)["update_begun"]) == self._updates_before() else None


class OnJax(StepFunction):
    """The state is passed in and out. Only a step that updates may use it up, so any other can be run again."""

    def __init__(self, model: Any, kind: str, own: Callable[..., Any]) -> None:
        import jax

        super().__init__(model, kind, own)
        self._jax = jax
        self._state: list[Any] = []
        compiled = jax.jit if steps.is_jit_compiled(model) else lambda function, **_: function
        self._changes = compiled(self._changes_of_step)
        self._last_part = compiled(functools.partial(self._step, finish=updates.plainly), donate_argnums=0)

    def call(self, arguments: tuple[Any, ...], run: Callable[[Any], Any]) -> Any:
        state, batches = arguments
        batch, self._state = next(batches), list(state)
        try:
            return run(batch), tuple(self._state)
        finally:
            self._state = []

    def _step(self, state: Any, batch: Any, earlier: Any, share: Any, finish: updates.Intercept | None = None) -> Any:
        total = updates.Sum(earlier, share, finish)
        with updates.intercepted(self.optimizers, total):
            logs, after = getattr(self.model, f"{self.kind}_step")(state, batch)
        return logs, (state[0], after) if self.kind == "predict" else after, total.gradients

    def _changes_of_step(self, state: Any, batch: Any, earlier: Any, share: Any) -> Any:
        """None for each array that stays as it was, since to return it would be to copy it."""
        logs, after, gradients = self._step(state, batch, earlier, share)
        pairs = zip(state, after, strict=True)
        return (
            logs,
            [[None if new is old else new for old, new in zip(*pair, strict=True)] for pair in pairs],
            gradients,
        )

    def whole(self, batch: Any) -> Any:
        if self.kind != "train":
            return self.part(batch, None, 1, is_last=False)[0]
        logs, state = self.own(tuple(self._state), iter([batch]))
        self._state = list(state)
        return logs

    def part(self, batch: Any, earlier: Any, share: float, is_last: bool) -> tuple[Any, Any]:
        if is_last:
            logs, state, _ = self._last_part(tuple(self._state), batch, earlier, share)
            self._state = list(state)
            return logs, None
        # A failed computation raises only when its result is waited for.
        logs, changes, gradients = self._jax.block_until_ready(self._changes(tuple(self._state), batch, earlier, share))
        pairs = zip(self._state, changes, strict=True)
        self._state = [[old if new is None else new for old, new in zip(*pair, strict=True)] for pair in pairs]
        return logs, gradients

    def metric_values(self) -> list[Any]:
        return [] if self.kind == "predict" else [value.copy() for value in self._state[-1]]

    def set_metric_values(self, values: Sequence[Any]) -> None:
        if self.kind != "predict":
            self._state[-1] = list(values)

    def left_as_it_is(self) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        stack.callback(setattr, self, "_state", list(self._state))
        return stack

    def why_stuck(self, error: Exception) -> str | None:
        return _DONATED if self.kind == "train" else None


def step_function(model: Any, kind: str, own: Callable[..., Any]) -> StepFunction:
    by_backend: dict[str, Callable[..., StepFunction]] = {"torch": OnTorch, "tensorflow": OnTensorFlow, "jax": OnJax}
    return by_backend[keras.backend.backend()](model, kind, own)
