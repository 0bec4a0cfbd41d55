"""Notes the calls of layers and losses in one train step that leaves no trace, and what each of them keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import internals, layer_internals, updates
from batchfit._backends.keras.isolation import SMALL_BYTES, IsolatedCall, flattened
from batchfit._backends.keras.layer_internals import RunNode, is_kerass_own
from batchfit._backends.keras.primitives import Op, primitives
from batchfit._backends.keras.terms import Term, terms_noted

_PLAIN = (type(None), bool, int, float, str, slice, type(...), np.ndarray, np.generic)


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
    """Of a layer, or of a node in a functional model. A node has that model's name, and its own place in it."""

    name: str
    place: int | None = None
    operation: Any = None
    isolated: IsolatedCall | None = None
    inputs: Sequence[Spec] = ()
    outputs: Sequence[Spec] = ()
    children: list[Call] = dataclasses.field(default_factory=list)
    #: What its own operations make, without those of its children.
    nbytes: int = 0
    written: list[Any] = dataclasses.field(default_factory=list)
    adds_loss: bool = False
    counts_calls: bool = False
    #: It takes and gives nothing but plain tensors.
    is_plain: bool = True
    #: It has an effect or a source of chance that a second pass would not share.
    is_impure: bool = False

    def walk(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.walk()

    @functools.cached_property
    def may_recompute(self) -> bool:
        own = {id(variable) for variable in self.isolated.variables} if self.isolated else set()
        written = (variable for call in self.walk() for variable in call.written)
        can_defer = all(id(one) in own and internals.variable_bytes(one) <= SMALL_BYTES for one in written)
        return self.is_plain and can_defer and not any(call.is_impure for call in self.walk())


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) or primitives().is_dense(leaf) for leaf in keras.tree.flatten(value))


def _hidden_state(layer: Any) -> object:
    """A layer may leave a tensor on itself for the loss, or draw from NumPy."""
    held = list(layer_internals.users_attributes(layer).values())
    held += [item for one in held if isinstance(one, list | tuple) for item in one]
    held += [item for one in held if isinstance(one, dict) for item in one.values()]
    generator = np.random.get_state()
    return list(map(id, filter(keras.ops.is_tensor, held))), random.getstate(), generator[1].tobytes(), generator[2]


def runs_foreign_code(layer: Any) -> bool:
    wrappers = keras.layers.Lambda | keras.layers.TorchModuleWrapper
    return isinstance(layer, keras.Layer) and (isinstance(layer, wrappers) or not is_kerass_own(type(layer)))


class Survey:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.step, self._calls = Call(""), list[Call]()
        self._stack = [self.step]
        self.terms: list[Term] = []
        #: How often the step handed gradients to an optimizer. On torch it ends before that.
        self.updates = 0

    def run(self, step: Callable[..., object], *arguments: Any) -> None:
        def noted_step(*given: Any) -> None:
            Survey.__init__(self, self._model)  # TensorFlow may trace it twice
            with self._noting(), terms_noted(self.terms), updates.intercepted(self._model, self._skip_update):
                step(*given)

        with registry.random_state_kept():
            self._add(primitives().ops_of(noted_step, *arguments))

    def _skip_update(self, update: updates.Update) -> Any:
        self.updates += 1
        return update.unchanged

    def _add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            call = self.step if op.scope is None else self._calls[op.scope]
            call.nbytes += op.nbytes
            call.is_impure |= op.is_stateful

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        assign, add_loss = keras.Variable.assign, keras.Layer.add_loss

        def note_write(variable: Any, value: Any) -> Any:
            self._stack[-1].written.append(variable)
            return assign(variable, value) if layer_internals.stateless_scope() else value

        def note_loss(layer: Any, loss: Any) -> None:
            self._stack[-1].adds_loss = True
            add_loss(layer, loss)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(keras.Variable, "assign", note_write))
            stack.enter_context(mock.patch.object(keras.Layer, "add_loss", note_loss))
            for name, layer in layer_internals.named_layers(self._model).items():
                stack.callback(vars(layer).update, layer_internals.users_attributes(layer))
                stack.enter_context(layer_internals.replaced(layer, "call", self._noting_call(name, layer)))
                if graph := layer_internals.graph_of(layer):
                    stack.enter_context(layer_internals.running_graph_by(graph, self._noting_nodes(name, graph)))
            yield

    def _noting_call(self, name: str, layer: Any) -> Callable[..., Any]:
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
        call.is_impure = (is_watched and _hidden_state(operation) != before) or self._must_run_once(operation)
        call.counts_calls = layer_internals.users_numbers(operation) != numbers
        call.is_plain = _is_plain((arguments, outputs))
        if call.is_plain:
            call.inputs, call.outputs = (list(map(Spec.of, flattened(value)[0])) for value in (arguments, outputs))
        return outputs

    def _must_run_once(self, operation: Any) -> bool:
        if isinstance(operation, keras.layers.TorchModuleWrapper):
            return any(True for _ in operation.module.buffers())
        if isinstance(operation, keras.layers.Embedding) and keras.backend.backend() == "tensorflow":
            # Its gradient lists the rows that were used, and is clipped as such a list. Recomputing adds them up.
            return any(map(_clips, internals.optimizers_of(self._model)))
        return bool(getattr(operation, "synchronized", False))


def _clips(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)
