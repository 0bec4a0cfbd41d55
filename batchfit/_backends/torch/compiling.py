"""Keeps trials from changing what `torch.compile` does in the run that follows.

Left alone, it would see the size vary, compile slower code for any size, and use up its eight recompilations.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def _cache_sizes() -> dict[object, int]:
    dynamo = torch._dynamo
    codes = [code for ref in dynamo.convert_frame.input_codes.seen if (code := ref())]
    return {code: len(dynamo.eval_frame._debug_get_cache_entry_list(code)) for code in codes}


def compilations() -> int:
    return sum(_cache_sizes().values()) if "torch._dynamo" in sys.modules else 0


@contextlib.contextmanager
def compiled_apart(eagerly: bool) -> Iterator[None]:
    """Inside, steps compile for their exact shapes, or not at all. What they compile is dropped afterwards."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes seconds
        yield
        return
    dynamo = torch._dynamo
    before = _cache_sizes()
    shapes_seen = dynamo.pgo.get_code_state()
    saved = copy.deepcopy(shapes_seen)
    stance = torch.compiler.set_stance("force_eager") if eagerly else contextlib.nullcontext()
    try:
        with stance, dynamo.config.patch(automatic_dynamic_shapes=False):
            yield
    finally:
        for code, entries in _cache_sizes().items():
            if entries != before.get(code, 0):
                dynamo.reset_code(code)
        shapes_seen.clear()
        shapes_seen.update(saved)


def configs_of(model: torch.nn.Module, functions: Sequence[Any] = ()) -> list[dict[str, Any]]:
    """One for each module or function that `torch.compile` has wrapped."""
    methods = (getattr(module, name, None) for module in model.modules() for name in ("forward", "training_step"))
    wrapped: Any = (*model.modules(), *methods, *functions, *(module._compiled_call_impl for module in model.modules()))
    return [one.get_compiler_config() or {} for one in wrapped if hasattr(one, "get_compiler_config")]


def tunes_each_shape(model: torch.nn.Module, functions: Sequence[Any]) -> bool:
    return bool(torch.backends.cudnn.benchmark or configs_of(model, functions))
