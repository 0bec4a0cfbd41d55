"""All use of Keras's private parts.

`fit` builds its batches before any callback runs, and does not hand them over. So the callback finds the
running `fit` on the stack, and builds its iterator again in place.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras

from batchfit._core.errors import BatchFitError
from batchfit._trial.snapshot import Snapshot

OLDEST = (3, 7)
_FIT_LOCALS = (
    *(
        "x",
        "y",
        "sample_weight",
        "class_weight",
        "batch_size",
        "shuffle",
        "steps_per_epoch",
        "epoch_iterator",
    ),
    *("validation_data", "validation_steps", "validation_batch_size", "epochs", "initial_epoch", "callbacks"),
)
_ITERATOR_ARGUMENTS = {"x", "y", "sample_weight", "batch_size", "steps_per_epoch", "shuffle", "class_weight"}


def _not_understood(what: str) -> BatchFitError:
    return BatchFitError(
        f"BatchFit does not understand Keras {keras.__version__}: {what}. Nothing was changed. It works from "
        f"Keras {'.'.join(map(str, OLDEST))} on; with this one, call batchfit.find_max_batch(model, data) and pass "
        "its answer to fit."
    )


class Fit:
    """The arguments of a running `model.fit`, after it has split off validation data."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        if tuple(map(int, keras.__version__.split(".")[:2])) < OLDEST:
            raise _not_understood("it is too old")
        if missing := [name for name in _FIT_LOCALS if name not in arguments]:
            raise _not_understood(f"its fit has no {missing[0]!r}")
        self.model, self.arguments, self._iterator = model, arguments, arguments["epoch_iterator"]
        parameters = {name for kind in type(self._iterator).__mro__[:-1] for name in inspect.signature(kind).parameters}
        if not (parameters >= _ITERATOR_ARGUMENTS and hasattr(self._iterator, "data_adapter")):
            raise _not_understood("its epoch iterator is built another way")
        if not hasattr(model, "_eval_epoch_iterator"):
            raise _not_understood("it keeps its validation batches another way")
        if not all(hasattr(each, "_learning_rate") and hasattr(each, "_iterations") for each in optimizers_of(model)):
            raise _not_understood("its optimizers keep their rate another way")

    @classmethod
    def running(cls, model: Any) -> Fit | None:
        """The innermost of Keras's own calls on `model`, if that is `fit`."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            in_keras = frame.f_globals.get("__name__", "").startswith("keras.")
            if (
                in_keras
                and frame.f_code.co_name in ("fit", "evaluate", "predict")
                and frame.f_locals.get("self") is model
            ):
                return cls(model, {"callbacks": None, **frame.f_locals}) if frame.f_code.co_name == "fit" else None
        return None

    @classmethod
    def required(cls, model: Any) -> Fit:
        if (fit := cls.running(model)) is None:
            raise _not_understood("the callback was not called by its fit")
        return fit

    @property
    def callbacks(self) -> list[Any]:
        """While `fit` is still wrapping them they are the user's list, or nested lists."""
        given = self.arguments["callbacks"]
        return list(getattr(given, "callbacks", None) or keras.tree.flatten(given))

    def training_data(self) -> Any:
        """Arrays with their weights, the generator with what Keras drew from it, or else `x` as it came."""
        adapter, x = self._iterator.data_adapter, self.arguments["x"]
        if inspect.isgenerator(x):
            return adapter.generator()
        return adapter._inputs if type(adapter).__name__ == "ArrayDataAdapter" else x

    @property
    def array_batch_size(self) -> int | None:
        return getattr(self._iterator.data_adapter, "_batch_size", None)

    @property
    def batches_per_epoch(self) -> int | None:
        return self._iterator.num_batches

    def _iterator_settings(self) -> dict[str, Any]:
        settings = {"steps_per_execution": self.model.steps_per_execution}
        if keras.backend.backend() == "tensorflow":
            settings["distribute_strategy"] = self.model.distribute_strategy
        return settings

    def train_on(self, data: Any, batch_size: int, steps: int | None) -> None:
        """`data` replaces `x`, unless it is None."""
        given = {name: self.arguments[name] for name in _ITERATOR_ARGUMENTS}
        given |= {"batch_size": batch_size, "steps_per_epoch": steps}
        if data is not None:
            # Keras has already said that it ignores `shuffle` for these.
            finite = isinstance(data, keras.utils.PyDataset) and data.num_batches is not None
            given |= {"x": data, "shuffle": given["shuffle"] and finite}
        epoch = getattr(self._iterator.data_adapter, "_epoch", None)
        signature = getattr(self._iterator.data_adapter, "_output_signature", None)
        vars(self._iterator).clear()  # the old one may hold a copy of the data
        self._iterator.__init__(**given, **self._iterator_settings())
        _keep_signature(self._iterator, signature)
        # Shuffles are seeded by this count. `reset()` would set it too, but call the user's epoch hook again.
        if epoch is not None:
            self._iterator.data_adapter._epoch = epoch

    def validate_on(self, data: Any, batch_size: int, steps: int | None) -> None:
        def iterator(source: Any) -> Any:
            x, y, weights = keras.utils.unpack_x_y_sample_weight(source)
            arguments = {"batch_size": batch_size, "steps_per_epoch": steps, **self._iterator_settings()}
            return type(self._iterator)(x=x, y=y, sample_weight=weights, shuffle=False, **arguments)

        own = self.arguments["validation_data"]
        resized = self.model._eval_epoch_iterator = iterator(own if data is None else data)
        if getattr(resized.data_adapter, "_output_signature", None) and not inspect.isgenerator(data):
            _keep_signature(resized, iterator(own).data_adapter._output_signature)


def _keep_signature(iterator: Any, signature: Any) -> None:
    """On TensorFlow an axis may vary only if it does so in the first two batches, and large ones often agree."""
    adapter = iterator.data_adapter
    if signature is not None and signature != adapter._output_signature:
        adapter._output_signature = signature
        dataset = adapter.get_tf_dataset()
        iterator._distributed_dataset = iterator._distribute_strategy.experimental_distribute_dataset(dataset)


def layers_of(layer: Any) -> list[Any]:
    return layer._flatten_layers()


def build(model: Any, batch: Any) -> None:
    """As `fit` does before its first step. TensorFlow's builds during the step, unless it is distributed."""
    if keras.backend.backend() != "tensorflow" or (not model.built and type(model).call is not keras.Model.call):
        with strategy_scope(model):
            model._symbolic_build(data_batch=batch)


def strategy_scope(model: Any) -> contextlib.AbstractContextManager[Any]:
    strategy = getattr(model, "_distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def global_seed_generator() -> tuple[Any, Callable[[], None]]:
    """The generator, or None before its first use; and how to make that the generator again."""
    from keras.src.backend.common import global_state

    generator = global_state.get_global_attribute("global_seed_generator")
    return generator, functools.partial(global_state.set_global_attribute, "global_seed_generator", generator)


def sync_state(model: Any) -> None:
    """On JAX the variables are out of date during an epoch. After this `fit` reads them again."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


def record_shardings(model: Any) -> None:
    """Older releases' steps on JAX read what `fit` or `evaluate` has recorded of the variables."""
    if hasattr(model, "_record_training_state_sharding_spec"):
        model._record_training_state_sharding_spec()


def optimizers_of(model: Any) -> list[Any]:
    """Those that hold a rate. A model with its own, such as a GAN, has Keras's unused default last."""
    main = getattr(model, "optimizer", None)
    own = [each for each in vars(model).values() if isinstance(each, keras.optimizers.Optimizer) and each is not main]
    return [part for each in (*own, main) if each is not None for part in parts_of(each)]


def parts_of(optimizer: Any) -> list[Any]:
    inner = (
        [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else getattr(optimizer, "optimizers", None)
    )
    return [part for each in inner for part in parts_of(each)] if inner else [optimizer]


def unbuilder(part: Any) -> Callable[[], None]:
    """How to make an optimizer, or the compiled loss or metrics, forget the variables that it is about to get."""
    return Snapshot([], [vars(part), vars(part._tracker)], generators=False).restore


def rate_of(optimizer: Any) -> Any:
    """A variable, a schedule or a function."""
    return optimizer._learning_rate


def step_counter(optimizer: Any) -> Any:
    """The variable that schedules are called with. Under accumulation it counts every batch."""
    return optimizer._iterations


def replace_schedule(optimizer: Any, rate_at: Callable[[Any], Any] | None) -> None:
    """Train at `rate_at(step)`, or stop doing so. A saved model does not show it."""
    vars(optimizer).pop("_get_current_learning_rate", None)
    if rate_at:
        vars(optimizer)["_get_current_learning_rate"] = lambda: rate_at(optimizer._iterations)


def set_accumulation(optimizer: Any, steps: int) -> None:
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
    slots = ([each for each in one.variables if "gradient_accumulator" not in each.name] for one in (fresh, optimizer))
    for new, old in zip(*slots, strict=True):
        new.assign(old.value)
    fresh._iterations.assign(int(optimizer._iterations.numpy()) // old_steps * steps)
    vars(optimizer).clear()
    vars(optimizer).update(vars(fresh))


@contextlib.contextmanager
def parts_left_unbuilt(model: Any) -> Iterator[None]:
    """`fit` looks at the data, and so draws random numbers, only if it finds something to build."""
    compiled = [getattr(model, name, None) for name in ("optimizer", "_compile_loss", "_compile_metrics")]
    with contextlib.ExitStack() as stack:
        for part in {id(each): each for each in (*optimizers_of(model), *compiled) if each is not None}.values():
            if not part.built:
                stack.callback(unbuilder(part))
                stack.callback(getattr(part, "reset_state", list))  # the metric objects inside are the user's
        yield
