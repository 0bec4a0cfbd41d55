"""All use of the private parts of Keras's layers and losses, and of the state that surrounds a call."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses import loss as loss_module

__all__ = ["get_keras_mask", "loss_module", "set_keras_mask"]

_CALL, _AUTOCAST, _STATELESS = "current_call_ctx", "autocast_scope", "stateless_scope"
_MISSING = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replaces an attribute of one object for the block, unseen by Keras's tracking of attributes."""
    earlier = vars(owner).get(name, _MISSING)
    vars(owner)[name] = replacement
    try:
        yield
    finally:
        del vars(owner)[name]
        if earlier is not _MISSING:
            vars(owner)[name] = earlier


def named_layers(model: keras.Model) -> dict[str, Any]:
    """Each layer once, under its path from the model. The model has its own name."""
    found: dict[str, Any] = {}
    seen, pending = set(), [(model.name, "", model)]
    for name, prefix, layer in pending:
        if id(layer) not in seen:
            seen.add(id(layer))
            found[f"{name}#{len(found)}" if name in found else name] = layer
            pending += [(prefix + child.name, f"{prefix}{child.name}.", child) for child in layer._layers]
    return found


def is_built_in(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith("keras.src.")


def is_rematerialized(layer: keras.Layer) -> bool:
    """Whether it was made inside a `keras.RematScope`."""
    return getattr(layer, "_remat_mode", None) is not None


def users_attributes(layer: keras.Layer) -> dict[str, Any]:
    if not isinstance(layer, keras.Layer | keras.Loss) or is_built_in(type(layer)):
        return {}
    return {name: value for name, value in vars(layer).items() if name not in built_in_attributes()}


def users_numbers(layer: keras.Layer) -> dict[str, Any]:
    return {name: value for name, value in users_attributes(layer).items() if type(value) in (int, float, bool, str)}


@functools.cache
def built_in_attributes() -> set[str]:
    return {"history", "call", "add_loss", *vars(keras.Model(name="plain"))}


def graph_of(layer: keras.Layer) -> Any:
    """The functional model that does its work, if there is one."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Function) else None


def nodes_of(graph: Any) -> list[Any]:
    """The graph's nodes, in the order in which Keras runs them."""
    by_depth = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if node.operation and not node.is_input]


#: Takes a node, and the tensors so far by the ids of their symbols, to which it adds the node's outputs.
RunNode = Callable[[Any, dict[int, Any]], None]


def running_graph_by(graph: Any, run: Callable[[dict[int, Any], RunNode], None]) -> Any:
    """A context in which `run` gets the graph's inputs, and runs its nodes. A tensor is let go after its last use."""
    last_user = {id(symbol): node for node in nodes_of(graph) for symbol in node.input_tensors}
    last_user |= dict.fromkeys(map(id, graph.outputs))

    def run_through_graph(inputs: Any, operation_fn: Callable[[Any], Any] = lambda operation: operation) -> Any:
        def run_node(node: Any, tensors: dict[int, Any]) -> None:
            args, kwargs = node.arguments.fill_in(tensors)
            outputs = operation_fn(node.operation)(*args, **kwargs)
            tensors.update(zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=False))
            for key in {id(symbol) for symbol in node.input_tensors if last_user[id(symbol)] is node}:
                del tensors[key]

        tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=False))
        run(tensors, run_node)
        return keras.tree.pack_sequence_as(graph._outputs_struct, [tensors[id(symbol)] for symbol in graph.outputs])

    return replaced(graph, "_run_through_graph", run_through_graph)


@contextlib.contextmanager
def _globals(values: Mapping[str, Any]) -> Iterator[None]:
    earlier = {name: global_state.get_global_attribute(name) for name in values}
    for name, value in values.items():
        global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        for name, value in earlier.items():
            global_state.set_global_attribute(name, value)


class CallContext:
    """What a layer inherits from those that call it, such as `training`, for a second pass to have too."""

    def __init__(self) -> None:
        self._earlier = global_state.get_global_attribute(_CALL)
        self._at_first, self._autocast = copy.copy(self._earlier), global_state.get_global_attribute(_AUTOCAST)
        self._latest = self._at_first

    def entered(self) -> contextlib.AbstractContextManager[None]:
        self._latest = copy.copy(self._at_first)
        return _globals({_CALL: self._latest, _AUTOCAST: self._autocast})

    def hand_on(self) -> None:
        """A layer's `training` also holds for the layers that are called after it."""
        if self._earlier is not None:
            vars(self._earlier).update(vars(self._latest))


def values_of(variables: Sequence[Any]) -> list[Any]:
    """The variables' values in their stored dtype, whatever the calling layer computes in."""
    with _globals({_AUTOCAST: None}):
        return [keras.ops.convert_to_tensor(variable.value) for variable in variables]


def stateless_scope() -> Any:
    return global_state.get_global_attribute(_STATELESS)


def compiled_losses(model: keras.Model) -> list[Any]:
    return [loss for _, loss, *_ in getattr(model._compile_loss, "_flat_losses", None) or ()]


def compiled_metrics(model: keras.Model) -> list[Any]:
    return list(getattr(model._compile_metrics, "metrics", ()))


def function_of(metric: Any) -> functools.partial[Any] | None:
    return functools.partial(metric._fn, **metric._fn_kwargs) if hasattr(metric, "_fn_kwargs") else None


def loss_trackers(model: keras.Model) -> list[Any]:
    """The metrics that track the loss: the total, and one for each output if there are several."""
    trackers = [model._loss_tracker, *getattr(model._compile_loss, "metrics", ())] if model.compiled else []
    return list(filter(None, trackers))
