"""Losses under a cap that their batch does not fit: each way's time, beside that of the whole step without the cap."""

import argparse
import copy
import statistics
import time

import torch
from torch.utils.data import default_collate

import batchfit
from benchmarks import harness
from tools.rig import fine_tuning, losses
from tools.rig.capping import lift_cap
from tools.rig.failing import Budget

TARGETS = {"parts": 1.1, "recomputed": 1.5, "cached": 1.15}
ROWS, TOKENS, UPDATES, SHARE = 32, 96, 12, 0.45
#: For the contrastive job: the cap in MiB, and how many times the pairs that fit its batch has.
CAP, FACTOR = 200, 16


def _timed(step, model):
    started = time.perf_counter()
    step()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None:
                weight -= 0.01 * weight.grad
    model.zero_grad()
    return seconds


def side_by_side(loss):
    """The two runs take turns, so that other work on the machine slows both."""
    torch.set_num_threads(1)
    start = losses.Model(loss is losses.batch_norm, width=192, depth=12)
    rows = losses.rows_of(ROWS * UPDATES, TOKENS, torch.float32)
    batches = [default_collate(rows[place : place + ROWS]) for place in range(0, len(rows), ROWS)]
    with Budget() as needed:
        loss(copy.deepcopy(start), batches[0]).backward()
    own, ours = copy.deepcopy(start), copy.deepcopy(start)
    guard, seconds = batchfit.Guard(ours, loss), []
    for update, batch in enumerate(batches):
        own.updates = ours.updates = update
        losses.seed()
        whole = _timed(lambda: loss(own, batch).backward(), own)  # noqa: B023 - it is called at once
        losses.seed()
        harness.cap_process(int(SHARE * needed.peak) >> 20)
        seconds.append((_timed(lambda: guard.backward(batch), ours), whole))  # noqa: B023
        lift_cap("cpu")
    before, found, expected = (torch.nn.utils.parameters_to_vector(one.parameters()) for one in (start, ours, own))
    distance = float((found - expected).norm() / (expected - before).norm())
    in_all = sum(pair[0] for pair in seconds) / sum(pair[1] for pair in seconds)
    return guard.recoveries[-1].way, statistics.median(ours / whole for ours, whole in seconds[6:]), in_all, distance


def contrastive(pairs, way, steps=3):
    """The quickest step after the first. `way` is "plain", "batchfit" or the size of the cached loss's pieces."""
    from sentence_transformers.sentence_transformer import losses as of_sentences

    torch.set_num_threads(1)
    model = fine_tuning.sentence_encoder("cpu").train()
    loss = of_sentences.MultipleNegativesRankingLoss(model)
    if isinstance(way, int):
        loss = of_sentences.CachedMultipleNegativesRankingLoss(model, mini_batch_size=way)
    columns = [model.preprocess(texts) for texts in fine_tuning.pairs(pairs, words=14).values()]
    loss([model.preprocess(["a", "the"]) for _ in columns], None).backward()  # loads what is lazy
    model.zero_grad()
    guard = batchfit.Guard(model, lambda _, batch: loss([copy.copy(column) for column in batch], None))

    def step():
        return guard.backward(columns) if way == "batchfit" else loss(list(map(copy.copy, columns)), None).backward()

    harness.cap_process(CAP)
    return min([_timed(step, model) for _ in range(steps)][-2:])


def beside_the_cached_loss():
    fitting = max(pairs for pairs in (4, 8, 16, 32) if harness.completes(contrastive, pairs, "plain", 1))
    pairs, cached = FACTOR * fitting, {}
    for size in (fitting // 2, fitting, 2 * fitting, 4 * fitting):
        try:
            cached[size] = harness.isolated(contrastive, pairs, size)
        except Exception as error:
            if not harness.ran_out_of_memory(error):
                raise
    best, ours = min(cached, key=cached.get), harness.isolated(contrastive, pairs, "batchfit")
    print(
        f"\n{fitting} pairs fit. A step on {pairs} takes {ours:.1f} s with batchfit, and {cached[best]:.1f} s with the"
    )
    print(f"cached loss at its best size, {best}: {ours / cached[best]:.2f} times as long.")
    return ours / cached[best] <= TARGETS["cached"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help='the losses to run, or "cached"; all by default')
    names = parser.parse_args().names
    harness.print_machine()
    harness.print_header("loss", "way", "a settled step", f"{UPDATES} updates in all", "weights off by")
    are_met = []
    for loss in (*losses.ADDITIVE, *losses.OTHERS):
        if loss.__name__ in names or not names:
            way, settled, in_all, distance = harness.isolated(side_by_side, loss)
            way = "recomputed" if loss in losses.OTHERS else way  # one that leaves parts later has met no new error
            harness.print_row(loss.__name__, way, f"{settled:.2f}", f"{in_all:.2f}", f"{distance:.0e}")
            are_met.append(settled <= TARGETS[way])
    if "cached" in names or not names:
        are_met.append(beside_the_cached_loss())
    raise SystemExit(not all(are_met))


if __name__ == "__main__":
    main()
