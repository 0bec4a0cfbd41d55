"""Jobs on a real CUDA card, beside what the model of its allocator predicts.

Every job is held to the same 8 GiB, so it takes a bounded time on any card. With `meta` as the device the same code
runs on the model, which keeps it tested where there is no card.
"""

import bisect
import contextlib
import dataclasses
import functools
import gc
import itertools
import json
import sys
import time

import torch

from tools.processes import run_module
from tools.rig import loops, networks
from tools.rig.card import meta_as_card
from tools.rig.cuda_allocator import CudaAllocator
from tools.rig.jobs import GIB, Job, text_job

CAP = 8 * GIB
STEPS = 8


@dataclasses.dataclass(frozen=True)
class Case:
    job: Job
    tunes_cudnn: bool = False
    expands_segments: bool = False


# On the model, a warm trial overrates these two: state that is made at full size pins the logits' segments.
_LLAMA = text_job("Llama", networks.llama, (4, 768, 2048), 128_256, 128)
_DEEP_LLAMA = text_job("Llama", networks.llama, (12, 768, 2048), 100_277, 256)
CASES = {
    "Llama": Case(_LLAMA),
    "Llama, 12 layers": Case(_DEEP_LLAMA),
    "Llama, fused AdamW": Case(dataclasses.replace(_LLAMA, is_fused=True)),
    "Llama, expandable segments": Case(_LLAMA, expands_segments=True),
    "ResNet-50, cudnn.benchmark": Case(
        Job("ResNet-50", networks.resnet50, (3, 224, 224), (), uses_sgd=True), tunes_cudnn=True
    ),
}


@contextlib.contextmanager
def unused_card(device):
    """Yields a function that counts the allocator's errors since the block began."""
    gc.collect()
    if device == "meta":
        with meta_as_card(CudaAllocator(CAP)) as card:
            yield lambda: card.errors
        return
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.get_device_properties(0).total_memory)
    torch._C._cuda_clearCublasWorkspaces()  # they would pin a segment of the last run
    torch.cuda.empty_cache()
    errors_before = torch.cuda.memory_stats().get("num_ooms", 0)
    yield lambda: torch.cuda.memory_stats()["num_ooms"] - errors_before


def survives(job, size, loop, device, steps=STEPS):
    with unused_card(device):
        try:
            return len(list(itertools.islice(loops.steps_from_cold(job, size, loop, device), steps))) == steps
        except torch.OutOfMemoryError:
            return False


def answer_of(find, job, device, its_loops):
    with unused_card(device) as count_errors:
        started = time.perf_counter()
        size = find()
        seconds, errors = time.perf_counter() - started, count_errors()
    lives = all(survives(job, size, loop, device) for loop in its_loops)
    return {"size": size, "errors": errors, "seconds": seconds, "survives": lives}


def largest_that_runs(job, device):
    """By bisection on three steps of the loop that keeps most alive. batchfit has no part in it."""

    def fails(size):
        return not survives(job, size, loops.names_stay_bound, device, steps=3)

    too_large = next(size for size in (8 << doublings for doublings in itertools.count()) if fails(size))
    return bisect.bisect_left(range(1, too_large), True, key=fails)


def measure(name, device, thorough):
    from tools.rig.under_lightning import lightnings_answer

    case = CASES[name]
    job, torch.backends.cudnn.benchmark = case.job, case.tunes_cudnn
    with unused_card("meta"):
        facts = {"predicted": loops.search(job).batch_size}

    def find():
        result = loops.search(job, device)
        facts["device"] = result.device
        return result.batch_size

    facts["batchfit"] = answer_of(find, job, device, loops.USUAL_LOOPS)
    for mode in ("power", "binsearch") if thorough else ("power",):
        its_finder = functools.partial(lightnings_answer, job, mode, device)
        facts[f"Lightning {mode}"] = answer_of(its_finder, job, device, [loops.as_lightning_does])
    if thorough:
        facts["limit of the hungriest loop"] = largest_that_runs(job, device)
    return facts


def measure_apart(name, device, thorough=False):
    """In a process of its own, since the allocator reads its settings once."""
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if CASES[name].expands_segments else {}
    printed = run_module("tools.rig.real_card", name, device, int(thorough), **settings).stdout
    return json.loads(printed.rpartition("RESULT")[2])


def _cell(value):
    if not isinstance(value, dict):
        return str(value)
    return f"{value['size']}, {value['errors']} errors, {value['seconds']:.0f} s{'' if value['survives'] else ', DIES'}"


def table_of(rows):
    """Markdown, for a bug report. `rows` holds the facts of each case under its name."""
    first = next(iter(rows.values()))
    columns = [column for column in first if column != "device"]
    lines = [["job", *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(_cell(facts[column]) for column in columns)] for name, facts in rows.items()]
    title = f"{first['device']}, held to {CAP // GIB} GiB; torch {torch.__version__}, CUDA {torch.version.cuda}"
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


if __name__ == "__main__":
    print("RESULT", json.dumps(measure(sys.argv[1], sys.argv[2], bool(int(sys.argv[3])))))
