"""Real allocators run out after the search. Each job checks for itself that no row is lost."""

import json

import pytest

from tests.end_to_end.test_real_errors import CAPS
from tests.pages import examples_in
from tests.processes import run_module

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
        ("tensorflow", "fit", "xla", False),
        ("tensorflow", "buckets", "plain", False),
        ("tensorflow", "evaluate", "plain", True),
        ("torch", "fit", "plain", True),
        ("torch", "evaluate", "plain", True),
        ("jax", "fit", "xla", False),
        ("jax", "evaluate", "xla", True),
    ],
)
def test_keras(backend, job, compiler, meets_an_error):
    assert bool(recoveries("keras_recovery_job", job, compiler, KERAS_BACKEND=backend, **CAPS)) == meets_an_error


@pytest.mark.parametrize("job", ["encode", "generate"])
def test_every_text_is_done_where_the_largest_batch_would_not_fit_with_the_long_one(job):
    assert run_module("tests.end_to_end.jobs.text_job", job, **CAPS).stdout.split()[-2:] == ["True", "True"]


def test_the_examples_with_pretrained_models_run():
    namespace = {}
    for example in examples_in("docs/inference.md"):
        exec(example, namespace)
    assert len(namespace["vectors"]) == len(namespace["texts"]) == len(namespace["endings"])
