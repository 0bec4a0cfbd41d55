"""Saves Keras's models, optimizers and metrics, through the saver of the backend."""

import functools
from typing import Any

import keras
import numpy as np

from batchfit._backends.keras import internals, layer_internals
from batchfit._trial.frames import is_users_class
from batchfit._trial.snapshot import Saver, Snapshot

KINDS = (keras.Layer, keras.optimizers.Optimizer, keras.Metric, keras.Variable, keras.random.SeedGenerator)


def variables_in(value: Any) -> list[Any]:
    """`variables`, since `weights` leaves out the state of seeds."""
    if isinstance(value, keras.Variable):
        return [value]
    if isinstance(value, keras.random.SeedGenerator):
        return [value.state]
    if not isinstance(value, keras.Layer):
        return list(value.variables) if isinstance(value, KINDS) else []
    owners = [*value.metrics, getattr(value, "optimizer", None), *internals.optimizers_of(value)]
    variables = (*value.trainable_variables, *internals.untrained_variables(value))
    return [*variables, *(variable for owner in owners for variable in variables_in(owner))]


class KerasSaver(Saver):
    def save_globals(self, snapshot: Snapshot) -> None:
        generator, put_back = internals.global_seed_generator()
        snapshot.on_restore(put_back)
        snapshot.add(generator)

    def save(self, value: Any, snapshot: Snapshot) -> bool:
        if not isinstance(value, KINDS):
            return False
        if isinstance(value, keras.Variable):
            _save_variable(value, snapshot)
            return True
        if isinstance(value, keras.Layer) and keras.backend.backend() == "tensorflow":
            _leave_out_frozen_variables(value, snapshot)
        for variable in variables_in(value):
            snapshot.add(variable)
        if isinstance(value, keras.Layer):
            for layer in internals.layers_of(value):
                _save_attributes(layer, snapshot)
                snapshot.add(vars(layer).get("optimizer"))  # a step may use that of a part which was compiled
        # On TensorFlow a traced step has captured the slots; its saver gives them their first values back.
        if keras.backend.backend() != "tensorflow":
            for optimizer in internals.optimizers_of(value) if isinstance(value, keras.Layer) else [value]:
                if isinstance(optimizer, keras.optimizers.Optimizer) and not optimizer.built:
                    snapshot.on_restore(internals.unbuilder(optimizer))
            if isinstance(value, keras.Metric) and not value.variables:
                snapshot.on_restore(value.reset_state)
        return True


def _leave_out_frozen_variables(layer: keras.Layer, snapshot: Snapshot) -> None:
    """Watches frozen TensorFlow variables and copies none. torch marks its own, and JAX's are donated each step."""
    from batchfit._backends.tensorflow.frozen import FrozenVariables

    for variable in layer.non_trainable_variables:
        if not snapshot.has(variable.value) and snapshot.watch(FrozenVariables).takes(variable.value):
            snapshot.skip(variable.value)


def _save_variable(variable: Any, snapshot: Snapshot) -> None:
    saved = snapshot.keep(variable.value)

    def restore() -> None:
        # TensorFlow's and torch's values are put back in place. JAX's are made anew.
        if (value := saved()) is not variable.value:
            variable.assign(value)

    snapshot.on_restore(restore)


def _save_attributes(layer: keras.Layer, snapshot: Snapshot) -> None:
    """torch's train mode and wrapped modules, and the counters and lists of the user's own layers."""
    attributes = vars(layer)
    if "training" in attributes:
        snapshot.on_restore(functools.partial(attributes.__setitem__, "training", attributes["training"]))
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        snapshot.add(layer.module)
    if layer.built and is_users_class(type(layer)):
        for name, value in list(attributes.items()):
            if name in layer_internals.built_in_attributes():
                continue
            if type(value) in (int, float, bool, str):
                snapshot.on_restore(functools.partial(attributes.__setitem__, name, value))
            elif not name.startswith("_") or isinstance(value, list | np.ndarray) or is_users_class(type(value)):
                snapshot.add(value)
