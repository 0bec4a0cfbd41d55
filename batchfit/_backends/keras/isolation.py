"""Makes a call of layers a function without side effects, which can be run again, or on other rows."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from batchfit._backends.keras import internals, layer_internals

#: State that a step moves, such as statistics and seeds, is no larger. It is cheap to copy.
SMALL_BYTES = 1 << 20
_TENSOR, _MASKED = object(), object()


def flattened(value: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A value's tensors and masks, and a function that rebuilds it from others and holds no tensor."""
    tensors: list[Any] = []
    leaves = keras.tree.flatten(value)
    for place, leaf in enumerate(leaves):
        if keras.ops.is_tensor(leaf):
            mask = layer_internals.get_keras_mask(leaf)
            tensors += [leaf] if mask is None else [leaf, mask]
            leaves[place] = _TENSOR if mask is None else _MASKED
    skeleton = keras.tree.pack_sequence_as(value, leaves)

    def rebuilt(others: Sequence[Any]) -> Any:
        rest = iter(others)

        def filled(leaf: Any) -> Any:
            tensor = next(rest) if leaf is _TENSOR or leaf is _MASKED else leaf
            if leaf is _MASKED:
                layer_internals.set_keras_mask(tensor, next(rest))
            return tensor

        return keras.tree.pack_sequence_as(skeleton, list(map(filled, leaves)))

    return tensors, rebuilt


def is_seed(variable: Any) -> bool:
    return variable.name == "seed_generator_state"


class _Scope(keras.StatelessScope):
    def __init__(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        super().__init__(list(zip(variables, values, strict=True)), initialize_variables=False)
        self.state_mapping: dict[int, Any] = {
            **getattr(layer_internals.stateless_scope(), "state_mapping", {}),
            **self.state_mapping,
        }
        self.written: list[Any] = []

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.written.append(update[0])


class IsolatedCall:
    """`function(arguments)` calls `operations`. What it writes to variables, and the losses it adds, are returned."""

    def __init__(self, function: Callable[[Any], Any], arguments: Any, operations: Sequence[Any]) -> None:
        self._function, self._context = function, layer_internals.CallContext()
        self._arguments_from = flattened(arguments)[1]
        outermost = [operation for operation in operations if isinstance(operation, keras.Layer)]
        self._layers = list({id(inner): inner for layer in outermost for inner in internals.layers_of(layer)}.values())
        self.variables = list({id(variable): variable for layer in outermost for variable in layer.variables}.values())
        self._numbers = [
            (layer, numbers) for layer in self._layers if (numbers := layer_internals.users_numbers(layer))
        ]
        self._has_run = False
        #: Of the latest run: each variable that it wrote, with the number of writes, and the layer of each loss.
        self.written: list[tuple[Any, int]] = []
        self.loss_layers: list[Any] = []

    def values(self) -> list[Any]:
        """torch writes to a variable in place, so those that the call may move are copied."""
        values = layer_internals.values_of(self.variables)
        if keras.backend.backend() != "torch":
            return values
        return [value if value.requires_grad or value.nbytes > SMALL_BYTES else value.clone() for value in values]

    def run(self, values: Sequence[Any], inputs: Sequence[Any], _piece: Any = 0) -> list[Any]:
        """The outputs, then the losses, then the new values of `written`."""
        losses: list[tuple[Any, Any]] = []

        def add_loss(layer: keras.Layer, loss: Any) -> None:
            losses.extend((layer, tensor) for tensor in keras.tree.flatten(loss))

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._context.entered())
            for layer, numbers in self._numbers if self._has_run else ():  # a counter moves once
                stack.callback(vars(layer).update, layer_internals.users_numbers(layer))
                vars(layer).update(numbers)
            self._has_run = True
            scope = stack.enter_context(_Scope(self.variables, values))
            for layer in self._layers:
                stack.enter_context(layer_internals.replaced(layer, "add_loss", functools.partial(add_loss, layer)))
            outputs, self._outputs_from = flattened(self._function(self._arguments_from(inputs)))
        counts = collections.Counter(map(id, scope.written))
        self.written = [(one, counts[key]) for key, one in {id(one): one for one in scope.written}.items()]
        self.loss_layers = [layer for layer, _ in losses]
        moved = [keras.ops.stop_gradient(scope.get_current_value(variable)) for variable, _ in self.written]
        return [*outputs, *(loss for _, loss in losses), *moved]

    def take_effect(self, returned: Sequence[Any]) -> Any:
        """Does what `run` has left undone, and returns what the function did."""
        self._context.hand_on()
        count = len(returned) - len(self.written) - len(self.loss_layers)
        for layer, loss in zip(self.loss_layers, returned[count:], strict=False):
            layer.add_loss(loss)
        for (variable, _), value in zip(self.written, returned[count + len(self.loss_layers) :], strict=True):
            variable.assign(value)
        return self._outputs_from(returned[:count])
