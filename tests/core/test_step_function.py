"""The call on plain functions. The errors here are stand-ins; tests/end_to_end has real ones."""

import dataclasses
import json
import os
import pickle
import random
import signal
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import batchfit
from batchfit._plan.space import Space
from batchfit._search import throughput
from batchfit._trial import host_memory

MIB = 1 << 20


def limited_to(limit, error="CUDA out of memory"):
    def step(size):
        if size > limit:
            raise RuntimeError(error)

    return step


def find(step, **options):
    return batchfit.find_max_batch(step, **{"state": ()} | options)


def test_limit_5000():
    result = find(limited_to(5000))
    assert 0.88 * 5000 <= result.batch_size <= 4500 < result.max_fit <= 5000
    assert any(trial.batch_size == result.batch_size and trial.fits for trial in result.trials)


def test_max_batch_size_is_reached_in_few_trials():
    result = find(limited_to(5000), max_batch_size=100)
    assert (int(result), result.limited_by) == (100, "max_batch_size")
    assert len(result.trials) <= 3


def test_nothing_fits_is_chained_to_the_frameworks_error():
    with pytest.raises(batchfit.NothingFitsError, match="Not even batch size 1 fits") as raised:
        find(limited_to(0))
    assert "CUDA out of memory" in str(raised.value.__cause__)
    assert pickle.loads(pickle.dumps(raised.value)).report == raised.value.report


def test_a_kernels_index_limit_is_a_ceiling():
    result = find(limited_to(700, "input tensor must fit into 32-bit index math"), tolerance=0)
    assert (result.batch_size, result.limited_by) == (700, "kernel_limit")


def test_an_ambiguous_error_counts_only_if_a_smaller_size_passes():
    assert find(limited_to(100, "CUDNN_STATUS_NOT_SUPPORTED"), tolerance=0).max_fit == 100
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_NOT_SUPPORTED"):
        find(limited_to(0, "CUDNN_STATUS_NOT_SUPPORTED"))


def test_a_shape_error_is_raised_as_it_is_even_inside_the_users_own_oom_handler():
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(RuntimeError, match="shapes differ"):
            find(limited_to(10, "shapes differ"))


def test_a_size_over_the_limit_fails_without_any_error():
    result = find(lambda size: np.ones(size * MIB, np.uint8), memory_limit="200MiB", mode="binsearch")
    assert 170 <= result.batch_size <= 182
    assert [trial.outcome for trial in result.trials if trial.batch_size == 256] == ["over the budget"]


@pytest.mark.parametrize("mode", ["auto", "binsearch", "power"])
def test_the_search_stops_short_of_a_containers_limit(monkeypatch, mode):
    start = host_memory.resident()
    monkeypatch.setattr(host_memory, "cgroup_limits", lambda: [(400 * MIB, host_memory.resident() - start)])
    result = find(lambda size: np.ones(size * MIB, np.uint8), mode=mode)
    assert 250 < result.batch_size <= max(trial.batch_size for trial in result.trials) < 400


def test_leaving_state_out_warns():
    with pytest.warns(batchfit.BatchFitWarning, match="updates that the trials make will stay"):
        batchfit.find_max_batch(limited_to(8))


def test_plain_state_and_generators_are_put_back():
    state = {"steps": 0, "weights": np.zeros(100_000), "losses": [], "rng": np.random.default_rng(0)}
    before = random.getstate(), np.random.get_state()[1].copy()

    def step(size):
        state["steps"] += 1
        state["weights"] += state["rng"].random() + random.random() + np.random.rand()
        state["losses"].append(size)
        state["new"] = True

    find(step, state=[state], max_batch_size=8)
    assert (state["steps"], state["losses"], "new" in state, state["weights"].any()) == (0, [], False, False)
    assert state["rng"].random() == np.random.default_rng(0).random()
    assert random.getstate() == before[0]
    assert (np.random.get_state()[1] == before[1]).all()


def test_a_second_ctrl_c_waits_for_the_restore(monkeypatch):
    first, second = np.zeros(3), np.zeros(3)
    copy = np.copyto

    def step(size):
        first[:] = second[:] = 1
        monkeypatch.setattr(np, "copyto", lambda *pair: (os.kill(os.getpid(), signal.SIGINT), copy(*pair)))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        find(step, state=[first, second])
    assert not first.any()
    assert not second.any()


def test_a_failed_restore_does_not_hide_the_error_that_caused_it():
    weights = np.zeros(3)

    def step(size):
        weights.flags.writeable = False
        raise RuntimeError("an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal memory access") as raised:
        find(step, state=[weights])
    assert "could not put all state back" in raised.value.__notes__[-1]


def test_a_failed_trials_activations_are_freed_before_the_next():
    made = []

    def step(size):
        assert not any(ref() is not None for ref in made)
        activations = np.ones(4)
        made.append(weakref.ref(activations))
        limited_to(20)(size)

    assert not all(trial.fits for trial in find(step).trials)


def test_effective_batch_64_at_a_limit_of_20():
    result = find(limited_to(20), effective_batch_size=64, base_batch_size=64, lr_scaling="linear")
    assert (result.batch_size, result.accumulation_steps, result.lr_factor) == (16, 4, 1)
    assert result.notes == ()


def test_an_effective_batch_that_divides_badly_names_neighbours():
    with pytest.warns(batchfit.BatchFitWarning, match="67 divides badly.*effective_batch_size=64 or 68"):
        result = find(limited_to(20), effective_batch_size=67)
    assert result.effective_batch_size == 67


def test_the_data_caps_the_size_and_few_updates_are_pointed_out():
    result = find(limited_to(5000), data=(np.zeros((300, 2)), np.zeros(300)))
    assert (result.batch_size, result.limited_by, result.steps_per_epoch) == (300, "dataset", 1)
    assert "this leaves 1 update per epoch" in str(result)


def test_throughput_leaves_compilation_out():
    compiled = set()

    def step(size):
        time.sleep(0.004 * max(1, size / 64) + 0.05 * (size not in compiled))
        compiled.add(size)

    result = find(step, objective="throughput", max_batch_size=1024)
    assert result.limited_by == "throughput"
    assert 64 <= result.batch_size <= 128
    assert result.batch_size in dict(result.throughput)


@pytest.mark.parametrize("seed", range(20))
def test_throughput_is_stable_when_a_third_of_the_steps_are_disturbed(seed):
    rng = random.Random(seed)

    def seconds(sizes):
        return [max(size, 64) * (rng.uniform(1.2, 4) if rng.random() < 0.33 else 1) for size in sizes]

    assert throughput.smallest_fast_size(seconds, Space(), 4096)[0] == 64


@pytest.mark.parametrize("seed", range(20))
def test_throughput_is_stable_when_a_few_steps_have_the_machine_to_themselves(seed):
    rng = random.Random(seed)

    def seconds(sizes):
        return [max(size, 64) * (0.8e-5 if rng.random() < 0.05 else 1e-5) for size in sizes]

    assert throughput.smallest_fast_size(seconds, Space(), 4096)[0] == 64


def test_a_result_is_immutable_and_survives_pickle_and_json():
    result = find(limited_to(50))
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.batch_size = 1
    assert pickle.loads(pickle.dumps(result)) == result
    assert batchfit.Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result
    with pytest.raises(batchfit.BatchFitError, match="format version 99"):
        batchfit.Result.from_dict(result.to_dict() | {"format_version": 99})


def test_a_result_stored_in_format_1_opens_whole():
    stored = json.loads((Path(__file__).parent / "result_format_1.json").read_text())
    opened = batchfit.Result.from_dict(stored).to_dict()
    assert all(opened[name] == value for name, value in stored.items() if name != "format_version")


def test_a_limit_that_collapses_during_the_search_is_pointed_out():
    room = [100]

    def step(size):
        if size > room[0]:
            room[0] = 10
            raise MemoryError

    with pytest.warns(batchfit.BatchFitWarning, match="ran at first, and later much smaller ones failed"):
        assert find(step, mode="binsearch").batch_size <= 10
