"""Seeded jobs at real scale on a simulated card: does each answer train from a cold start, and how large is it?"""

import argparse
import concurrent.futures
import dataclasses
import gc
import statistics
import sys

from benchmarks import harness
from tools.rig import loops
from tools.rig.card import meta_as_card
from tools.rig.jobs import FAMILIES, family_of, seeded_job
from tools.rig.under_lightning import lightnings_answer

LEAST_SHARE, LEAST_WITHOUT_ERROR = 0.8, 0.9
LIGHTNING_MODES = ("power", "binsearch")


@dataclasses.dataclass
class Answer:
    size: int
    share: float
    errors: int
    survives: bool

    def __str__(self):
        return f"{self.size:,} ({self.share:.0%}), {self.errors} errors{'' if self.survives else ', DIES'}"


def answer_of(find, job, limit, its_loops):
    with meta_as_card(job.card()) as card:
        size = int(find())
    gc.collect()
    return Answer(size, size / limit, card.errors, all(loops.survives(job, size, loop) for loop in its_loops))


def measure(seed):
    job = seeded_job(seed)
    limit = loops.true_limit(job)
    answers = {"batchfit": answer_of(lambda: loops.search(job), job, limit, loops.USUAL_LOOPS)}
    for mode in LIGHTNING_MODES:
        # Its answer is meant for its own trainer, so only that loop is held against it.
        answers[mode] = answer_of(lambda mode=mode: lightnings_answer(job, mode), job, limit, [loops.as_lightning_does])
    return str(job), limit, answers


def print_totals(name, answers):
    shares = [each.share for each in answers]
    harness.print_row(
        name,
        f"{sum(each.survives for each in answers)} of {len(answers)}",
        f"{min(shares):.0%}, {statistics.median(shares):.0%}, {max(shares):.0%}",
        sum(share < LEAST_SHARE for share in shares),
        f"{sum(not each.errors for each in answers)} of {len(answers)}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=harness.FIRST_SEED)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.jobs)
    harness.print_header("seed", "job", "true limit", "batchfit", *(f"Lightning {mode}" for mode in LIGHTNING_MODES))
    rows = {}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        measured = pool.map(lambda seed: harness.isolated(measure, seed, OMP_NUM_THREADS="1"), seeds)
        for seed, (job, limit, answers) in zip(seeds, measured, strict=True):
            harness.print_row(seed, job, f"{limit:,}", *answers.values())
            rows[seed] = answers
    print()
    harness.print_header("simulated", "survived", "share of the limit: least, median, most", "under 80%", "no error")
    for family in FAMILIES:
        if answers := [rows[seed]["batchfit"] for seed in seeds if family_of(seed) == family]:
            print_totals(f"batchfit, {family}", answers)
    ours = [each["batchfit"] for each in rows.values()]
    print_totals("batchfit, all", ours)
    for mode in LIGHTNING_MODES:
        print_totals(f"Lightning `{mode}`", [each[mode] for each in rows.values()])
    without_error = sum(not each.errors for each in ours) / len(ours)
    if without_error < LEAST_WITHOUT_ERROR or not all(each.survives and each.share >= LEAST_SHARE for each in ours):
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main()
