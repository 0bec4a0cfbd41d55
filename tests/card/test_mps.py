"""Searches on a simulated Mac, through the class that serves MPS."""

import pytest
import torch

import batchfit
from batchfit._trial import host_memory
from tools.rig import loops
from tools.rig.card import meta_as_card
from tools.rig.jobs import GIB, Job, text_job
from tools.rig.mps_allocator import MpsAllocator
from tools.rig.networks import bert, resnet50

RECOMMENDED = int(10.6 * GIB)  # of a Mac with 16 GiB
JOBS = [Job("ResNet-50", resnet50, (3, side, side), (), uses_sgd=True) for side in (64, 224)]
JOBS += [text_job("BERT", bert, (4, 256), 4000, 128)]


def mac_with(monkeypatch, free, recommended=RECOMMENDED):
    """Its heaps come out of the host's memory."""
    mac = MpsAllocator(recommended)
    monkeypatch.setattr(host_memory, "room", lambda *_: host_memory.Room(max(1, free - mac.reserved), fatal=True))
    return mac


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_no_trial_goes_past_the_recommended_size(job, monkeypatch):
    with meta_as_card(mac_with(monkeypatch, free=64 * GIB)) as mac:
        result = loops.search(job)
    assert 0.6 * RECOMMENDED < mac.peak_reserved <= RECOMMENDED
    assert loops.survives(job, result.batch_size, loops.names_stay_bound, run := MpsAllocator(RECOMMENDED))
    assert run.peak_reserved <= RECOMMENDED


def test_other_programs_keep_their_memory(monkeypatch):
    with meta_as_card(mac_with(monkeypatch, free=6 * GIB)) as mac:
        loops.search(JOBS[1])
    assert 3 * GIB < mac.peak_reserved <= 6 * GIB


def test_no_tensor_grows_to_the_size_that_aborts_the_process(monkeypatch):
    with meta_as_card(mac_with(monkeypatch, free=128 * GIB, recommended=96 * GIB)):
        weight = torch.ones(1 << 18, device="meta")  # 1 MiB for each row
        result = batchfit.find_max_batch(lambda size: weight.expand(size, -1) * 2, state=[weight], verbose=False)
    assert 3400 < result.batch_size <= 4096
    assert "one tensor would pass 4 GiB" in str(result)
