"""All use of the private parts of Keras's `fit`.

`fit` builds its batches before any callback runs, and does not hand them over. So the callback finds the
running `fit` on the stack, and builds its iterator again in place.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from typing import Any

import keras

from batchfit._backends import private_names
from batchfit._backends.keras.internals import release
from batchfit._backends.keras.layer_internals import is_built_in
from batchfit._core.errors import BatchFitError

OLDEST = (3, 7)
_ITERATOR_ARGUMENTS = {"x", "y", "sample_weight", "batch_size", "steps_per_epoch", "shuffle", "class_weight"}
_FIT_LOCALS = (
    *sorted(_ITERATOR_ARGUMENTS),
    *("epoch_iterator", "epochs", "initial_epoch", "callbacks"),
    *("validation_data", "validation_steps", "validation_batch_size"),
)


def _not_understood(what: str) -> BatchFitError:
    return BatchFitError(
        f"BatchFit does not understand Keras {keras.__version__}: {what}. Nothing was changed. It works from "
        f"Keras {'.'.join(map(str, OLDEST))} on; with this one, call batchfit.find_max_batch(model, data) and pass "
        "its answer to fit."
    )


def callbacks_in(arguments: dict[str, Any]) -> list[Any]:
    """The callbacks of `fit`. While it is still wrapping them they are the user's list, or nested lists."""
    given = arguments.get("callbacks")
    return list(getattr(given, "callbacks", None) or keras.tree.flatten(given))


class Fit:
    """The arguments of a running `model.fit`, after it has split off validation data."""

    def __init__(self, model: keras.Model, arguments: dict[str, Any]) -> None:
        if release() < OLDEST:
            raise _not_understood("it is too old")
        private_names.require("keras", *{keras.backend.backend()} & {"torch", "tensorflow"})
        if not arguments:
            raise _not_understood("the callback was not called by its fit")
        if missing := [name for name in _FIT_LOCALS if name not in arguments]:
            raise _not_understood(f"its fit has no {missing[0]!r}")
        self.model, self.arguments, self._iterator = model, arguments, arguments["epoch_iterator"]
        parameters = {name for kind in type(self._iterator).__mro__[:-1] for name in inspect.signature(kind).parameters}
        if not (parameters >= _ITERATOR_ARGUMENTS and hasattr(self._iterator, "data_adapter")):
            raise _not_understood("its epoch iterator is built another way")

    @staticmethod
    def running(model: keras.Model) -> dict[str, Any] | None:
        """The variables of the innermost of Keras's own calls on `model`, if that is `fit`."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            method, in_keras = frame.f_code.co_name, frame.f_globals.get("__name__", "").startswith("keras.")
            if in_keras and method in ("fit", "evaluate", "predict") and frame.f_locals.get("self") is model:
                return {"callbacks": None, **frame.f_locals} if method == "fit" else None
        return None

    @staticmethod
    def encloses_call(model: keras.Model) -> bool:
        """Whether Keras's `fit` of `model` is anywhere on the stack."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return any(frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model for frame in frames)

    @property
    def callbacks(self) -> list[Any]:
        return callbacks_in(self.arguments)

    def has_batch_hooks(self, but_for: Any) -> bool:
        """Keras's own callbacks leave the data alone."""
        hooks = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
        methods = (getattr(one, hook, None) for one in self.callbacks if one is not but_for for hook in hooks)
        return not all(is_built_in(method) for method in methods if method)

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

        given = self.arguments["validation_data"]
        resized = self.model._eval_epoch_iterator = iterator(given if data is None else data)
        if getattr(resized.data_adapter, "_output_signature", None) and not inspect.isgenerator(data):
            _keep_signature(resized, iterator(given).data_adapter._output_signature)


def _keep_signature(iterator: Any, signature: Any) -> None:
    """On TensorFlow an axis may vary only if it does so in the first two batches, and large ones often agree."""
    adapter = iterator.data_adapter
    if signature is not None and signature != adapter._output_signature:
        adapter._output_signature = signature
        dataset = adapter.get_tf_dataset()
        iterator._distributed_dataset = iterator._distribute_strategy.experimental_distribute_dataset(dataset)


def predictions_so_far(model: keras.Model) -> Any:
    """The lists in which the running `predict` collects each output."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "predict")
    keras_locals = (frame.f_locals for frame in frames if frame.f_globals.get("__name__", "").startswith("keras."))
    return next((names.get("outputs") for names in keras_locals if names.get("self") is model), None)


def joined_predictions(*outputs: Any) -> Any:
    """Joins the outputs as `predict` joins those of its batches."""
    if outputs[0] is None:
        return None
    if keras.backend.backend() == "tensorflow":
        from keras.src.backend.tensorflow.trainer import potentially_ragged_concat

        return potentially_ragged_concat(list(outputs))
    return keras.ops.concatenate(outputs)
