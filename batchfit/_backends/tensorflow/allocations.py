"""Follows the blocks of TensorFlow's pool through its profiler.

The pool's own peak counts a block in full, though it may be twice what was asked for. It also leaves out the
gaps between blocks, which make a step fail short of the budget.
"""

import functools
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

T = TypeVar("T")
#: TensorFlow 2.18 reports its allocator at level 2 only.
_HOST_EVENTS_ONLY = tf.profiler.experimental.ProfilerOptions(2, python_tracer_level=0, device_tracer_level=0)
#: A small tensor that outlives its step can land in mid-pool, and cost the next step a large one's room.
#: Each failure also waits ten seconds, so a finer search would be slow as well as meaningless. Tuned on a CPU.
BLUR = 0.11
#: The pool splits a free piece only if at least half of it, or this much, would be left.
_ALWAYS_SPLIT_OFF = 128 << 20


@dataclass(frozen=True, order=True)
class Event:
    time: int
    allocates: bool
    address: int
    nbytes: int
    #: The elements of the tensor that it is for. 0 for scratch memory.
    values: int = 0


@dataclass(frozen=True)
class Footprint:
    #: The most bytes that were asked for at once, above the start.
    needed: int
    #: The bytes of the pool that any of its blocks covered: more, where a freed block was too small to use again.
    touched: int
    largest_block: int
    most_values: int = 0

    def lost_to_packing(self, room: int, margin: float) -> float:
        """The bytes of `room` that a step like this one cannot count on, beyond what `margin` covers."""
        if not self.touched:
            return 0
        gaps = min(BLUR, 1 - self.needed / self.touched) * room
        one_block = room * self.largest_block / (self.needed + self.largest_block)
        two_blocks = room * 2 * self.largest_block / (self.needed + 2 * self.largest_block)
        # A pool that is split in two loses up to one block. In the other piece, a block that leaves less than its own
        # size is handed all that is free, after which small tensors fit only by luck.
        in_both_pieces = min(two_blocks, one_block + _ALWAYS_SPLIT_OFF)
        # The margin is a share of the step, not of the room.
        split = min(room - (room - in_both_pieces) / (1 - margin), max(BLUR * room, _ALWAYS_SPLIT_OFF))
        return max(gaps, split, self.lost_to_one_block(room))

    def lost_to_one_block(self, room: int) -> float:
        """A step of one block, as under XLA, is handed all that is free. Even a trial should stay clear of that."""
        return max(0, min(room / 2, _ALWAYS_SPLIT_OFF)) if self.largest_block > 0.75 * self.needed else 0


class NoAllocatorEventsError(Exception):
    """The profiler saw nothing of a step that took memory. The trials go on without it, and say so."""


def footprint_of(run: Callable[[], T], device: str) -> tuple[Footprint, T]:
    """The memory that `run` takes, and its result. Raises before calling it if the user's profiler is on."""
    with tempfile.TemporaryDirectory() as folder:
        tf.profiler.experimental.start(folder, _HOST_EVENTS_ONLY)
        try:
            returned = run()
        except BaseException:
            tf.profiler.experimental.stop(save=False)
            raise
        tf.profiler.experimental.stop()
        events = sorted(event for file in Path(folder).rglob("*.xplane.pb") for event in _events(file, device))
    return replay(events), returned


def _text_of(plane: Any, stat: Any) -> str:
    return stat.str_value or plane.stat_metadata[stat.ref_value].name


def _events(file: Path, device: str) -> Iterator[Event]:
    pool = "cpu" if device.startswith("CPU") else f"{device.replace(':', '_')}_"
    for plane in xplane_pb2.XSpace.FromString(file.read_bytes()).planes:
        kinds = {
            key: kind.name == "MemoryAllocation"
            for key, kind in plane.event_metadata.items()
            if kind.name in ("MemoryAllocation", "MemoryDeallocation")
        }
        ids = {stat.name: key for key, stat in plane.stat_metadata.items()}
        text = functools.partial(_text_of, plane)
        for line in plane.lines:
            for event in (event for event in line.events if event.metadata_id in kinds):
                stats = {stat.metadata_id: stat for stat in event.stats}
                if pool in text(stats[ids["allocator_name"]]):
                    address, nbytes = (stats[ids[name]].int64_value for name in ("addr", "requested_bytes"))
                    shape = re.findall(r"\d+", text(stats[ids["shape"]])) if ids.get("shape") in stats else ()
                    time, values = 1000 * line.timestamp_ns + event.offset_ps, math.prod(map(int, shape or [0]))
                    yield Event(time, kinds[event.metadata_id], address, nbytes, values)


def replay(events: Iterable[Event]) -> Footprint:
    live = needed = most_values = 0
    blocks = []
    for event in events:
        live += event.nbytes if event.allocates else -event.nbytes
        needed = max(needed, live)
        if event.allocates:
            blocks.append((event.address, event.address + event.nbytes))
            most_values = max(most_values, min(event.values, event.nbytes))
    touched = reached = 0
    for start, end in sorted(blocks):
        touched += max(0, end - max(start, reached))
        reached = max(reached, end)
    return Footprint(needed, touched, max((end - start for start, end in blocks), default=0), most_values)
