"""Tells "this batch is too big" from every other error, without importing a framework."""

import enum
import re
import traceback
from collections.abc import Iterator


class Verdict(enum.Enum):
    MEMORY = enum.auto()
    KERNEL_LIMIT = enum.auto()
    #: Libraries that fail for lack of workspace say the same as when they are misused.
    MEMORY_IF_SMALLER_PASSES = enum.auto()
    UNRELATED = enum.auto()


def _any_of(*parts: str) -> re.Pattern[str]:
    return re.compile("|".join(parts), re.IGNORECASE)


_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
_POISONED = _any_of("illegal memory access", "device-side assert")
_PATTERNS = {
    Verdict.MEMORY: _any_of(
        "(CUDA|HIP|XPU|MPS)( backend| error:| driver error:)? out of memory",
        r"Triton Error \[\w+\]: +(Code: \d+, Mess+age: )?out of memory",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # on MIG and Jetson, while it words the real error
        "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        "Invalid buffer size",
        "(CUBLAS|HIPBLAS|CUDNN)_STATUS_ALLOC_FAILED",
        "DefaultCPUAllocator: (can't allocate|not enough) memory",
        "std::bad_alloc",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "Failed to CUDA (host )?[cm]?alloc",
        "Cuda failure( 2)? 'out of memory'",  # NCCL's
        "RESOURCE_EXHAUSTED",
        "INTERNAL: .*Out of memory",
    ),
    Verdict.KERNEL_LIMIT: _any_of(
        "canUse32BitIndexMath",
        "32-bit index math",
        "(more|less) than INT_MAX elements",
        r"when the batch size exceeds \(",
        "invalid configuration argument",
    ),
    Verdict.MEMORY_IF_SMALLER_PASSES: _any_of(
        "CUDNN_STATUS_(NOT_SUPPORTED|INTERNAL_ERROR)",
        "Autotuning failed for HLO",
        "YNNPACK operation failed",  # XLA on a CPU
        r"Triton Error \[\w+\]: invalid argument",  # a grid of more than 65,535 rows
        "Unable to find a valid cuDNN algorithm",
        "unable to find an engine",
        "CUFFT_INTERNAL_ERROR",
        "CUSOLVER_STATUS_INTERNAL_ERROR",
        "Dst tensor is not initialized",
        "Blas x?GEM[MV](Batched)? launch failed",
        "No algorithm worked",
        "Failed to call (Then|Do)Rnn(Forward|Backward)",
        "Failed to determine best cudnn convolution algorithm",
    ),
}


def chain(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first."""
    pending, seen = [error], set()
    while pending:
        link = pending.pop(0)
        if id(link) in seen:
            continue
        seen.add(id(link))
        yield link
        inner = [link.__cause__, getattr(link, "inner_exception", None), *link.args]
        if not link.__suppress_context__:
            inner.append(link.__context__)
        if isinstance(link, BaseExceptionGroup):
            inner += link.exceptions
        pending += [wrapped for wrapped in inner if isinstance(wrapped, BaseException)]


def classify(error: BaseException, *, ignoring: BaseException | None = None) -> Verdict:
    """`ignoring` is an error that was already being handled, which Python chains to every new one."""
    old = {id(link) for link in chain(ignoring)} if ignoring else set()
    links = [link for link in chain(error) if link is error or id(link) not in old]
    text = "\n".join(map(str, links))
    if not isinstance(error, Exception) or _POISONED.search(text):
        return Verdict.UNRELATED
    if any(kind.__name__ in _MEMORY_TYPES for link in links for kind in type(link).__mro__):
        return Verdict.MEMORY
    return next((verdict for verdict, parts in _PATTERNS.items() if parts.search(text)), Verdict.UNRELATED)


def poisons_the_device(error: BaseException) -> bool:
    """Whether every later call to the device will fail too."""
    return any(_POISONED.search(str(link)) for link in chain(error))


def is_batch_norm_on_one_row(error: BaseException) -> bool:
    return isinstance(error, ValueError) and "more than 1 value" in str(error)


def is_oom(exception: BaseException) -> bool:
    """Whether `exception`, or one that it wraps, is an out-of-memory error of any framework."""
    return classify(exception) is Verdict.MEMORY


def drop_tracebacks(error: BaseException, *, ignoring: BaseException | None = None) -> None:
    """A traceback holds its frames, and they hold the activations."""
    old = {id(link) for link in chain(ignoring)} if ignoring else set()
    for link in chain(error):
        if id(link) not in old:
            traceback.clear_frames(link.__traceback__)  # an `ExitStack` that it passed through is in a cycle with them
            link.__traceback__ = None
            if link.__suppress_context__:
                link.__context__ = None
