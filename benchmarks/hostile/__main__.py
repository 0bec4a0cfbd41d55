"""Jobs that turn hostile after the search, each under a cap, beside the best fixed size and the peers."""

import argparse
import concurrent.futures
import sys

import batchfit
from benchmarks import harness
from benchmarks.hostile.jobs import Job

#: The fixed sizes. The largest that survives is timed, and the two below it.
SIZES = (128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
TARGET = 0.8


def outcome_of(job, name, *arguments):
    """None if it died."""
    try:
        return harness.isolated(job.run, name, *arguments, **job.environment)
    except Exception as error:
        # Libraries that cannot allocate raise all sorts of errors, or abort.
        if not batchfit.is_oom(error):
            print(f"seed {job.seed}, {name}{arguments}: {error!r:.200}", file=sys.stderr)
        return None


def best_fixed_size(job):
    outcomes = {}

    def dies(size):
        outcomes[size] = outcomes.get(size) or outcome_of(job, "at_a_fixed_size", size)
        return outcomes[size] is None

    low, high = 0, len(SIZES) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if dies(SIZES[middle]) else (low, middle)
    survivors = [size for size in SIZES[low : low + 3] if not dies(size)]
    return min((outcomes[size] for size in survivors), key=lambda outcome: outcome.seconds, default=None)


def judge(job):
    """batchfit's speed and the peer's, as shares of the best fixed size's. 0 for a run that died or lost rows."""
    ours, best = outcome_of(job, "with_batchfit"), best_fixed_size(job)
    has_peer = "Keras" not in job.way
    theirs = outcome_of(job, "with_the_peer") if has_peer else None

    def speed(outcome):
        return (best.seconds / outcome.seconds if best else 1) if outcome and outcome.trained_every_row else 0

    def shown(outcome):
        return f"{speed(outcome):.0%} at {outcome.size}" if speed(outcome) else "lost rows" if outcome else "died"

    fixed = f"{best.size}, {best.seconds:.1f} s" if best else "none survives"
    harness.print_row(
        job.seed, job.way, job.trouble, fixed, shown(ours), ours and ours.errors, shown(theirs) * has_peer
    )
    return speed(ours), speed(theirs) if has_peer else None


def summary(name, speeds):
    ended = sorted(filter(None, speeds))
    spread = f", at {ended[0]:.0%} to {ended[-1]:.0%}, median {ended[len(ended) // 2]:.0%}" if ended else ""
    return (
        f"{name}: {len(ended)} of {len(speeds)} ended{spread}; {sum(speed >= TARGET for speed in ended)} met the target"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=harness.FIRST_SEED)
    parser.add_argument("--workers", type=int, default=2)
    arguments, _ = parser.parse_known_args()
    harness.print_machine()
    harness.print_header("seed", "way", "trouble", "best fixed size", "batchfit", "errors survived", "the peer")
    jobs = [Job.number(index, arguments.first_seed) for index in range(arguments.jobs)]
    with concurrent.futures.ThreadPoolExecutor(arguments.workers) as pool:
        speeds = list(pool.map(judge, jobs))
    print()
    for way in dict.fromkeys(job.way for job in jobs):
        ours, theirs = zip(*(pair for job, pair in zip(jobs, speeds, strict=True) if job.way == way), strict=True)
        print(summary(f"batchfit, {way}", ours))
        if theirs[0] is not None:
            print(summary("Lightning's finder" if way == "Lightning" else "accelerate's decorator", theirs))
    raise SystemExit(min(ours for ours, _ in speeds) < TARGET)


if __name__ == "__main__":
    main()
