"""Finds what a loss takes from the whole batch without a gradient, which its autograd graph does not show."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from batchfit._backends.torch.rehearsal import EagerMode, tensors_in

_REDUCING_OPS = {"sum", "nansum", "count_nonzero", "mean", "max", "min", "amax", "amin", "median", "std", "var"}
_REDUCING_OPS |= {"any", "all", "linalg_vector_norm", "dot"}
#: Each of their outputs depends on other entries along an axis. `sort` is left out, since it is mostly undone again.
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "topk", "kthvalue", "flip", "roll", "bincount"}
_CASTS = ("_to_copy", "clone", "detach", "view", "alias")


def _scanned_length(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    arguments = {argument.name: argument.default_value for argument in operation._schema.arguments}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    axes = arguments.get("dim", arguments.get("dims"))
    axes = [axes] if isinstance(axes, int) else axes
    return math.prod(args[0].shape[axis] for axis in axes) if axes and args[0].ndim else args[0].numel()


def _multiplies_by_zero(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    factors: Sequence[Any] = args[2:] if name == "lerp" else args if name == "mul" else [kwargs.get("alpha")]
    numbers = (one for one in factors if type(one) in (int, float) or (torch.is_tensor(one) and one.numel() == 1))
    return any(number == 0 for number in numbers)


class Statistics(EagerMode):
    """Follows the single numbers that a forward pass reduces its batch to.

    A plain total may divide the loss. One that is clamped or shifted first adds up only while no part is nearly empty.
    """

    def __init__(self, whole: "Statistics | None" = None, share: float = 1) -> None:
        """With `whole`, it follows a piece with that share of the rows, and shows which ops go along the rows."""
        super().__init__()
        self._whole, self._share = whole, share
        self._lengths: list[int] = []
        #: The largest or least of a batch's integers, each time that one was read, as to trim it to its longest row.
        self.extents: list[int] = []
        self.scans_the_rows = False
        #: Whether each is a plain total.
        self._statistics = WeakIdKeyDictionary()
        self.reach_the_rows = self.has_adjusted_divisor = self.has_read_a_count = False
        #: Some inputs are multiplied by a coefficient that is zero now, as under a mixup that is faded in.
        self.has_dormant_term = False

    def _goes_along_the_rows(self, length: int) -> bool:
        place = len(self._lengths)
        self._lengths.append(length)
        in_whole = self._whole._lengths[place : place + 1] if self._whole else []
        return any(math.isclose(length, self._share * whole) for whole in in_whole)

    def leave_extents_open(self, pieces: Sequence["Statistics"]) -> bool:
        """Whether these rows could not show that a batch's extent changes nothing, since all pieces had the same."""
        return bool(self.extents) and all(piece.extents == self.extents for piece in pieces)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operation(*args, **(kwargs or {}))
        name = operation.__name__.partition(".")[0]
        inputs = tensors_in((args, kwargs))
        given = [tensor for tensor in inputs if tensor in self._statistics]
        has_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs) and name != "detach"
        if not has_gradient and torch.is_tensor(output) and output.is_floating_point() and output.numel() > 1:
            self.has_dormant_term |= _multiplies_by_zero(name.rstrip("_"), args, kwargs or {})
        if name in _SCANS and self._goes_along_the_rows(_scanned_length(operation, args, kwargs or {})):
            self.scans_the_rows = True
            self.reach_the_rows |= has_gradient
            self._statistics.update(dict.fromkeys(tensors_in(output), False))
        elif has_gradient:
            is_divisor = name in ("div", "div_") and len(given) == 1 and given[0] is args[1] and args[1].numel() == 1
            self.reach_the_rows |= bool(given) and not is_divisor
            self.has_adjusted_divisor |= is_divisor and not self._statistics[given[0]]
        elif given:
            self.has_read_a_count |= name == "_local_scalar_dense" and self._statistics[given[0]]
            if name == "_local_scalar_dense" and type(output) is int and not self._statistics[given[0]]:
                self.extents.append(output)
            is_scaled = name in _CASTS or (name == "mul" and len(inputs) == 1)
            self._statistics.update(dict.fromkeys(tensors_in(output), is_scaled and self._statistics[given[0]]))
        elif name in _REDUCING_OPS and isinstance(output, torch.Tensor) and output.numel() == 1 < inputs[0].numel():
            self._statistics[output] = name in ("sum", "nansum", "count_nonzero")
        self.has_read_a_count |= name == "nonzero" or (
            name == "index" and any(t.dtype is torch.bool for t in inputs[1:])
        )
        return output
