"""Cutting by length, beside the user's padded batches and the Trainer's own ways, with ample memory and under a cap."""

import argparse
import concurrent.futures
import statistics

import numpy as np

from benchmarks import harness
from benchmarks.lengths import runs
from benchmarks.lengths.tasks import ROWS_PER_UPDATE, SCALES, TASKS, rows_of

#: Each way that takes a size gets its fastest of these, with accumulation to the same update.
GRID = (1, 2, 4, 8, 16, 32)
WITH_A_GRID = ("best fixed size", "group_by_length", "batch_rebalance")
#: batchfit's speed, over that of each.
TARGETS = {"padded": 2, "best fixed size": 1.25, "batch_rebalance": 1}
ROUNDING, MOST_LOST = 1e-3, 0.01


def compare(task, device):
    """The table's rows, and whether the targets were met."""
    rows = rows_of(task, ROWS_PER_UPDATE * SCALES[device].updates)

    def outcome(is_capped, way, size=ROWS_PER_UPDATE):
        try:
            return harness.isolated(runs.run, task, rows, device, is_capped, way, size)
        except Exception as error:
            if not harness.ran_out_of_memory(error):
                raise
            return None

    own = outcome(False, "padded")
    grids = {way: {size: outcome(False, way, size) for size in GRID[:-1]} for way in WITH_A_GRID}
    for way, grid in grids.items():  # with one batch in an update, only grouping differs from the own run
        grid[ROWS_PER_UPDATE] = outcome(False, way) if way == "group_by_length" else own
    table, is_met = [], True
    for is_capped in (False, True):
        found = {"padded": (ROWS_PER_UPDATE, outcome(True, "padded") if is_capped else own)}
        for way, grid in grids.items():
            fastest_first = sorted(filter(grid.get, grid), key=lambda size, grid=grid: grid[size].seconds)
            tried = ((size, outcome(True, way, size) if is_capped else grid[size]) for size in fastest_first)
            found[way] = next((pair for pair in tried if pair[1]), ("any", None))
        found |= {way: (ROWS_PER_UPDATE, outcome(is_capped, way)) for way in ("auto_find_batch_size", "batchfit")}
        ours = found["batchfit"][1]
        for way, (size, result) in found.items():
            cells = ["out of memory", "", "", ""]
            if result:
                distance = np.linalg.norm(result.change - own.change) / np.linalg.norm(own.change)
                gain = result.seconds / ours.seconds if ours else 0
                cells = [f"{result.seconds:.1f}", f"{result.with_search:.1f}", f"{gain:.2f}", f"{distance:.0e}"]
                is_met &= gain >= TARGETS.get(way, 0) and (way != "batchfit" or distance < ROUNDING)
            table.append([task, "cap" if is_capped else "ample", way, size, *cells])
        is_met &= ours is not None
    lengths = [len(row["input_ids"]) for row in rows]
    lost = harness.isolated(runs.lost_on_one_length, task, rows, device)
    note = f"{task}: median length {statistics.median(lengths):.0f}, longest {max(lengths)}; one length: {lost:+.1%}"
    return table, note, is_met and lost < MOST_LOST


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SCALES), default="cpu")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    harness.print_machine(None if arguments.device == "cpu" else harness.isolated(runs.name_of_the_card))
    harness.print_header(
        "task", "memory", "way", "size", "seconds", "with the search", "over batchfit's", "weights off by"
    )
    notes, all_met = [], True
    with concurrent.futures.ThreadPoolExecutor(arguments.workers) as pool:
        for table, note, is_met in pool.map(lambda task: compare(task, arguments.device), arguments.tasks):
            for row in table:
                harness.print_row(*row)
            notes, all_met = [*notes, note], all_met and is_met
    print("", *notes, sep="\n")
    raise SystemExit(not all_met)


if __name__ == "__main__":
    main()
