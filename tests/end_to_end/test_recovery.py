"""Real allocators run out after the search. Each job checks for itself that no row is lost."""

import json

import pytest

from tests.end_to_end.test_real_errors import CAPS
from tools.pages import examples_in
from tools.processes import run_module
from tools.rig import tensorflow_pool

LIGHTNING_JOBS = ["thaw", "penalty", "product", "neighbour", "buckets", "evaluate", "leak"]


def recoveries(script, *arguments, **environment):
    printed = run_module(f"tests.end_to_end.jobs.{script}", *arguments, **environment).stdout
    return json.loads(printed.rpartition("RESULT")[2])["recoveries"]


def assert_survives(job, device):
    # Ready-made batches are split from the start, so they meet no error.
    assert bool(recoveries("recovery_job", job, device, **CAPS if device == "cpu" else {})) == (job != "buckets")


def assert_every_loss_is_exact(trainer, device, *names):
    environment = CAPS if device == "cpu" else {"CUDA_VISIBLE_DEVICES": "0"}
    printed = run_module("tests.end_to_end.jobs.losses_job", trainer, device, *names, **environment).stdout
    distances = json.loads(printed.rpartition("RESULT")[2])
    assert {name: distance for name, distance in distances.items() if not distance < 1e-9} == {} != distances


@pytest.mark.parametrize("trainer", ["Guard", "Lightning", "Trainer"])
def test_losses_make_their_own_update_under_a_real_cap(trainer):
    assert_every_loss_is_exact(trainer, "cpu", "masked_mean", "in_batch_negatives", "batch_norm")


@pytest.mark.parametrize("job", LIGHTNING_JOBS)
def test_lightning_and_the_guard(job):
    assert_survives(job, "cpu")


@pytest.mark.parametrize(
    ("backend", "job", "compiler", "meets_an_error"),
    [
        ("tensorflow", "fit", "plain", True),
        ("tensorflow", "buckets", "plain", False),
        ("tensorflow", "evaluate", "plain", True),
        ("torch", "fit", "plain", True),
        ("torch", "evaluate", "plain", True),
        ("jax", "evaluate", "xla", True),
    ],
)
def test_keras(backend, job, compiler, meets_an_error):
    assert bool(recoveries("keras_recovery_job", job, compiler, KERAS_BACKEND=backend, **CAPS)) == meets_an_error


def keras_facts(backend, compiler, device, *jobs):
    environment = CAPS | tensorflow_pool.settings(1024) if device == "cpu" else {}
    job = run_module(
        "tests.end_to_end.jobs.keras_exact_job", compiler, device, *jobs, KERAS_BACKEND=backend, **environment
    )
    return json.loads(job.stdout.rpartition("RESULT")[2])


@pytest.mark.parametrize(("backend", "compiler"), [("tensorflow", "plain"), ("jax", "xla"), ("torch", "plain")])
def test_a_u_net_that_crashes_as_written_ends_with_the_uncapped_weights(backend, compiler):
    facts = keras_facts(backend, compiler, "cpu", "u_net")["u_net"]
    assert facts["recomputed"]
    if backend == "jax" and not facts["crashes as written"]:
        pytest.xfail("one step fits this cap, and no two happened to overlap")
    assert facts["crashes as written"]


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_a_neighbour_ends_no_run_under_xla(backend):
    assert keras_facts(backend, "xla", "cpu", "neighbour") == {"neighbour": {"first error": 2}}


def test_outputs_that_do_not_fit_the_pool_are_joined_on_the_host_and_a_failed_trial_frees_no_weight_twice():
    facts = keras_facts("tensorflow", "xla", "cpu", "wide_outputs", "heavy_batch")
    assert facts == {"wide_outputs": {"rows": 1280}, "heavy_batch": {"errors": 1}}


def test_outputs_that_do_not_fit_the_host_are_named():
    note = keras_facts("torch", "plain", "cpu", "wide_outputs")["wide_outputs"]["note"]
    assert "predict keeps the outputs of all batches, 160 MiB" in note
    assert "map_batches" in note


@pytest.mark.parametrize("job", ["encode", "generate"])
def test_every_text_is_done_where_the_largest_batch_would_not_fit_with_the_long_one(job):
    assert run_module("tests.end_to_end.jobs.text_job", job, **CAPS).stdout.split()[-2:] == ["True", "True"]


def test_the_example_with_a_pretrained_model_runs():
    namespace = {}
    for example in examples_in("docs/inference.md"):
        exec(example, namespace)
    assert len(namespace["vectors"]) == len(namespace["texts"])
