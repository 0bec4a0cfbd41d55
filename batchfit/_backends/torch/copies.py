"""Copies a tensor's values off its device, and puts them back in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchfit._backends.torch.sharding import local_shard
from batchfit._trial.objects import Undo
from batchfit._trial.stash import Stash

#: On its way to the file, no more than this much of a tensor is in the host's memory.
_PIECE_BYTES = 64 << 20


def copy_of(tensor: torch.Tensor, stash: Stash) -> Callable[[], Any]:
    """A function that gives the tensor's present values, on the host."""
    tensor = tensor.detach()
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_plain or stash.takes_in_memory(tensor.nbytes, shares_host=tensor.is_cpu or tensor.is_mps):
        copied = tensor.to("cpu", copy=True)
        return lambda: copied
    dtype, shape = tensor.dtype, tensor.shape
    as_bytes = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8)  # NumPy has no bfloat16
    read = stash.write((piece.cpu().numpy() for piece in as_bytes.split(_PIECE_BYTES)), np.uint8, (len(as_bytes),))
    return lambda: torch.from_numpy(read()).view(dtype).view(shape)


def restorer(tensor: torch.Tensor, values: Any, stash: Stash) -> Undo:
    """A function that gives `tensor` what `values` holds now. Of a sharded one, only this rank's part."""
    values = local_shard(values)
    read, device, layout = copy_of(values, stash), values.device, values.layout
    # Expanded views and inference tensors cannot be written, by a trial either.
    strides = zip(values.shape, values.stride(), strict=True) if layout == torch.strided else ()
    writable = not values.is_inference() and all(stride or length < 2 for length, stride in strides)

    def restore() -> None:
        saved, target = read(), local_shard(tensor)
        if layout != torch.strided or (target.shape, target.dtype) != (saved.shape, saved.dtype):
            target.data = saved.to(device, copy=True)
        elif writable:
            target.data.copy_(saved)

    return restore
