"""Each job meets a real allocator, gets an answer and trains at it. The GPU tests run some of them on a card.

`auto` sees the cap and stays under it, so the jobs that must meet an error use `power`.
"""

import json

import pytest

from tests.processes import run_module
from tests.rig import tensorflow_pool

CAPS = {"MALLOC_MMAP_THRESHOLD_": "65536", "CUDA_VISIBLE_DEVICES": "", **tensorflow_pool.settings(256)}


def run(script, job, mode, device="cpu", **environment):
    printed = run_module(
        f"tests.end_to_end.jobs.{script}", job, device, mode, **(CAPS if device == "cpu" else {}), **environment
    )
    print(printed.stdout)
    facts = json.loads(printed.stdout.rpartition("RESULT")[2])
    assert facts["limited_by"] == "memory"
    assert facts["trained"]
    assert mode == "power" or not facts.get("wasteful")
    return facts


@pytest.mark.parametrize("job", ["cnn", "float16", "compiled", "distilgpt2", "callback", "tuner"])
def test_torch(job):
    assert run("torch_job", job, "power")["errors"]


@pytest.mark.parametrize(
    ("backend", "job"),
    [
        *(("tensorflow", job) for job in ("call", "fit", "xla", "gradient_tape")),
        ("torch", "fit"),
        ("jax", "fit"),
        ("jax", "jax_step"),
    ],
)
def test_keras_tensorflow_and_jax(backend, job):
    assert run("keras_job", job, "power", KERAS_BACKEND=backend)["errors"]


@pytest.mark.parametrize("job", ["cnn", "variable"])
def test_a_known_budget_is_reached_in_six_sizes_without_any_error(job):
    facts = run("torch_job", job, "auto")
    assert (facts["errors"], facts["trials"] <= 6) == (0, True)


def test_the_instruments_do_not_abort_a_process_under_a_cap():
    printed = run_module("tests.end_to_end.jobs.torch_job", "many_ops", "cpu", "auto", **CAPS).stdout
    facts = json.loads(printed.rpartition("RESULT")[2])
    assert (facts["limited_by"], facts["trained"]) == ("memory", 2)


@pytest.mark.xfail(strict=True, reason="the saved copy and the records take about half of so small a cap")
def test_a_model_of_many_ops_gets_its_true_size_under_a_small_cap():
    assert run("torch_job", "many_ops", "auto")["size"] > 500


@pytest.mark.parametrize("job", ["records", "tuner"])
def test_keras_fits_that_would_crash(job):
    assert run("keras_job", job, "auto", KERAS_BACKEND="tensorflow")["size"] > 16


@pytest.mark.parametrize("job", ["optimizer_state", "validation_arrays", "training_arrays"])
def test_room_is_left_for_what_fit_puts_in_the_pool_after_the_search(job):
    printed = run_module("tests.end_to_end.jobs.crowded_pool_job", job, KERAS_BACKEND="tensorflow", **CAPS).stdout
    limited_by, size = printed.split()[-2:]
    assert (limited_by, int(size) > 500) == ("memory", True)


def test_mirrored_strategy_searches_per_replica():
    assert run_module("tests.end_to_end.jobs.mirrored_job", KERAS_BACKEND="tensorflow").stdout.split()[-2:] == [
        "20",
        "40",
    ]
