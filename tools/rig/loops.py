"""The ways in which people write a training loop. Each is a generator that pauses after every step."""

import bisect
import itertools

import torch

import batchfit
from tools.rig.card import meta_as_card
from tools.rig.jobs import loss_of

STEPS = 20


def names_stay_bound(model, optimizer, batches):
    for inputs, targets in batches:
        logits = model(inputs)
        loss = loss_of(logits, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def zero_grad_first(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = loss_of(model(inputs), targets)
        loss.backward()
        optimizer.step()
        yield


def zero_grad_last(model, optimizer, batches):
    for inputs, targets in batches:
        loss = loss_of(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def as_lightning_does(model, optimizer, batches):
    for inputs, targets in batches:
        loss = loss_of(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


USUAL_LOOPS = (names_stay_bound, zero_grad_first, zero_grad_last)


def steps_from_cold(job, size, loop, device="meta"):
    """`STEPS` steps of a new model and optimizer."""
    model = job.model(device)
    return loop(model, job.optimizer(model), (job.batch(size, device) for _ in range(STEPS)))


def survives(job, size, loop, card=None, stops_when_periodic=False):
    """Whether the job trains on a card that nothing has used. Skipping steps that only repeat changes no answer."""
    layouts = []
    with meta_as_card(card or job.card()) as allocator:
        try:
            for _ in steps_from_cold(job, size, loop):
                if stops_when_periodic:
                    if allocator.layout() in layouts:
                        break
                    layouts.append(allocator.layout())
        except torch.OutOfMemoryError:
            return False
    return True


def search(job, device="meta", **options):
    model = job.model(device)
    return batchfit.find_max_batch(
        model, sample=job.batch(2, "cpu"), optimizer=job.optimizer(model), loss_fn=loss_of, verbose=False, **options
    )


def true_limit(job):
    """The largest size that survives every usual loop, to 1%. batchfit has no part in finding it.

    Fragmentation can fail a size and spare a larger one, so sizes are tried downwards from where the tensors alone
    would fill the card.
    """
    size = bisect.bisect_left(range(1, 1 << 14), True, key=lambda size: not _tensors_fit(job, size))
    while size and not all(survives(job, size, loop, stops_when_periodic=True) for loop in USUAL_LOOPS):
        size -= max(1, size // 100)
    return size


def _tensors_fit(job, size):
    with meta_as_card(job.card(spills=True)) as card:
        list(itertools.islice(steps_from_cold(job, size, zero_grad_first), 2))
    return card.peak_allocated + card.held_by_others <= card.total
