import inspect

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import batchfit


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Sequential(
            nnx.Linear(4, 512, rngs=rngs), nnx.BatchNorm(512, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        )

    def __call__(self, x):
        return self.layers(x)


def job(transformation):
    optimizer = nnx.Optimizer(model := Model(), transformation, wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer, x):
        gradients = nnx.grad(lambda model: (model(x) ** 2).mean())(model)
        if "model" in inspect.signature(optimizer.update).parameters:
            optimizer.update(model, gradients)
        else:  # the oldest flax's optimizer holds its model
            optimizer.update(gradients)

    return lambda size: update(model, optimizer, np.arange(4.0 * size).reshape(size, 4)), model, optimizer


def test_a_model_and_its_optimizer_are_sized_and_put_back():
    (step, *state), (plain_step, *plain_state) = job(optax.adam(0.01)), job(optax.adam(0.01))
    result = batchfit.find_max_batch(step, state=state, max_batch_size=64, base_batch_size=16)
    step(8), plain_step(8)
    for found, expected in zip(*(jax.tree.leaves(nnx.state(each)) for each in (state, plain_state)), strict=True):
        assert (found == expected).all()
    assert (result.batch_size, result.lr_factor) == (64, 2)


@pytest.mark.parametrize(
    ("transformation", "factor"),
    [
        (optax.sgd(0.1, momentum=0.9), 4),
        (optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(0, 0.01, 100))), 2),
        (optax.chain(optax.clip(0.01), optax.sgd(0.1)), 4),
        (optax.chain(optax.clip_by_global_norm(0.001), optax.adam(0.1)), 2),
        (optax.lion(0.01), 2),
        (optax.rmsprop(0.01), 2),
        (optax.MultiSteps(optax.sgd(0.1), 4), 4),
        (optax.adagrad(0.1), 1),
    ],
)
@pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
def test_the_factor_is_the_number_to_multiply_an_optax_rate_by(transformation, factor):
    options = {"state": (), "optimizer": transformation, "max_batch_size": 64, "base_batch_size": 16}
    result = batchfit.find_max_batch(lambda size: jax.numpy.ones(size), **options)
    assert result.lr_factor == factor
    with pytest.raises(batchfit.InputError, match=f"rate times {factor}"):
        batchfit.scale_learning_rate(transformation, result)


def test_the_summary_says_what_to_pass_for_an_optimizer_that_follows_no_rule():
    options = {"state": (), "optimizer": optax.set_to_zero(), "max_batch_size": 64, "base_batch_size": 16}
    result = batchfit.find_max_batch(lambda size: jax.numpy.ones(size), **options)
    assert 'pass lr_scaling="linear" or "sqrt"' in str(result)


def test_explain_knows_the_weights():
    step, *state = job(optax.sgd(0.1))
    assert batchfit.explain(step, batch_size=64, state=state).weights_bytes == pytest.approx(4 * 512 * 9, rel=0.01)
