"""Stand-in errors at a chosen op, or for tensors of a chosen size."""

import torch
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
