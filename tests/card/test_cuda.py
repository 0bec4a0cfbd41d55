"""Searches on a simulated card, through the class that serves CUDA, and the runs that follow them."""

import dataclasses
import gc

import pytest
import torch

import batchfit
from batchfit._trial import host_memory
from batchfit.lightning import BatchFit
from tools.rig import loops
from tools.rig.card import meta_as_card
from tools.rig.cuda_allocator import MIB, CudaAllocator
from tools.rig.jobs import CONTEXT, GIB, PINNING_JOBS, SMALL_JOB, Job, text_job
from tools.rig.networks import UNet, llama
from tools.rig.under_lightning import JobModule, trainer_on


def search_on(card, job=SMALL_JOB, **options):
    with meta_as_card(card):
        return loops.search(job, **options)


@pytest.mark.parametrize("job", [*PINNING_JOBS, Job("U-Net", lambda: UNet(21), (3, 128, 128), (128, 128))], ids=str)
def test_an_answer_trains_from_a_cold_start_in_every_usual_loop(job):
    card = job.card()
    size = search_on(card, job).batch_size
    assert card.errors == 0
    assert all(loops.survives(job, size, loop, stops_when_periodic=True) for loop in loops.USUAL_LOOPS)
    assert not loops.survives(job, int(size / 0.8) + 1, loops.names_stay_bound)


@pytest.mark.parametrize(
    "job",
    [
        text_job("Llama", llama, (16, 2048, 8192), 128_256, 256, card_gib=48),
        text_job("Llama", llama, (22, 2048, 5632), 32_000, 256, card_gib=24, neighbour_gib=2, dtype=torch.bfloat16),
        # These two fragment it only in a new process, whose cache is laid out differently from the trial's.
        text_job("Llama", llama, (16, 2048, 8192), 128_256, 512, card_gib=24, dtype=torch.bfloat16),
        text_job("Llama", llama, (12, 768, 2048), 128_256, 512, card_gib=8, dtype=torch.bfloat16),
    ],
    ids=str,
)
def test_an_answer_survives_fragmentation_that_grows_for_several_steps(job):
    size = search_on(job.card(), job).batch_size
    assert loops.survives(job, size, loops.names_stay_bound)


def test_the_answer_gets_no_more_steps_than_asked_for_where_half_of_the_card_is_free():
    result = search_on(SMALL_JOB.card(), max_batch_size=8)
    assert (result.trials[-1].batch_size, result.trials[-1].steps) == (8, 2)


def test_the_confirming_trial_starts_without_optimizer_state_or_cache():
    starts = []
    with meta_as_card(SMALL_JOB.card()) as card:
        model = SMALL_JOB.model()
        optimizer = SMALL_JOB.optimizer(model)

        def step(size):
            starts.append((size, len(optimizer.state), card.reserved - card.allocated))
            next(loops.zero_grad_first(model, optimizer, [SMALL_JOB.batch(size)]))

        result = batchfit.find_max_batch(step, state=[model, optimizer], verbose=False)
    (size, states, cached), (_, states_at_second_step, _), *_ = starts[-result.trials[-1].steps :]
    assert (size, states) == (result.batch_size, 0)
    assert states_at_second_step > 0
    assert cached < 64 * MIB  # what is left of the weights' segments


def test_the_lightning_callback_rescues_a_run():
    callback = BatchFit(verbose=False)
    with meta_as_card(SMALL_JOB.card()) as card:
        trainer = trainer_on("meta", max_epochs=1, limit_train_batches=5, callbacks=[callback])
        trainer.fit(JobModule(SMALL_JOB, batch_size=4096))
    assert (trainer.global_step, callback.result.limited_by, card.errors) == (5, "memory", 0)
    assert not loops.survives(SMALL_JOB, int(callback.result.batch_size / 0.7), loops.as_lightning_does)


def test_the_budget_is_the_card_less_what_others_hold():
    shared = dataclasses.replace(SMALL_JOB, neighbour_gib=3)
    assert search_on(shared.card()).budget_bytes == 5 * GIB - CONTEXT


def test_the_per_process_fraction_binds():
    card = SMALL_JOB.card(fraction=0.5)
    assert (search_on(card).budget_bytes, card.errors) == (4 * GIB, 0)


@pytest.mark.parametrize("mode", ["auto", "power", "binsearch"])
def test_a_driver_that_spills_into_host_memory_is_not_taken_for_a_larger_card(mode):
    result = search_on(SMALL_JOB.card(spills=True), mode=mode, max_batch_size=1024)
    assert (result.limited_by, result.budget_bytes) == ("memory", 8 * GIB - CONTEXT)
    assert loops.survives(SMALL_JOB, result.batch_size, loops.names_stay_bound)


def test_a_card_that_cannot_tell_what_is_free_is_sized_by_its_total():
    class Arc(CudaAllocator):
        def mem_get_info(self, device):
            raise RuntimeError("The device doesn't support querying the available free memory.")

    result = search_on(Arc(8 * GIB, CONTEXT))
    assert result.budget_bytes == 8 * GIB
    assert loops.survives(SMALL_JOB, result.batch_size, loops.names_stay_bound)


def test_the_summary_says_when_the_hosts_memory_binds(monkeypatch):
    monkeypatch.setattr(host_memory, "room", lambda *_: host_memory.Room(300 * MIB, fatal=True))

    def step(size):
        torch.ones(size, MIB, dtype=torch.uint8)  # as decoding a batch would
        return torch.ones(size, 1024, device="meta") * weight

    gc.collect()
    with meta_as_card(CudaAllocator(8 * GIB)):
        weight = torch.ones(1024, device="meta")
        result = batchfit.find_max_batch(step, state=[weight], verbose=False)
    assert 200 < result.batch_size < 300
    assert "the host's memory sets this size, not that of a simulated card" in str(result)
    assert "8 GiB" not in str(result)


def test_the_summary_blames_no_host_when_the_card_binds():
    assert "host" not in str(search_on(SMALL_JOB.card()))
