import json
from pathlib import Path

import pytest
import torch
import transformers

import batchfit
from batchfit.transformers import attach
from tests.trainer.models import Gate, arguments, assert_same_weights, causal, logged, texts, trainer

GROWN = {"effective_batch_size": 16, "warmup_steps": 0, "verbose": False}


def test_a_larger_batch_gets_the_run_that_would_have_been_typed():
    (typed := trainer(causal(), arguments(16, learning_rate=0.04, warmup_steps=2), texts(128))).train()
    finder = attach(ours := trainer(causal(), arguments(4, learning_rate=0.01, warmup_steps=8), texts(128)), **GROWN)
    ours.train()
    assert logged(ours, "learning_rate") == pytest.approx(logged(typed, "learning_rate"))
    assert_same_weights(ours, typed)
    assert finder.result.learning_rate == pytest.approx(0.04)


def test_a_smaller_batch_gets_a_lower_rate_on_the_same_curve():
    (typed := trainer(causal(), arguments(4, learning_rate=0.01, warmup_steps=8), texts(128))).train()
    ours = trainer(causal(), arguments(16, learning_rate=0.04, warmup_steps=2), texts(128))
    attach(ours, effective_batch_size=4)
    ours.train()
    # logging_steps keeps its share of the run, and the rate moves once for each of the user's own updates.
    assert ours.state.global_step == typed.state.global_step
    assert logged(ours, "learning_rate") == pytest.approx(logged(typed, "learning_rate")[::4])


def test_a_scheduler_of_the_users_own_keeps_its_curve():
    def make(size, rate, steps):
        optimizer = torch.optim.SGD((model := causal()).parameters(), rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return trainer(model, arguments(size), texts(128), optimizers=(optimizer, schedule))

    (typed := make(16, 0.04, 16)).train()
    attach(ours := make(4, 0.01, 64), **GROWN)
    ours.train()
    assert logged(ours, "learning_rate") == pytest.approx(logged(typed, "learning_rate"))


def test_an_objective_grows_the_batch_warms_up_and_keeps_the_intervals():
    class Watching(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))

    args = arguments(4, lr_scheduler_type="constant", learning_rate=0.01, eval_strategy="steps", eval_steps=32)
    optimizer, rates = torch.optim.SGD((model := causal()).parameters(), 0.01), []
    ours = trainer(model, args, texts(128), optimizers=(optimizer, None), eval_dataset=texts(8))
    finder = attach(ours, objective="memory", max_batch_size=16, min_steps_per_epoch=1, warmup_steps=3)
    ours.add_callback(Watching())
    ours.train()
    assert rates[:5] == pytest.approx([0.01, 0.02, 0.03, 0.04, 0.04])
    assert (finder.result.batch_size, len(logged(ours, "eval_loss")), args.eval_steps) == (16, 2, 32)


def test_a_second_train_starts_from_the_users_recipe():
    finder = attach(ours := trainer(causal(), arguments(4, learning_rate=0.01), texts(128)), **GROWN)
    rates = [ours.train() and logged(ours, "learning_rate") for _ in range(2)]
    assert rates[0] == pytest.approx(rates[1])
    assert finder.result.lr_factor == 4


def run(rows=None, checkpoint=None, size=24, **options):
    """Without `rows` batchfit is not there."""
    made = trainer(
        causal(),
        arguments(
            size, save_strategy="steps", save_steps=3, optim="adamw_torch", learning_rate=1e-3, adam_epsilon=1e-3
        ),
    )
    if rows:
        Gate(made.model, rows)
        made.finder = attach(made, **options)
    made.train(checkpoint)
    return made


@pytest.mark.parametrize(("before", "after"), [(14, 14), (14, 7), (None, 14), (14, None)])
def test_a_run_resumes_at_its_place_with_or_without_batchfit(before, after):
    whole = run(before)
    assert Path("run/checkpoint-3/batchfit.json").exists() == bool(before)
    assert_same_weights(run(after, "run/checkpoint-3"), whole)


def test_a_model_that_a_callback_saves_gets_no_record():
    class Saving(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            made.save_model("best", False)

    attach(made := trainer(causal(), callbacks=[Saving()]))
    made.train()
    assert Path("best/config.json").exists()
    assert not Path("best/batchfit.json").exists()


def test_a_grown_run_resumes_on_a_smaller_card():
    whole = run(99, size=4, effective_batch_size=16, warmup_steps=6)
    resumed = run(9, "run/checkpoint-4", size=4, effective_batch_size=16, warmup_steps=6)
    assert_same_weights(resumed, whole)
    assert (resumed.finder.result.batch_size, resumed.finder.result.accumulation_steps) == (8, 2)


@pytest.mark.parametrize(("change", "message"), [({"format_version": 2}, "Upgrade"), ({"batch_size": -4}, "damaged")])
def test_the_record_is_checked(change, message):
    run(14)
    record = json.loads((path := Path("run/checkpoint-3/batchfit.json")).read_text())
    assert record["format_version"] == 1
    path.write_text(json.dumps(record | change))
    with pytest.raises(batchfit.InputError, match=message):
        run(14, "run/checkpoint-3")


def test_the_delay_of_evaluation_keeps_its_share_of_the_run():
    args = arguments(4, eval_strategy="steps", eval_steps=8, eval_delay=20)
    attach(ours := trainer(causal(), args, texts(128), eval_dataset=texts(8)), **GROWN)
    ours.train()
    assert (len(logged(ours, "eval_loss")), args.eval_delay) == (6, 20)
