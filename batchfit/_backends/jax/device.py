"""Budget, synchronising and peak for JAX's devices."""

import collections
import contextlib
import re
import time
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from batchfit._trial import host_memory
from batchfit._trial.device import Device, Step, Trace, TracedTensor
from batchfit._trial.frames import Layers, is_users_file
from batchfit._trial.meter import FRAGMENTATION
from batchfit._trial.reading import Reading

#: Freeing takes up to 0.04 s on a busy machine. Memory that is still taken after this long is the step's to keep.
_FREEING_SECONDS = 0.25
_INSTRUCTION = re.compile(
    r'= (?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<shape>[\d,]+)\]\S* (?P<op>[\w-]+)\(.*op_name="(?P<name>[^"]*)"'
    # Older releases name the line here, and newer ones point into a table of frames.
    r'(?:[^}]*source_file="(?P<file>[^"]*)" source_line=(?P<line>\d+))?'
    r"(?:[^}]*stack_frame_id=(?P<frame>\d+))?"
)


class JaxDevice(Device):
    is_instrumented, sees_content, allocates_one_block = True, False, True

    def __init__(self, device: Any = None) -> None:
        self._device = device or jax.local_devices()[0]
        self.name = self._device.device_kind.replace("cpu", "CPU")
        self.on_host = self._device.platform == "cpu"
        self._failed_earlier: set[int] = set()
        self._older_programs: list[Any] = []
        #: What the program of each step takes beyond the state, for when it runs again.
        self._planned: dict[Hashable, int] = {}
        self._has_cleared_caches = False

    def _stats(self) -> dict[str, int]:
        return self._device.memory_stats() or {}

    def total(self) -> int | None:
        return host_memory.total() if self.on_host else self._stats().get("bytes_limit")

    def in_use(self) -> int | None:
        return self._stats().get("bytes_in_use")

    def peak(self) -> int | None:
        """The peak since the process began, as JAX cannot reset it."""
        return self._stats().get("peak_bytes_in_use")

    def held(self) -> int:
        return self.in_use() or sum(array.nbytes for array in jax.live_arrays())

    def resident(self) -> int:
        return self.held()

    def wait(self, returned: object) -> None:
        # A failed computation raises only when one of its results is waited for, and a step need return none.
        fresh = [array for array in jax.live_arrays() if id(array) not in self._failed_earlier]
        jax.block_until_ready([returned, fresh])

    def needs_warm_up(self) -> bool:
        return True

    @contextlib.contextmanager
    def trial(self, survey: bool) -> Iterator[None]:
        self._failed_earlier = {id(array) for array in jax.live_arrays() if _has_failed(array)}
        self._older_programs = self._device.client.live_executables()
        try:
            yield
        finally:
            self._older_programs = []

    def _new_programs(self) -> list[Any]:
        older = {id(program) for program in self._older_programs}
        programs = self._device.client.live_executables() if self.is_instrumented else []
        return [program for program in programs if id(program) not in older]

    def measure(self, step: Step) -> Reading | None:
        resident, earlier_peak = self.held(), self._stats().get("peak_bytes_in_use", 0)
        with self._as_in_a_loop() if self.on_host else contextlib.nullcontext():
            self.wait(step())
        stats = self._stats()
        peaks = [self._planned_for_subject(resident)]
        # The allocator's peak cannot be reset, so it speaks of this step only if it rose.
        if stats.get("peak_bytes_in_use", 0) > earlier_peak:
            peaks.append(stats["peak_bytes_in_use"])
        if not (peak := max(peaks)):
            return None
        return Reading(peak, resident, budget=stats.get("bytes_limit"), slack=FRAGMENTATION)

    @contextlib.contextmanager
    def _as_in_a_loop(self) -> Iterator[None]:
        """On a CPU a step frees its temporaries a moment after its results are ready, so a loop holds two sets.

        Each measured step gets exactly one set beside its own: a stand-in, and none that is left from the last step.
        """
        room = host_memory.room(in_one_block=True).nbytes
        overlap = np.ones(self._temporaries(), np.uint8)
        yield
        del overlap
        if (half := self._temporaries() // 2) > host_memory.NOISE:
            deadline = time.monotonic() + _FREEING_SECONDS
            while host_memory.room(in_one_block=True).nbytes < room - half and time.monotonic() < deadline:
                time.sleep(0.002)

    def _temporaries(self) -> int:
        return max((each.get_compiled_memory_stats().temp_size_in_bytes for each in self._new_programs()), default=0)

    def _planned_for_subject(self, resident: int) -> int:
        """A step's program is known by being new. One that was compiled before these trials is compiled again."""
        self.only_looked = False
        if peak := max((_planned_peak(program, resident) for program in self._new_programs()), default=0):
            self._planned[self.subject] = peak - resident
        elif self.subject not in self._planned and self.is_instrumented and not self._has_cleared_caches:
            self.only_looked = any(_planned_peak(program, resident) for program in self._older_programs)
        if self.only_looked:
            jax.clear_caches()
            self._has_cleared_caches = True
        return resident + self._planned[self.subject] if self.subject in self._planned else 0

    def trace(self, step: Step, layers: Layers) -> Trace:
        self.wait(step())
        made = [tensor for program in self._new_programs() for tensor in _tensors(program.hlo_modules()[0].to_string())]
        caveat = "JAX cannot tell which tensors are alive at the peak, so the largest in the compiled step are listed"
        return Trace(made, caveat=caveat if made else "the step was compiled earlier, so its tensors cannot be listed")


def _has_failed(array: Any) -> bool:
    try:
        array.block_until_ready()
    except Exception:
        return True
    return False


def _planned_peak(program: Any, resident: int) -> int:
    """What XLA planned for a program that takes in the model's state; 0 for the small ones around it."""
    plan = program.get_compiled_memory_stats()
    if plan.argument_size_in_bytes < resident / 2:
        return 0
    more = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return max(resident, plan.argument_size_in_bytes) + more


def _tensors(program: str) -> Iterator[TracedTensor]:
    """The results of a compiled program's instructions."""
    files = dict(re.findall(r'^(\d+) "(.*)"$', program.partition("FunctionNames")[0], re.MULTILINE))
    places = {
        key: (files[file], line)
        for key, file, line in re.findall(r"(\d+) \{file_name_id=(\d+) .*? line=(\d+)", program)
    }
    frames = {key: places[place] for key, place in re.findall(r"(\d+) \{file_location_id=(\d+)", program)}
    calls: collections.Counter[tuple[str, bool]] = collections.Counter()
    entry = program.find("\nENTRY ")
    for match in _INSTRUCTION.finditer(program):
        if match["op"] in ("parameter", "bitcast", "get-tuple-element"):
            continue
        where = re.sub(r"^jit\([^)]*\)/(jit\(main\)/)?", "", match["name"])
        file, line = frames.get(match["frame"], (match["file"], match["line"]))
        where += f" at {file.rpartition('/')[2]}:{line}" if file and is_users_file(file) else ""
        calls[where, fused := match.start() < entry] += 1
        shape = tuple(map(int, match["shape"].split(",")))
        yield TracedTensor((where, fused, calls[where, fused]), where, shape, int(match["bits"] or 8) / 8, fused=fused)
