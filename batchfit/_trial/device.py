"""What the search needs of a device: to measure a step, to know its budget, and to give memory back."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from batchfit._trial import host_memory
from batchfit._trial.frames import Layers
from batchfit._trial.reading import Reading

Step = Callable[[], object]


@dataclass(frozen=True)
class TracedTensor:
    """A tensor that a step made, and the ops, counted from the step's start, between which it lived."""

    key: Hashable
    where: str
    shape: tuple[int, ...]
    itemsize: float
    born: int = 0
    #: Infinite if it outlived the step, or the framework cannot tell.
    died: float = math.inf
    #: A compiler did without it at this size. At a larger one it may not.
    fused: bool = False


@dataclass(frozen=True)
class Trace:
    tensors: list[TracedTensor]
    #: Whether `born` and `died` were seen.
    has_lifetimes: bool = False
    #: What this way of looking misses.
    caveat: str | None = None


class Device:
    """Where steps run. This base is a CPU of which only the operating system can tell anything."""

    name = "CPU"
    #: Its memory is the host's.
    on_host = True
    #: Steps take memory. On torch's meta device they take none.
    is_real = True
    #: Steps are measured with the help of a profiler or a tracer, which the search can do without.
    is_instrumented = False
    #: The bytes past which one tensor ends the process.
    largest_tensor: int | None = None
    #: The share that the search will take off the largest size. A device need not allow for what that covers.
    margin = 0.0
    #: The run goes on after an error, so a device need leave no room for bad luck.
    run_survives_errors = False
    #: The user has given a `memory_limit`, against which the step's bytes must be counted.
    has_limit = False
    #: The kind of step that is being measured, and its batch size.
    subject: tuple[Hashable, int] = ("", 0)
    #: The latest step served to set an instrument up, and gave no reading.
    only_looked = False
    #: The latest step changed how much a caching allocator holds, and it holds most of the device.
    cache_is_unsettled = False
    #: A compiled program takes the same memory whatever is in the batch.
    sees_content = True
    #: A step takes all of its temporaries in a single allocation.
    allocates_one_block = False
    notes: tuple[str, ...] = ()

    def total(self) -> int | None:
        return host_memory.total()

    def in_use(self) -> int | None:
        """Bytes that tensors hold now. Must be cheap, and must not wait for the device."""
        return None

    def reset_peak(self) -> None:
        """Start a new reading of `peak`."""

    def peak(self) -> int | None:
        """The most that has been in use."""
        return None

    def held(self) -> int | None:
        """Bytes that tensors hold now. Unlike `in_use`, it may be slow."""
        return self.in_use()

    def resident(self) -> int:
        """The bytes of the model's state, on a device that keeps no count."""
        return 0

    def run(self, step: Step) -> object:
        """A step whose batch is on the device already."""
        return step()

    def wait(self, returned: object) -> None:
        """Block until the device has finished a step, so that its errors surface."""

    def measure(self, step: Step) -> Reading | None:
        """Run `step` to its end, and say what it took of the device, if that can be read."""
        self.wait(step())
        return None

    def trace(self, step: Step, layers: Layers) -> Trace:
        """Run `step`, and list the tensors that it made."""
        self.wait(step())
        return Trace([], caveat="No framework was found behind the step, so its tensors cannot be listed.")

    def may_have_caused(self, error: Exception) -> bool:
        """Whether an instrument may be why the step raised `error`."""
        return "profiler" in str(error).lower()  # the step starts one of its own, and there can be only one

    def stop_looking(self) -> bool:
        """Gives up the step that sets an instrument up, after an error. False if it was not that step."""
        return False

    def needs_warm_up(self) -> bool:
        """Whether the first step at a size, which has just run, compiled or tuned something."""
        return False

    @contextlib.contextmanager
    def trial(self, survey: bool) -> Iterator[None]:
        """Surrounds the steps at one size. A survey trial only informs the forecast, and may be instrumented."""
        yield

    def release(self) -> None:
        """Give cached memory back."""
