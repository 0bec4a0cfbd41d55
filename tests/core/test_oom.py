import pytest
import tensorflow as tf
import torch

from batchfit import is_oom
from batchfit._trial.oom import Verdict, classify


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (torch.OutOfMemoryError("no words needed"), Verdict.MEMORY),
        (tf.errors.ResourceExhaustedError(None, None, "OOM"), Verdict.MEMORY),
        (MemoryError(), Verdict.MEMORY),
        (RuntimeError("CUDA error: out of memory"), Verdict.MEMORY),
        (RuntimeError("HIP out of memory. Tried to allocate"), Verdict.MEMORY),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"), Verdict.MEMORY),
        (RuntimeError("Invalid buffer size: 18.00 GB"), Verdict.MEMORY),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), Verdict.MEMORY),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), Verdict.MEMORY),
        (RuntimeError("NCCL WARN Cuda failure 2 'out of memory'"), Verdict.MEMORY),
        (RuntimeError("Failed to allocate 1.00GiB: CUDA_ERROR_OUT_OF_MEMORY: out of memory"), Verdict.MEMORY),
        *(
            (RuntimeError(words), Verdict.MEMORY_IF_SMALLER_PASSES)
            for words in ("Failed to call DoRnnForward", "Failed to call DoRnnBackward", "Blas xGEMV launch failed")
        ),
        (RuntimeError("Blas xGEMMBatched launch failed"), Verdict.MEMORY_IF_SMALLER_PASSES),
        (RuntimeError("Failed to CUDA calloc 10485760 bytes"), Verdict.MEMORY),
        (ValueError("RESOURCE_EXHAUSTED: while allocating"), Verdict.MEMORY),
        (RuntimeError("INTERNAL: Error dispatching computation: Out of memory"), Verdict.MEMORY),
        (RuntimeError("CUDA driver error: out of memory"), Verdict.MEMORY),
        (RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"'), Verdict.MEMORY),
        (RuntimeError("Triton Error [CUDA]: out of memory"), Verdict.MEMORY),
        (RuntimeError("seed and offset outputs when the batch size exceeds (65535)."), Verdict.KERNEL_LIMIT),
        (RuntimeError("only supports output tensors with less than INT_MAX elements"), Verdict.KERNEL_LIMIT),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), Verdict.MEMORY_IF_SMALLER_PASSES),
        (RuntimeError("INTERNAL: Autotuning failed for HLO: %fusion"), Verdict.MEMORY_IF_SMALLER_PASSES),
        (RuntimeError("INTERNAL: YNNPACK operation failed: error"), Verdict.MEMORY_IF_SMALLER_PASSES),
        (RuntimeError("Triton Error [CUDA]: invalid argument"), Verdict.MEMORY_IF_SMALLER_PASSES),
        (RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 65536"), Verdict.UNRELATED),
        (RuntimeError("Expected canUse32BitIndexMath(input) to be true"), Verdict.KERNEL_LIMIT),
        (RuntimeError("CUDA error: invalid configuration argument"), Verdict.KERNEL_LIMIT),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), Verdict.MEMORY_IF_SMALLER_PASSES),
        (RuntimeError("Dst tensor is not initialized"), Verdict.MEMORY_IF_SMALLER_PASSES),
        (RuntimeError("an illegal memory access; earlier: CUDA out of memory"), Verdict.UNRELATED),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), Verdict.UNRELATED),
        (KeyError("out of memory"), Verdict.UNRELATED),
        (KeyboardInterrupt("CUDA out of memory"), Verdict.UNRELATED),
    ],
)
def test_the_four_classes(error, verdict):
    assert classify(error) is verdict
    assert is_oom(error) is (verdict is Verdict.MEMORY)


@pytest.mark.parametrize("link", ["__cause__", "__context__", "inner_exception"])
def test_wrapped_errors(link):
    outer = RuntimeError("the step failed")
    setattr(outer, link, torch.OutOfMemoryError())
    assert is_oom(outer)
    assert is_oom(ExceptionGroup("workers", [KeyError(), outer]))


def test_a_chain_that_loops_ends():
    first, second = RuntimeError("a"), RuntimeError("b")
    first.__cause__, second.__cause__ = second, first
    assert not is_oom(first)
