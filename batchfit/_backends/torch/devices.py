"""Budget, synchronising, peak and clean-up, for each kind of device that torch has."""

import collections
import contextlib
import dataclasses
import gc
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from batchfit._backends.torch import allocations, compiling, records, sharding
from batchfit._backends.torch.gradients import drop_failed_graph
from batchfit._backends.torch.state import reachable, storage_bytes
from batchfit._backends.torch.tracer import Tracer
from batchfit._core.errors import NotRestoredError
from batchfit._trial import host_memory
from batchfit._trial.device import Device, Step, Trace
from batchfit._trial.frames import Layers, is_raised_by_users_code
from batchfit._trial.meter import FRAGMENTATION
from batchfit._trial.reading import Reading

#: The objects whose tensors stay on the device between steps.
Roots = Callable[[], Iterable[object]]


class TorchDevice(Device):
    def __init__(self, device: Any, roots: Roots) -> None:
        self.device, self._roots = device, roots
        self._survey = False
        self._compilations = 0

    def _tensors(self) -> list[Any]:
        return [sharding.local_shard(value) for value in reachable(self._roots()) if isinstance(value, torch.Tensor)]

    def _traced(self, step: Step, layers: Layers | None = None) -> Tracer:
        with Tracer(self.device, self._tensors(), layers) as tracer:
            self.wait(step())
        return tracer

    def _traced_reading(self, step: Step) -> Reading:
        tracer = self._traced(step)
        peak = max([tracer.live_at_start, *tracer.peak_by_op.values()])
        return Reading(peak, tracer.live_at_start, tracer.peak_by_op, allocated=tracer.allocated)

    def trace(self, step: Step, layers: Layers) -> Trace:
        return Trace(list(self._traced(step, layers).made), has_lifetimes=True)

    def needs_warm_up(self) -> bool:
        return compiling.compilations() != self._compilations

    @contextlib.contextmanager
    def trial(self, survey: bool) -> Iterator[None]:
        self._survey, self._compilations = survey, compiling.compilations()
        with compiling.compiled_apart(eagerly=survey):
            yield


class Cpu(TorchDevice):
    """It has no counter. The profiler sees most; where that cannot be used, the tracer follows the tensors."""

    is_instrumented = True

    def __init__(self, device: Any, roots: Roots) -> None:
        super().__init__(device, roots)
        self._records: dict[Hashable, records.Records] = collections.defaultdict(records.Records)
        self._is_tracing = False

    @contextlib.contextmanager
    def trial(self, survey: bool) -> Iterator[None]:
        try:
            with super().trial(survey):
                yield
        except RuntimeError as error:
            if str(error) != "could not create a primitive" or host_memory.room().fatal:
                raise
            # Going on would find that every new size "does not fit".
            raise NotRestoredError(
                "oneDNN hit the process's memory limit while it made a kernel, and can make no more in this process. "
                'Start again with mode="auto", which stays under the limit, or with a lower memory_limit.'
            ) from error

    def held(self) -> int:
        return storage_bytes(gc.get_objects(), self.device)

    def resident(self) -> int:
        return storage_bytes(self._tensors(), self.device)

    def measure(self, step: Step) -> Reading | None:
        self.only_looked = self._is_tracing = False
        if not self.is_instrumented:
            return super().measure(step)
        if torch.autograd._profiler_enabled():  # there can be only one
            self.notes = ("another profiler is running, so the workspace inside kernels was not counted",)
            return self._by_tracer(step)
        kind, size = self.subject
        known = self._records[kind]
        if (foreseen := known.foreseen(size)) is None:
            self.only_looked = True
            with compiling.compiled_apart(eagerly=True):
                known.counted[size] = self._traced(step).ops * allocations.BYTES_PER_OP
            return None
        if not records.are_affordable(foreseen):
            return self._by_tracer(step)
        resident = self.resident()
        growth, allocated, known.profiled[size] = allocations.growth_by_operation(step)
        peak_by_op = {key: resident + more for key, more in growth.items()}
        peak = max([resident, *peak_by_op.values()])
        peak_by_op = {} if self.needs_warm_up() else peak_by_op
        return Reading(peak, resident, peak_by_op, overhead=known.profiled[size], allocated=allocated)

    def _by_tracer(self, step: Step) -> Reading | None:
        if not (self._survey or self.has_limit):  # near the host's own limit, it would take the step's room
            return super().measure(step)
        self._is_tracing = True
        with compiling.compiled_apart(eagerly=True):
            return self._traced_reading(step)

    def may_have_caused(self, error: Exception) -> bool:
        return (self._is_tracing and not is_raised_by_users_code(error)) or super().may_have_caused(error)

    def stop_looking(self) -> bool:
        if self.only_looked:
            self._records[self.subject[0]].cannot_be_counted = True
        return self.only_looked

    def release(self) -> None:
        allocations.stop_profiler()
        drop_failed_graph()


class Meta(TorchDevice):
    """Shapes without memory. Budgets are those of the device that training would use here."""

    name, on_host, is_real = "meta", False, False

    def total(self) -> int:
        return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else host_memory.total()

    def measure(self, step: Step) -> Reading:
        return self._traced_reading(step)


class Accelerator(TorchDevice):
    """CUDA, ROCm and XPU, whose caching allocators have one interface."""

    on_host, is_instrumented = False, True

    def __init__(self, device: Any, roots: Roots, backend: Any = None) -> None:
        super().__init__(device, roots)
        self._backend = backend or getattr(torch, device.type)
        self.name = self._name()
        self._budget_at_start = self._reserved = 0

    def _name(self) -> str:
        return self._backend.get_device_name(self.device)

    def total(self) -> int:
        return self._backend.get_device_properties(self.device).total_memory

    def in_use(self) -> int:
        return self._backend.memory_allocated(self.device)

    def wait(self, returned: object) -> None:
        self._backend.synchronize(self.device)

    @contextlib.contextmanager
    def trial(self, survey: bool) -> Iterator[None]:
        self.release()
        self._budget_at_start, self._reserved = self._budget(), 0
        with super().trial(survey):
            yield

    def measure(self, step: Step) -> Reading:
        resident = self.in_use()
        self.reset_peak()
        if not (self._survey and self.is_instrumented):
            self.wait(step())
            return self._reading(resident)
        tracer = self._traced(step)
        peak_by_op = {key: live + resident - tracer.live_at_start for key, live in tracer.peak_by_op.items()}
        return dataclasses.replace(self._reading(resident), peak_by_op=peak_by_op, tensors=tracer.tensors)

    def may_have_caused(self, error: Exception) -> bool:
        return self._survey  # the tracer stands between the step and each of its ops

    def reset_peak(self) -> None:
        self._backend.reset_peak_memory_stats(self.device)

    def peak(self) -> int:
        return self._backend.max_memory_allocated(self.device)

    def _budget(self) -> int:
        backend, device = self._backend, self.device
        try:
            usable = backend.mem_get_info(device)[0] + backend.memory_reserved(device)
        except RuntimeError:  # some Arc cards cannot tell what is free
            usable = self.total()
        share = getattr(backend, "get_per_process_memory_fraction", lambda _: 1.0)(device)  # XPU's came late
        return min(usable, int(share * self.total()))

    def _reading(self, resident: int) -> Reading:
        # The context and library handles are outside the allocator and come late, so it is read again.
        budget = min(self._budget_at_start, self._budget())
        peak = self.peak()
        # On Windows the driver raises nothing, but goes on in host memory at a fraction of the speed.
        if (reserved := self._backend.memory_reserved(self.device)) > budget:
            peak = reserved
        self.cache_is_unsettled = reserved != self._reserved and 2 * reserved > budget
        self._reserved = reserved
        return Reading(peak, resident, budget=budget, slack=FRAGMENTATION)

    def needs_warm_up(self) -> bool:
        # cuDNN's benchmark takes the largest workspace that fits, on each new shape.
        return torch.backends.cudnn.benchmark or super().needs_warm_up()

    def release(self) -> None:
        self._backend.empty_cache()


class Mps(Accelerator):
    """It has no peak reader, and swaps long before it raises."""

    #: Metal fails an assertion past this, on many versions of macOS.
    largest_tensor = 1 << 32
    #: Large tensors come from heaps of this size, so the driver's count moves in such steps.
    _HEAP_BYTES = 1 << 30

    def _name(self) -> str:
        return "MPS"

    def total(self) -> int:
        return self._backend.recommended_max_memory()

    def in_use(self) -> int:
        return self._backend.current_allocated_memory()

    def wait(self, returned: object) -> None:
        self._backend.synchronize()

    def reset_peak(self) -> None:
        self.release()

    def peak(self) -> int:
        # The cache was emptied before the step, so what it holds now is the step's high-water mark.
        return self._backend.driver_allocated_memory()

    def _budget(self) -> int:
        # The memory is the host's, and other programs have their part of it.
        return min(self.total(), self._backend.driver_allocated_memory() + host_memory.room().nbytes)

    def _reading(self, resident: int) -> Reading:
        peak = self.peak()
        budget = max(1, self._budget_at_start)
        one_more_heap = min(0.25, self._HEAP_BYTES / budget)
        return Reading(peak, resident, budget=budget, slack=one_more_heap, noise=self._HEAP_BYTES, fatal=True)


def device_for(device: Any, roots: Roots) -> TorchDevice:
    device = torch.device(device)
    if device.type not in ("cpu", "meta") and device.index is None:
        device = torch.empty(0, device=device).device
    kinds = {"cpu": Cpu, "meta": Meta, "cuda": Accelerator, "xpu": Accelerator, "mps": Mps}
    return kinds.get(device.type, TorchDevice)(device, roots)


def main_device(roots: Iterable[object]) -> Any:
    """The device with most of the weights. With none to go by, the accelerator if there is one."""
    weight: collections.Counter[Any] = collections.Counter()
    for value in reachable(roots):
        if (device := sharding.computing_device(value)) is not None:
            return device
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            weight[value.device] += value.numel() * value.requires_grad + 1
    if weight:
        return weight.most_common(1)[0][0]
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
