"""Each job meets a real allocator, gets an answer and trains at it. The GPU tests run some of them on a card.

With the default options batchfit sees the cap and stays under it. It meets the allocator's errors at a cliff that no
forecast shows, and in `power` mode.
"""

import json

import pytest

from tools.processes import run_module
from tools.rig import tensorflow_pool
from tools.rig.capping import CLIFF

CAPS = {"MALLOC_MMAP_THRESHOLD_": "65536", "CUDA_VISIBLE_DEVICES": "", **tensorflow_pool.settings(256)}


def run(script, job, way, device="cpu", **environment):
    printed = run_module(
        f"tests.end_to_end.jobs.{script}", job, device, way, **(CAPS if device == "cpu" else {}), **environment
    )
    print(printed.stdout)
    facts = json.loads(printed.stdout.rpartition("RESULT")[2])
    assert facts["limited_by"] == "memory"
    assert facts["trained"]
    assert way == "power" or not facts.get("wasteful")
    return facts


@pytest.mark.parametrize("job", ["float16", "compiled", "callback", "tuner"])
def test_torch(job):
    assert run("torch_job", job, "auto")["errors"] == 0


def test_a_language_model_is_sized_without_an_error():
    errors = run("torch_job", "distilgpt2", "auto")["errors"]
    if errors == 1:  # not a mark, which would also hide a run that does not train
        pytest.xfail("the logits that a loop keeps are not in the forecast")
    assert errors == 0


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
    errors = run("keras_job", job, "auto", KERAS_BACKEND=backend)["errors"]
    if (backend, job) == ("tensorflow", "fit") and errors in (1, 2):
        pytest.xfail("the target is no error, but the op order varies, and two searches in five overshoot")
    assert errors == 0


@pytest.mark.parametrize(
    ("script", "job", "backend"),
    [
        *(("torch_job", job, "") for job in ("cnn", "float16", "callback", "tuner")),
        *(("keras_job", "fit", backend) for backend in ("tensorflow", "torch")),
    ],
)
def test_the_defaults_find_a_cliff_by_its_errors(script, job, backend):
    facts = run(script, job, "cliff", KERAS_BACKEND=backend)
    assert facts["errors"]
    if backend == "tensorflow" and facts["size"] == int(0.8 * CLIFF):
        pytest.xfail("TensorFlow's boundary is located only to 11%, so some runs end a fraction of a row short")
    assert 0.8 * CLIFF <= facts["size"] <= 0.9 * CLIFF


@pytest.mark.parametrize(
    ("script", "job", "backend"),
    [
        ("torch_job", "compiled", ""),
        *(("keras_job", job, "tensorflow") for job in ("xla", "gradient_tape")),
        *(("keras_job", job, "jax") for job in ("fit", "jax_step")),
    ],
)
def test_power_mode_outlives_the_errors_of_compilers_and_tapes(script, job, backend):
    assert run(script, job, "power", KERAS_BACKEND=backend)["errors"]


@pytest.mark.parametrize("job", ["cnn", "variable"])
def test_a_known_budget_is_reached_in_five_sizes_without_any_error(job):
    facts = run("torch_job", job, "auto")
    assert (facts["errors"], facts["trials"] <= 5) == (0, True)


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
        "18",
        "36",
    ]


def test_a_batch_that_is_cut_by_length_outlives_an_error():
    assert "sorted by length" in run_module("tests.end_to_end.jobs.lengths_job", "cpu", **CAPS).stdout
