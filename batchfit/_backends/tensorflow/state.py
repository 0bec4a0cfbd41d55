"""Saves TensorFlow's variables and generators."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

from batchfit._trial.snapshot import Saver, Snapshot
from batchfit._trial.stash import Read


def variables_in(value: Any) -> list[Any]:
    if isinstance(value, tf.Variable):
        return [value]
    if isinstance(value, tf.random.Generator):
        return [value.state]
    if isinstance(value, tf.Module):
        return list(value.variables)
    if isinstance(value, tf.__internal__.tracking.Trackable) and not isinstance(value, list | dict | tf.data.Dataset):
        return [part for part in tf.train.TrackableView(value).descendants() if isinstance(part, tf.Variable)]
    return []


def copy_of(tensor: Any, snapshot: Snapshot) -> Read:
    return snapshot.stash.keep(np.asarray(tensor.numpy()), shares_host="CPU" in tensor.device)


class TensorFlowSaver(Saver):
    def save_globals(self, snapshot: Snapshot) -> None:
        # Asking for the global generator would make one, and start the runtime.
        generator = stateful_random_ops.global_generator
        snapshot.on_restore(functools.partial(setattr, stateful_random_ops, "global_generator", generator))
        snapshot.add(generator)
        snapshot.add(getattr(context.context_safe(), "_rng", None))  # seeds each new op after set_seed
        _reset_new_variables(snapshot)

    def save(self, value: object, snapshot: Snapshot) -> bool:
        if isinstance(value, tf.Variable):
            read = copy_of(value, snapshot)
            snapshot.on_restore(lambda: value.assign(read(), read_value=False))
            return True
        variables = variables_in(value)
        for variable in variables:
            snapshot.add(variable)
        return bool(variables) or (hasattr(type(value), "shape") and tf.is_tensor(value))  # which calls `__getattr__`


def _reset_new_variables(snapshot: Snapshot) -> None:
    """Slots and layers that a trial builds cannot be unmade: a traced step has captured them. They start anew."""
    created: list[tuple[weakref.ref[Any], Callable[[], Any]]] = []

    def record(make: Any, **arguments: Any) -> Any:
        variable, initial = make(**arguments), arguments.get("initial_value")
        if not callable(initial):
            known = tf.get_static_value(initial) if tf.is_tensor(initial) else np.array(initial)
            initial = functools.partial(tf.zeros, variable.shape, variable.dtype) if known is None else lambda: known
        created.append((weakref.ref(variable), initial))
        return variable

    def reset() -> None:
        for reference, initial in created:
            if (variable := reference()) is not None:
                variable.assign(tf.cast(initial(), variable.dtype), read_value=False)

    snapshot.exits.enter_context(tf.variable_creator_scope(record))
    snapshot.on_restore(reset)
