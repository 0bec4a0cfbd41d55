import pytest
import torch

import batchfit
from tests.trainer import models


def make(layers=1, **arguments):
    return models.trainer(
        models.causal(intermediate_size=1024, num_hidden_layers=layers), models.arguments(**arguments)
    )


def test_checkpointing_is_counted_and_left_off():
    plain, checkpointed = (make(layers=4, gradient_checkpointing=is_on) for is_on in (False, True))
    assert batchfit.explain(checkpointed).peak_bytes < 0.6 * batchfit.explain(plain).peak_bytes
    assert not checkpointed.model.is_gradient_checkpointing
    assert not checkpointed.model.get_input_embeddings()._forward_hooks


def test_the_calls_take_a_trainer_and_change_nothing():
    (plain := make()).train()
    asked, state = make(), torch.get_rng_state()
    result = batchfit.find_max_batch(asked, memory_limit="4MiB")
    report = batchfit.explain(asked)
    assert (result.limited_by, 1 < result.batch_size < 48) == ("memory", True)
    assert result.learning_rate == pytest.approx(0.1 * result.batch_size / 48)
    assert (report.batch_size, report.peak_bytes > 4 << 20) == (48, True)
    assert (asked.optimizer, asked.args.per_device_train_batch_size) == (None, 48)
    assert torch.equal(state, torch.get_rng_state())
    asked.train()
    models.assert_same_weights(asked, plain, atol=0)


def test_keeping_the_effective_batch_gives_the_two_arguments():
    result = batchfit.find_max_batch(make(), memory_limit="4MiB", effective_batch_size="keep")
    assert (result.batch_size * result.accumulation_steps, result.accumulation_steps > 1) == (48, True)


@pytest.mark.parametrize(
    ("in_use", "remedy"),
    [
        ({"gradient_checkpointing": True}, "activation checkpointing"),
        ({"bf16": True}, "16-bit precision"),
        ({"accumulation": 2}, "gradient accumulation"),
        ({"optim": "adafactor"}, "a lighter optimizer"),
    ],
)
def test_advice_names_no_remedy_that_is_in_use(in_use, remedy):
    def advice(**arguments):
        report = batchfit.explain(make(**{"optim": "adamw_torch"} | arguments), memory_limit="4MiB")
        return next(note for note in report.notes if "does not fit" in note)

    assert remedy in advice()
    assert remedy not in advice(**in_use)
