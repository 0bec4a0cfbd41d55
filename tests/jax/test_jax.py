import collections
import functools

import jax
import jax.numpy as jnp
import pytest

import batchfit

Moments = collections.namedtuple("Moments", "count mean")


@functools.partial(jax.jit, donate_argnums=(0, 1))
def update(weights, moments, x):
    gradient = jax.grad(lambda each: jnp.tanh(jnp.tanh(x @ each["w"]) @ each["w"].T).sum())(weights)["w"]
    return {"w": weights["w"] - gradient}, Moments(moments.count + 1, moments.mean + gradient)


def test_donated_state_in_a_dict_is_put_back():
    state = {
        "weights": {"w": jnp.ones((8, 4096)) / 999},
        "moments": Moments(0, jnp.zeros((8, 4096))),
        "key": jax.random.key(0),
    }

    def step(size):
        state["key"], key = jax.random.split(state["key"])
        state["weights"], state["moments"] = update(
            state["weights"], state["moments"], jax.random.normal(key, (size, 8))
        )

    result = batchfit.find_max_batch(step, state=[state], memory_limit="64MiB")
    assert 50 << 20 < max(trial.peak_bytes for trial in result.trials if trial.fits) <= 64 << 20
    assert (state["weights"]["w"] == jnp.ones(()) / 999).all()
    assert (state["moments"].count, state["moments"].mean.any(), state["key"]) == (0, False, jax.random.key(0))


def test_variables_that_the_step_rebinds_are_put_back():
    weights, moments = {"w": jnp.ones((8, 8)) / 8}, Moments(0, jnp.zeros((8, 8)))

    def step(size):
        nonlocal weights, moments
        weights, moments = update(weights, moments, jnp.ones((size, 8)))

    batchfit.find_max_batch(step, state=[weights, moments], max_batch_size=16)
    assert (weights["w"] == 1 / 8).all()
    assert (moments.count, moments.mean.any()) == (0, False)


def test_explain_names_the_line_of_a_square_tensor():
    @jax.jit
    def loss(weight, x):
        return jnp.sort((x @ weight) - x[:, 0]).sum()

    weight = jnp.ones((4, 1))
    report = batchfit.explain(lambda size: loss(weight, jnp.ones((size, 4))), state=[weight], batch_size=9000)
    (finding,) = report.findings
    assert finding.kind == "quadratic"
    assert "[9000, 9000]" in finding.message
    assert "test_jax.py:" in finding.message
    assert report.weights_bytes is None
    assert "are not known" in str(report)


def test_explain_says_the_same_after_a_search_of_the_same_step():
    def report_on(searched):
        compiled = jax.jit(lambda weights, x: jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w.T).sum())(weights))
        weights, given = jnp.ones((8, 4096)), {"state": (), "memory_limit": "64MiB"}

        def step(size):
            return compiled(weights, jnp.ones((size, 8)))

        if searched:
            batchfit.find_max_batch(step, verbose=False, **given)
        return batchfit.explain(step, batch_size=4096, **given)

    alone, after = report_on(False), report_on(True)
    assert not after.findings
    assert after.peak_bytes == pytest.approx(alone.peak_bytes, rel=0.02)
    assert after.peak_bytes > after.budget_bytes
