"""Trains each task as its user would, with batchfit's defaults, and with objective="memory".

Exits with 1 if a row misses the target. `--sweep` compares other rules for the size, on the tasks not held out.
"""

import argparse
import concurrent.futures
import dataclasses
import importlib
import math
import os
import statistics
import sys
import time

from benchmarks import harness
from benchmarks.quality import data
from benchmarks.quality.tasks import BATCH_SIZE, PATIENCE, TASKS

#: The target: no more points lost than this, beyond the standard deviation of the own run's seeds.
ALLOWED_LOSS = 0.5
#: And a run of this many samples at least doubles its batch.
MUST_DOUBLE_FROM = 200_000
SWEPT_DIVISORS = (4, 6)
#: Shown for comparison, with one seed to save time.
LARGEST = {"objective": "memory"}
# The harness sets it to steady memory limits. No limit binds here, and it makes each step much slower.
os.environ.pop("MALLOC_MMAP_THRESHOLD_")
ONE_THREAD = {"KERAS_BACKEND": "tensorflow", "TF_NUM_INTEROP_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}


@dataclasses.dataclass(frozen=True)
class Figures:
    """Over the seeds. Accuracy is in percent."""

    accuracy: float
    spread: float
    seconds: float
    batch_size: int
    samples: int


def measure(task, seeds, sweep):
    """The figures of the user's own run, and then of each variant."""
    train = importlib.import_module(f"benchmarks.quality.in_{task.trainer.lower()}").train
    splits = data.load(task)
    rows = len(splits.train[1])
    variants = [{}, LARGEST]
    if sweep:
        sizes = [int(math.sqrt(rows * (task.epochs or PATIENCE + 1)) / divisor) // 8 * 8 for divisor in SWEPT_DIVISORS]
        variants = [{"objective": "memory", "max_batch_size": max(size, BATCH_SIZE)} for size in sizes]
    figures = []
    for options in (None, *variants):
        runs = []
        for seed in range(1 if options == LARGEST else seeds):
            started = time.perf_counter()
            predicted, size, epochs = train(task, splits, seed, options)
            runs.append((100 * float((predicted == splits.test[1]).mean()), time.perf_counter() - started, epochs))
        accuracy, seconds, epochs = map(statistics.mean, zip(*runs, strict=True))
        spread = statistics.stdev(run[0] for run in runs) if len(runs) > 1 else 0.0
        figures.append(Figures(accuracy, spread, seconds, size, round(rows * epochs)))
    return figures


def misses(own, sized):
    found = []
    if (excess := own.accuracy - sized.accuracy - own.spread - ALLOWED_LOSS) > 0:
        found.append(f"loses {excess:.2f} too much")
    if own.samples >= MUST_DOUBLE_FROM and sized.batch_size < 2 * BATCH_SIZE:
        found.append("does not double")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    tasks = [task for task in TASKS if not (arguments.sweep and task.held_out)]
    variants = [f"sqrt(D) / {each}" for each in SWEPT_DIVISORS] if arguments.sweep else ["default", '`"memory"`']
    harness.print_machine()
    harness.print_header("task", "samples", "own run", *variants, *([] if arguments.sweep else ["target"]))
    started, all_met = time.perf_counter(), True

    def in_a_process(task):
        return harness.isolated(measure, task, arguments.seeds, arguments.sweep, **ONE_THREAD)

    with concurrent.futures.ThreadPoolExecutor(arguments.workers) as pool:
        for task, (own, *others) in zip(tasks, pool.map(in_a_process, tasks), strict=True):
            cells = [
                f"{each.accuracy - own.accuracy:+.2f} at {each.batch_size:,}, {each.seconds:.0f} s" for each in others
            ]
            if not arguments.sweep:
                cells.append(", ".join(misses(own, others[0])) or "met")
                all_met &= cells[-1] == "met"
            own_cell = f"{own.accuracy:.2f}% ± {own.spread:.2f}, {own.seconds:.0f} s"
            harness.print_row(task, f"{own.samples:,}", own_cell, *cells)
    print(f"\n{(time.perf_counter() - started) / 60:.0f} minutes in all")
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
