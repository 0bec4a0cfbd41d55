"""Collators and losses for which other batches, or parts of a batch, would make another update."""

import datasets
import pytest
import torch
import transformers
import trl

import batchfit
from batchfit.transformers import attach
from tests.trainer.models import (
    Gate,
    arguments,
    assert_same_weights,
    bert,
    both_ways,
    causal,
    sizes,
    texts,
    tokenizer,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")


def preferences(size=16):
    prompts, chosen, rejected = (
        [" " + " ".join(map(str, row["input_ids"])) for row in texts(96)[start::3]] for start in range(3)
    )
    rows = datasets.Dataset.from_dict({"prompt": prompts, "chosen": chosen, "rejected": rejected})
    args = arguments(size, kind=trl.DPOConfig, bf16=False)
    return trl.DPOTrainer(
        causal(), causal(), args=args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer()
    )


def test_pairs_are_regrouped_as_pairs():
    assert sizes(both_ways(preferences, rows=10)) == (4, 4)


def test_a_batch_of_pairs_is_never_cut():
    class Squeeze(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            gate.rows = gate.eval_rows = 5

    (plain := preferences(8)).train()
    gate = Gate((made := preferences(8)).model)
    made.add_callback(Squeeze())
    finder = attach(made)
    made.train()
    assert_same_weights(made, plain)
    assert finder.recoveries[0].way == "recomputed"
    with pytest.raises(torch.OutOfMemoryError, match=r"each example has several rows.*split_batch"):
        made.evaluate()


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("side", "found"), [("left", (1, 16)), ("right", (16, 1))])
def test_padding_that_the_model_sees_keeps_the_batches(side, found, is_stream):
    def make():
        (words := tokenizer()).padding_side = side
        rows = datasets.Dataset.from_list(texts(48)).remove_columns("labels")
        made = trainer(causal(), arguments(1, 16, max_steps=3), rows.to_iterable_dataset() if is_stream else rows)
        made.data_collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
        return made

    assert sizes(both_ways(make, rows=99)) == found


def test_masks_that_are_drawn_at_random_do_not_hold_the_size():
    def mask(rows):
        batch = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)(rows)
        return {**batch, "labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.3, -100)}

    made = trainer(causal(), arguments(4, 4), [{"input_ids": row["input_ids"]} for row in texts(48)])
    made.data_collator, finder = mask, attach(made)
    made.train()
    assert sizes(finder) == (16, 1)


@pytest.mark.parametrize(
    ("own", "rows", "found"), [((8, 4), 99, (32, 1)), ((5, 4), 14, (10, 2)), ((4, 6), 14, (12, 2))]
)
@pytest.mark.parametrize("is_divided", [False, True])
def test_rows_of_the_own_short_last_batch_count_for_more(own, rows, found, is_divided):
    class OwnMean(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    def make():
        made = trainer(bert(), arguments(*own), texts(106, label=lambda tokens: tokens[0] % 2), OwnMean)
        made.model_accepts_loss_kwargs = not is_divided
        return made

    assert sizes(both_ways(make, rows)) == found


def with_loss(change):
    class Changed(transformers.Trainer):
        def compute_loss(self, model, inputs, **arguments):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **arguments)
            return change(self, loss, outputs.logits)

    return lambda *recipe: trainer(causal(), arguments(*recipe), texts(48), Changed)


def test_a_loss_may_read_how_far_the_run_has_come():
    make = with_loss(lambda own, loss, _: loss * (1 - own.state.global_step / own.state.max_steps + own.state.epoch))
    assert sizes(both_ways(lambda: make(48), rows=14)) == (12, 4)


def test_a_term_that_compares_rows_and_fades_in_keeps_the_batches():
    def change(own, loss, logits):
        return loss + min(1, own.state.global_step / 2) * (logits[:, 0] @ logits[:, 1].T).logsumexp(1).mean()

    assert sizes(both_ways(lambda: with_loss(change)(2, 8), rows=99)) == (2, 8)


def test_a_step_that_cannot_be_tried_keeps_its_sizes_and_is_still_rescued():
    make = with_loss(lambda own, loss, _: loss * 10 * own.lr_scheduler.get_last_lr()[0])
    (plain := make(16)).train()
    Gate((ours := make(16)).model, 9)
    finder = attach(ours, verbose=False)
    with pytest.warns(batchfit.BatchFitWarning, match=r"could not try this step.*AttributeError.*as you wrote it"):
        ours.train()
    assert_same_weights(ours, plain)
    assert (finder.result, finder.recoveries[0].stage) == (None, "training")
    attach(grown := make(16), effective_batch_size=32)
    with pytest.warns(batchfit.BatchFitWarning, match="get_last_lr"):
        grown.train()
    assert_same_weights(grown, plain)
