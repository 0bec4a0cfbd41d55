"""All use of the private parts of Keras's models and optimizers."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from batchfit._data.nodes import Batch
from batchfit._trial.closures import outer_variables
from batchfit._trial.objects import is_stateful_class
from batchfit._trial.snapshot import Snapshot

#: A longer container is taken for data.
_MOST_OPTIMIZERS = 64


def release() -> tuple[int, ...]:
    return tuple(map(int, keras.__version__.split(".")[:2]))


def nbytes(shape: Sequence[int], dtype: str) -> int:
    bits = "".join(filter(str.isdigit, dtype.split("_")[0]))
    return math.prod(shape) * int(bits or 8) // 8


def variable_bytes(variable: Any) -> int:
    return nbytes(variable.shape, variable.dtype)


def devices_of_a_batch() -> int:
    """The number of devices among which `DataParallel` shares out a batch."""
    distribution = keras.distribution.distribution()
    return distribution.device_mesh.shape[0] if distribution else 1


def layers_of(layer: keras.Layer) -> list[Any]:
    return layer._flatten_layers()


def untrained_variables(layer: keras.Layer) -> list[Any]:
    """On TensorFlow and torch, Keras does not list the states of a stateful recurrent layer."""
    states = keras.tree.flatten([part.states for part in layers_of(layer) if isinstance(part, keras.layers.RNN)])
    return list({id(one): one for one in (*layer.non_trainable_variables, *states) if one is not None}.values())


def batch_norms_of(layer: keras.Layer) -> list[Any]:
    """A frozen one goes by its stored statistics, and is left out."""
    return [part for part in layers_of(layer) if isinstance(part, keras.layers.BatchNormalization) and part.trainable]


def has_call(model: keras.Model) -> bool:
    return type(model).call is not keras.Model.call


def call(model: keras.Model, inputs: Any, training: bool) -> Any:
    return model(inputs, training=training) if model._call_has_training_arg else model(inputs)


def build(model: keras.Model, batch: Batch, rows: int | None, trains: bool) -> None:
    """Builds the model as `fit` does. TensorFlow does so in its first trace, and so with the user's `rows`."""
    with strategy_scope(model):
        if keras.backend.backend() != "tensorflow":
            model._symbolic_build(data_batch=batch)
        elif not model.built and has_call(model):
            from batchfit._backends.tensorflow.traces import trace_at

            inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
            trace_at(rows, functools.partial(call, model, training=trains), inputs)


def strategy_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    strategy = getattr(model, "_distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def global_seed_generator() -> tuple[Any, Callable[[], None]]:
    """The generator, or None before its first use; and how to make that the generator again."""
    from keras.src.backend.common import global_state

    generator = global_state.get_global_attribute("global_seed_generator")
    return generator, functools.partial(global_state.set_global_attribute, "global_seed_generator", generator)


def sync_state(model: keras.Model) -> None:
    """On JAX the variables are out of date during an epoch. After this `fit` reads them again."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


def record_shardings(model: keras.Model) -> None:
    """Older releases' steps on JAX read what `fit` or `evaluate` has recorded of the variables."""
    if hasattr(model, "_record_training_state_sharding_spec"):
        model._record_training_state_sharding_spec()


def other_optimizers(model: keras.Model) -> list[Any]:
    """The optimizers beside `model.optimizer` that a train step can reach: on the model, or around the step."""
    roots = list(vars(model).values())
    if isinstance(model, keras.Model) and type(model).train_step is not keras.Model.train_step:
        roots += [value for value, _ in outer_variables(model.train_step)]
        roots += [item for root in roots for item in _items(root)]
    found = {id(value): value for value in roots if isinstance(value, keras.Optimizer)}
    return [value for value in found.values() if value is not vars(model).get("optimizer")]


def _items(value: Any, depth: int = 2) -> list[Any]:
    """What a container or a plain object holds, and what those hold."""
    if isinstance(value, keras.Layer | keras.Optimizer) or not depth:
        return []
    if isinstance(value, Mapping | list | tuple):
        items = list(itertools.islice(value.values() if isinstance(value, Mapping) else value, _MOST_OPTIMIZERS))
    else:
        items = list(getattr(value, "__dict__", {}).values()) if is_stateful_class(type(value)) else []
    return [*items, *(inner for item in items for inner in _items(item, depth - 1))]


def optimizers_of(model: keras.Model) -> list[Any]:
    """The optimizers that hold a rate. A model with its own, such as a GAN, has Keras's unused default last."""
    outer = (*other_optimizers(model), getattr(model, "optimizer", None))
    return [part for optimizer in outer if optimizer is not None for part in parts_of(optimizer)]


def parts_of(optimizer: keras.Optimizer) -> list[Any]:
    if hasattr(optimizer, "inner_optimizer"):
        return parts_of(optimizer.inner_optimizer)
    return [part for inner in getattr(optimizer, "optimizers", None) or () for part in parts_of(inner)] or [optimizer]


def unbuilder(part: Any) -> Callable[[], None]:
    """How to make an optimizer, or the compiled loss or metrics, forget the variables that it is about to get."""
    return Snapshot([], [vars(part), vars(part._tracker)], generators=False).restore


def rate_of(optimizer: keras.Optimizer) -> Any:
    """A variable, a schedule or a function."""
    return optimizer._learning_rate


def step_counter(optimizer: keras.Optimizer) -> Any:
    """The variable that schedules are called with. Under accumulation it counts every batch."""
    return optimizer._iterations


def replace_schedule(optimizer: keras.Optimizer, rate_at: Callable[[Any], Any] | None) -> None:
    """Train at `rate_at(step)`, or stop doing so. A saved model does not show it."""
    vars(optimizer).pop("_get_current_learning_rate", None)
    if rate_at:
        vars(optimizer)["_get_current_learning_rate"] = lambda: rate_at(optimizer._iterations)


def set_accumulation(optimizer: keras.Optimizer, steps: int) -> None:
    """Keras takes this only from the constructor. The object stays the same, since the model and the user hold it."""
    old_steps = optimizer.gradient_accumulation_steps or 1
    config = optimizer.get_config() | {"gradient_accumulation_steps": steps if steps > 1 else None}
    is_variable = isinstance(optimizer._learning_rate, keras.Variable)
    fresh = type(optimizer).from_config(config if is_variable else config | {"learning_rate": 0.0})
    if not is_variable:
        fresh.learning_rate = optimizer._learning_rate
    vars(fresh).update({name: value for name, value in vars(optimizer).items() if name.startswith("_exclude_from")})
    if optimizer.built:
        fresh.build(optimizer._trainable_variables)

    def slots(owner: Any) -> list[Any]:
        return [variable for variable in owner.variables if "gradient_accumulator" not in variable.name]

    for new, old in zip(slots(fresh), slots(optimizer), strict=True):
        new.assign(old.value)
    fresh._iterations.assign(int(optimizer._iterations.numpy()) // old_steps * steps)
    vars(optimizer).clear()
    vars(optimizer).update(vars(fresh))


@contextlib.contextmanager
def parts_left_unbuilt(model: keras.Model) -> Iterator[None]:
    """`fit` looks at the data, and so draws random numbers, only if it finds something to build."""
    compiled = [getattr(model, name, None) for name in ("optimizer", "_compile_loss", "_compile_metrics")]
    with contextlib.ExitStack() as stack:
        for part in {id(part): part for part in (*optimizers_of(model), *compiled) if part is not None}.values():
            if not part.built:
                stack.callback(unbuilder(part))
                stack.callback(getattr(part, "reset_state", list))  # the metric objects inside are the user's
        yield
