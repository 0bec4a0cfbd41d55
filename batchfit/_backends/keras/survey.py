"""Notes the calls of layers and losses in one train step that leaves no trace, and what each of them keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import internals, layer_internals, updates
from batchfit._backends.keras.isolation import SMALL_BYTES, IsolatedCall, flattened
from batchfit._backends.keras.layer_internals import RunNode, is_built_in
from batchfit._backends.keras.primitives import Op, primitives
from batchfit._backends.keras.terms import Term, terms_noted

_PLAIN = (type(None), bool, int, float, str, slice, type(...), np.ndarray, np.generic)
#: Values kept for each unit and step, as by an LSTM on torch. TensorFlow's graph does not show what a loop keeps.
_KEPT_BY_A_CELL = 7


class Spec(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: str

    @classmethod
    def of(cls, tensor: Any) -> Spec:
        return cls(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))

    @property
    def nbytes(self) -> int:
        return internals.nbytes(tuple(length or 1 for length in self.shape), self.dtype)


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer, or of a functional model's node. A node has that model's name, and its place in it."""

    name: str
    place: int | None = None
    operation: Any = None
    isolated: IsolatedCall | None = None
    inputs: Sequence[Spec] = ()
    outputs: Sequence[Spec] = ()
    children: list[Call] = dataclasses.field(default_factory=list)
    #: What its own operations keep for the backward pass, without those of its children.
    nbytes: int = 0
    written: list[Any] = dataclasses.field(default_factory=list)
    read: list[Any] = dataclasses.field(default_factory=list)
    adds_loss: bool = False
    counts_calls: bool = False
    #: It takes and gives nothing but plain tensors.
    is_plain: bool = True
    #: It has an effect or a source of chance that a second pass would not share.
    is_impure: bool = False
    #: It is pure, but recomputing it would change a gradient, or leave replicas waiting.
    must_run_once: bool = False

    def walk(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.walk()

    @functools.cached_property
    def may_recompute(self) -> bool:
        isolated_ids = {id(variable) for variable in self.isolated.variables} if self.isolated else set()
        written = (variable for call in self.walk() for variable in call.written)
        can_defer = all(id(one) in isolated_ids and internals.variable_bytes(one) <= SMALL_BYTES for one in written)
        has_all_weights = all(id(one) in isolated_ids for call in self.walk() for one in call.read if one.trainable)
        can_repeat = not any(call.is_impure or call.must_run_once for call in self.walk())
        return self.is_plain and can_defer and has_all_weights and can_repeat


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) or primitives().is_dense(leaf) for leaf in keras.tree.flatten(value))


def _hidden_state(layer: keras.Layer) -> object:
    """A layer may leave a tensor on itself for the loss, or draw from NumPy."""
    held = list(layer_internals.users_attributes(layer).values())
    held += [item for one in held if isinstance(one, list | tuple) for item in one]
    held += [item for one in held if isinstance(one, dict) for item in one.values()]
    generator = np.random.get_state()
    tensors = [id(one) for one in held if hasattr(type(one), "shape") and keras.ops.is_tensor(one)]
    return tensors, random.getstate(), generator[1].tobytes(), generator[2]


def runs_foreign_code(layer: keras.Layer) -> bool:
    wrappers = keras.layers.Lambda | keras.layers.TorchModuleWrapper
    return isinstance(layer, keras.Layer) and (isinstance(layer, wrappers) or not is_built_in(type(layer)))


class Survey:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.step, self._calls = Call(""), list[Call]()
        self._stack = [self.step]
        self.terms: list[Term] = []
        #: The ids of the weights that have no gradient, or a sparse one, as embeddings do on TensorFlow.
        self._with_odd_gradient: set[int] = set()

    def run(self, step: Callable[..., object], *arguments: Any) -> None:
        def noted_step(*given: Any) -> None:
            Survey.__init__(self, self._model)  # TensorFlow may trace it twice
            with self._noting(), terms_noted(self.terms), updates.intercepted(self._model, self._skip_update):
                step(*given)

        with registry.random_state_kept():
            self._add(primitives().ops_of(noted_step, *arguments))

    def _skip_update(self, update: updates.Update) -> Any:
        gradients = zip(update.weights or (), update.gradients, strict=False)
        self._with_odd_gradient |= {id(weight) for weight, one in gradients if not primitives().is_dense(one)}
        return update.unchanged

    def _add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            call = self.step if op.scope is None else self._calls[op.scope]
            call.nbytes += op.nbytes
            call.is_impure |= op.is_stateful
        for call in self._calls:
            # Recomputed, such a gradient would be a dense one, which optimizers and clipping treat differently.
            call.must_run_once |= not self._with_odd_gradient.isdisjoint(map(id, call.read))
            if isinstance(call.operation, keras.layers.RNN) and call.inputs and call.outputs:
                values = math.prod(filter(None, (*call.inputs[0].shape[:2], call.outputs[0].shape[-1])))
                call.nbytes = max(call.nbytes, internals.nbytes([_KEPT_BY_A_CELL, values], call.outputs[0].dtype))

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        assign, read, add_loss = keras.Variable.assign, keras.Variable.value.fget, keras.Layer.add_loss
        thread = threading.current_thread()

        def note_read(variable: Any) -> Any:
            self._stack[-1].read.append(variable)
            return read(variable)

        def note_write(variable: Any, value: Any) -> Any:
            self._stack[-1].written.append(variable)
            return assign(variable, value) if layer_internals.stateless_scope() else value

        def note_loss(layer: keras.Layer, loss: Any) -> None:
            self._stack[-1].adds_loss = True
            add_loss(layer, loss)

        def here(noting: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
            """A data loader's threads may be running layers of their own."""
            return lambda *args, **kwargs: (noting if threading.current_thread() is thread else plain)(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(keras.Variable, "assign", here(note_write, assign)))
            stack.enter_context(mock.patch.object(keras.Layer, "add_loss", here(note_loss, add_loss)))
            if keras.backend.backend() == "tensorflow":  # the others follow a weight that a layer does not hold
                stack.enter_context(mock.patch.object(keras.Variable, "value", property(here(note_read, read))))
            for name, layer in layer_internals.named_layers(self._model).items():
                stack.callback(vars(layer).update, layer_internals.users_attributes(layer))
                stack.enter_context(layer_internals.replaced(layer, "call", self._noting_call(name, layer)))
                if graph := layer_internals.graph_of(layer):
                    stack.enter_context(layer_internals.running_graph_by(graph, self._noting_nodes(name, graph)))
            yield

    def _noting_call(self, name: str, layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        @functools.wraps(call)
        def noting(*args: Any, **kwargs: Any) -> Any:
            caller = self._stack[-1]
            if caller.place is not None and caller.operation is layer:
                return call(*args, **kwargs)
            return self._note(Call(name, None, layer), lambda given: call(*given[0], **given[1]), (args, kwargs))

        return noting

    def _noting_nodes(self, name: str, graph: Any) -> Callable[[dict[int, Any], RunNode], None]:
        def run_alone(node: Any, run_node: RunNode, used_up: set[int], inputs: Sequence[Any]) -> list[Any]:
            tensors = dict(zip(map(id, node.input_tensors), inputs, strict=True))
            run_node(node, tensors)
            used_up.update(set(map(id, node.input_tensors)) - tensors.keys())
            return [tensors[id(symbol)] for symbol in node.outputs]

        def run(tensors: dict[int, Any], run_node: RunNode) -> None:
            for place, node in enumerate(layer_internals.nodes_of(graph)):
                function = functools.partial(run_alone, node, run_node, used_up := set[int]())
                inputs = [tensors[id(symbol)] for symbol in node.input_tensors]
                outputs = self._note(Call(name, place, node.operation), function, inputs)
                tensors.update(zip(map(id, node.outputs), outputs, strict=True))
                for key in used_up:
                    del tensors[key]

        return run

    def _note(self, call: Call, function: Callable[[Any], Any], arguments: Any) -> Any:
        operation = call.operation
        call.isolated = IsolatedCall(function, arguments, [operation])
        is_watched, numbers = runs_foreign_code(operation), layer_internals.users_numbers(operation)
        before = is_watched and _hidden_state(operation)
        self._stack[-1].children.append(call)
        self._calls.append(call)
        self._stack.append(call)
        try:
            with primitives().scope(len(self._calls) - 1):
                outputs = function(arguments)
        finally:
            self._stack.pop()
        call.is_impure = (is_watched and _hidden_state(operation) != before) or _has_torch_buffers(operation)
        call.must_run_once = bool(getattr(operation, "synchronized", False))
        call.counts_calls = layer_internals.users_numbers(operation) != numbers
        call.is_plain = _is_plain((arguments, outputs))
        if call.is_plain:
            call.inputs, call.outputs = (list(map(Spec.of, flattened(value)[0])) for value in (arguments, outputs))
        return outputs


def _has_torch_buffers(operation: Any) -> bool:
    return isinstance(operation, keras.layers.TorchModuleWrapper) and bool(list(operation.module.buffers()))
