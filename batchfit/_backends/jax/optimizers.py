"""optax's optimizers, which are functions without a class, a name or a rate that could be read."""

from typing import Any

import jax
import numpy as np

from batchfit._plan.run import OptimizerFacts

#: Enough to get past the start of a warm-up, and past accumulation.
_STEPS = 17
#: The first is too small for the usual clipping to act, and too large to be lost beside an epsilon.
_GRADIENTS = (1e-2, 1e-4, 1e-6)


def facts(optimizer: Any) -> OptimizerFacts | None:
    """Goes by what happens when the gradients double: SGD's updates and state double too, and Adam's updates stay."""
    transformation = getattr(optimizer, "tx", optimizer)  # flax's optimizers and train states hold one
    if not (type(transformation).__module__.startswith("optax.") and hasattr(transformation, "update")):
        return None
    unknown = OptimizerFacts(("this optax optimizer",), None)
    try:
        for gradient in _GRADIENTS:
            (_, at_rest), (distance, state), (further, doubled) = (_run(transformation, n * gradient) for n in range(3))
            state, doubled, growth = state - at_rest, doubled - at_rest, further / distance
            is_clipped = abs(growth - 1) < 1e-3 and np.allclose(doubled, state, rtol=1e-3, atol=0)
            if not is_clipped:
                break
    except Exception:  # it needs the model's own weights or further arguments, or has not moved
        return unknown
    is_linear = abs(growth - 2) < 0.01 and np.allclose(doubled, 2 * state, rtol=0.01, atol=1e-5 * gradient)
    kind = "SGD" if is_linear else "Adam" if abs(growth - 1) < 0.1 else None
    return OptimizerFacts((f"an optax optimizer that steps like {kind}", kind), None) if kind else unknown


def _run(transformation: Any, gradient: float) -> tuple[float, Any]:
    """How far it moves a weight, and the numbers in its state."""
    weights = {"kernel": jax.numpy.zeros((2, 2))}
    state, distance = transformation.init(weights), 0.0
    for _ in range(_STEPS):
        updates, state = transformation.update({"kernel": weights["kernel"] + gradient}, state, weights)
        distance += float(np.abs(updates["kernel"]).sum())
    return distance, np.array([float(np.sum(leaf)) for leaf in jax.tree_util.tree_leaves(state)])
