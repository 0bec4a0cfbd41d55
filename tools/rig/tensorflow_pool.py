"""Makes TensorFlow's allocator for a CPU behave like its pool on a card."""

import os

import numpy as np

_ALIGNMENT = 64


def settings(mebibytes):
    """The environment for a process in which TensorFlow may take this much."""
    return {
        "TF_CPU_ALLOCATOR_USE_BFC": "true",
        "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(mebibytes),
        "TF_NUM_INTEROP_THREADS": "1",  # ops that overlap by chance move the peak by whole tensors
        "TF_ENABLE_ONEDNN_OPTS": "0",  # its convolutions crash the process when the pool refuses them
    }


def take_in_one_piece():
    """Call it before anything else uses the pool. On a CPU that grows in pieces which never merge."""
    import tensorflow as tf

    tf.raw_ops.Empty(shape=[int(os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"]) - 3, 1 << 18], dtype=tf.float32)


def aligned(array):
    """A copy that TensorFlow can use where it lies.

    Its prefetching copies any other array. On a CPU that copy goes into the step's pool, and crashes the process if a
    step has just filled it.
    """
    buffer = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    copy = buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
