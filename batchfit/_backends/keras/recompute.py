"""Has a built model recompute some of its layers, or some runs of a functional model's nodes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from batchfit._backends.keras import layer_internals
from batchfit._backends.keras.isolation import IsolatedCall, flattened, is_seed
from batchfit._backends.keras.layer_internals import RunNode
from batchfit._backends.keras.primitives import primitives
from batchfit._recovery.way import Recomputed

#: Between the seeds of two pieces, so that they share none with each other or with another layer.
_SEED_STRIDE = 7919


class _NotByRowsError(Exception):
    """The call has an effect that each piece would repeat."""


@contextlib.contextmanager
def recomputing(model: keras.Model, modules: Sequence[Recomputed]) -> Iterator[None]:
    """A compiled step meets it only as it is traced. The model is as it was afterwards."""
    named = layer_internals.named_layers(model) if modules else {}
    with contextlib.ExitStack() as stack:
        for name in {module.name for module in modules}:
            layer, of_layer = named[name], [module for module in modules if module.name == name]
            if runs := [module for module in of_layer if module.layers]:
                graph = layer_internals.graph_of(layer)
                stack.enter_context(layer_internals.running_graph_by(graph, _Runs(graph, runs)))
            for module in (module for module in of_layer if not module.layers):
                stack.enter_context(layer_internals.replaced(layer, "call", _recomputed_call(layer, module)))
        yield


def _recomputed_call(layer: keras.Layer, module: Recomputed) -> Callable[..., Any]:
    call = layer.call

    @functools.wraps(call)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return _recomputed(module, lambda given: call(*given[0], **given[1]), (args, kwargs), [layer])

    return recomputed


class _Runs:
    def __init__(self, graph: Any, runs: Sequence[Recomputed]) -> None:
        self._nodes, self._outputs = layer_internals.nodes_of(graph), graph.outputs
        # Of those that start together, the longest is the outermost. By rows is outside of a block as long.
        self._runs = sorted(runs, key=lambda run: (_span(run)[0], -_span(run)[1], not run.rows))

    def __call__(self, tensors: dict[int, Any], run_node: RunNode) -> None:
        self._run(0, len(self._nodes), self._runs, tensors, run_node)

    def _run(
        self, start: int, stop: int, runs: Sequence[Recomputed], tensors: dict[int, Any], run_node: RunNode
    ) -> None:
        while start < stop:
            if run := next((run for run in runs if _span(run)[0] == start and _span(run)[1] <= stop), None):
                self._recompute(run, [other for other in runs if other is not run], tensors, run_node)
            else:
                run_node(self._nodes[start], tensors)
            start = _span(run)[1] if run else start + 1

    def _recompute(
        self, run: Recomputed, inner: Sequence[Recomputed], tensors: dict[int, Any], run_node: RunNode
    ) -> None:
        start, stop = _span(run)
        nodes = self._nodes[start:stop]
        made = [id(symbol) for node in nodes for symbol in node.outputs]
        needed = [
            key for key in dict.fromkeys(id(one) for node in nodes for one in node.input_tensors) if key not in made
        ]
        later = {id(symbol) for node in self._nodes[stop:] for symbol in node.input_tensors} | {*map(id, self._outputs)}
        kept = [key for key in made if key in later]

        def function(inputs: Sequence[Any]) -> list[Any]:
            given = dict(zip(needed, inputs, strict=True))
            self._run(start, stop, inner, given, run_node)
            return [given[key] for key in kept]

        outputs = _recomputed(run, function, [tensors[key] for key in needed], [node.operation for node in nodes])
        tensors.update(zip(kept, outputs, strict=True))


def _span(run: Recomputed) -> tuple[int, int]:
    assert run.layers
    return run.layers


def _recomputed(module: Recomputed, function: Callable[[Any], Any], arguments: Any, operations: Sequence[Any]) -> Any:
    call, inputs = IsolatedCall(function, arguments, operations), flattened(arguments)[0]
    values, lengths = call.values(), {tuple(tensor.shape[:1]) for tensor in inputs}
    # A length that is not known yet is that of the rows.
    if module.rows and () not in lengths and len(lengths - {(None,)}) <= 1:
        with contextlib.suppress(_NotByRowsError):
            return _by_rows(call, values, inputs, module.rows)
    return call.take_effect(primitives().checkpoint(call.run, values, inputs))


def _by_rows(call: IsolatedCall, values: Sequence[Any], inputs: Sequence[Any], rows: int) -> Any:
    def piece_of(piece_values: Sequence[Any], piece_inputs: Sequence[Any], piece: Any) -> list[Any]:
        pairs = zip(call.variables, piece_values, strict=True)
        seeded = [_moved(value, piece, (_SEED_STRIDE, 0)) if is_seed(variable) else value for variable, value in pairs]
        returned = call.run(seeded, piece_inputs)
        if call.loss_layers or not all(is_seed(variable) for variable, _ in call.written):
            raise _NotByRowsError
        return returned[: len(returned) - len(call.written)]

    outputs = primitives().checkpoint_by_rows(piece_of, values, inputs, rows)
    seeds = [_moved(variable.value, draws, (0, 1)) for variable, draws in call.written]
    return call.take_effect([*outputs, *seeds])


def _moved(seed: Any, count: Any, stride: tuple[int, int]) -> Any:
    dtype = keras.backend.standardize_dtype(seed.dtype)
    return seed + keras.ops.cast(keras.ops.multiply(count, keras.ops.convert_to_tensor(stride)), dtype)
