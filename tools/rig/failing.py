"""Stand-in errors at a chosen op, for tensors of a chosen size, or past a budget in bytes."""

import math
import weakref

import torch
from optree import tree_leaves
from torch.utils._python_dispatch import TorchDispatchMode


class FailingAt(TorchDispatchMode):
    def __init__(self, op, error):
        super().__init__()
        self.ops_left, self.error = op, error

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.ops_left -= 1
        if self.ops_left == 0:
            raise self.error
        return function(*args, **(kwargs or {}))


class Budget(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside it, and runs out of memory past `limit`."""

    supports_higher_order_operators = True

    def __init__(self, limit=math.inf):
        super().__init__()
        self.limit, self.live, self.peak, self.errors = limit, 0, 0, 0
        self._counted = weakref.WeakSet()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def _release(self, nbytes):
        self.live -= nbytes

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        new = {storage for storage in _storages(output) - given if storage not in self._counted}
        if new and self.live + sum(storage.nbytes() for storage in new) > self.limit:
            self.errors += 1
            raise torch.OutOfMemoryError("over the budget")
        for storage in new:
            self._counted.add(storage)
            self.live += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return output


def _storages(value):
    tensors = (leaf for leaf in tree_leaves(value) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested}


class Narrow(torch.nn.Module):
    """Passes its input on. With more than `rows` rows it runs out of memory, in the forward or the backward pass."""

    def __init__(self, rows=10**9, in_backward=False):
        super().__init__()
        self.rows, self.in_backward = rows, in_backward

    def forward(self, x):
        if len(x) > self.rows and not self.in_backward:
            raise torch.OutOfMemoryError
        if len(x) > self.rows and x.requires_grad:
            x.register_hook(_run_out)
        return x


def _run_out(_):
    raise torch.OutOfMemoryError
