"""Keras on a real CUDA card, on each backend that is installed."""

import importlib.util

import pytest

from tests.end_to_end.test_real_errors import run


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_a_fit_that_would_crash(backend):
    for package in ("keras", backend):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    assert "CPU" not in run("keras_job", "fit", "auto", "cuda", KERAS_BACKEND=backend)["device"]
