"""Keras on a real CUDA card, on each backend that is installed."""

import importlib.util

import pytest

from tests.end_to_end.test_real_errors import run
from tests.end_to_end.test_recovery import keras_facts


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_a_fit_that_would_crash(backend):
    for package in ("keras", backend):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    assert "CPU" not in run("keras_job", "fit", "auto", "cuda", KERAS_BACKEND=backend)["device"]


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "compiler"), [("torch", "plain"), ("jax", "xla")])
def test_a_u_net_and_a_run_with_a_neighbour_end_with_the_uncapped_weights(backend, compiler):
    for package in ("keras", backend):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    facts = keras_facts(backend, compiler, "cuda", "u_net", "neighbour")
    assert facts == {"u_net": {"crashes as written": True, "recomputed": True}, "neighbour": {"first error": 2}}
