"""Under the Trainer, with the default options."""

import functools

import numpy as np
import pytest
import transformers

import batchfit
from batchfit.transformers import attach
from tests.by_length import texts
from tools.rig.failing import Budget

pytestmark = pytest.mark.usefixtures("clock")
ROWS = texts.tokens(texts.lengths(128))
PAIRS = list(zip(ROWS, texts.tokens(texts.lengths(128, 8, 40, seed=1)), strict=True))
JOBS = {
    "causal": (texts.llama, ROWS, texts.for_a_language_model),
    "left padding": (texts.llama, ROWS, functools.partial(texts.for_a_language_model, side="left")),
    "one width": (texts.gpt2, ROWS, functools.partial(texts.for_a_language_model, width=100)),
    "encoder": (texts.bert, ROWS, texts.for_a_classifier),
    "source and target": (texts.t5, PAIRS, texts.for_a_translator),
}


def both(make_model, *arguments, options=None, **settings):
    own = texts.train(make_model(), *arguments, **settings)
    ours = texts.train(make_model(), *arguments, options=options or {}, **settings)
    return own, ours, texts.distance(ours.weights, own.weights, texts.weights_of(make_model()))


def losses(run):
    return [entry["loss"] for entry in run.trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("size", "accumulation"), [(32, 1), (8, 4)])
@pytest.mark.parametrize("job", JOBS)
def test_the_update_is_the_own_in_fewer_positions(job, size, accumulation):
    own, ours, distance = both(*JOBS[job], size, accumulation)
    assert distance < 1e-4
    assert losses(ours) == pytest.approx(losses(own), rel=1e-4)
    assert ours.passes.positions < 0.6 * own.passes.positions


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("job", ["causal", "encoder"])
def test_the_accumulation_steps_of_an_update_are_cut_as_one(job, size, clock):
    clock(200)
    make_model, *data = JOBS[job]
    own, ours, distance = both(lambda: texts.with_room_for(96 * size, make_model()), *data, size, 32 // size)
    assert not ours.finder.recoveries
    assert distance < 1e-4
    assert losses(ours) == pytest.approx(losses(own), rel=1e-4)
    assert len(ours.passes.shapes) < len(own.passes.shapes) / 2


def test_no_part_has_more_rows_than_max_batch_size(clock):
    clock(200)
    own, ours, distance = both(*JOBS["causal"], options={"max_batch_size": 4})
    assert distance < 1e-4
    assert max(rows for rows, _ in ours.passes.shapes) == 4
    assert ours.passes.positions < 0.6 * own.passes.positions


def test_absolute_positions_keep_their_left_padding():
    own, ours, distance = both(texts.gpt2, ROWS, functools.partial(texts.for_a_language_model, side="left"))
    assert (distance, ours.passes.shapes) == (0, own.passes.shapes)


def test_noise_that_goes_by_the_length_keeps_the_padding():
    own, ours, distance = both(*JOBS["causal"], neftune_noise_alpha=0.01)
    assert (distance, ours.passes.shapes) == (0, own.passes.shapes)


def test_by_length_false_is_the_own_run_bit_for_bit():
    _, _, distance = both(functools.partial(texts.bert, 0.1), *JOBS["encoder"][1:], options={"by_length": False})
    assert distance == 0


def test_a_batch_stays_whole_where_a_pass_is_dear(clock):
    clock(100_000)
    _, _, distance = both(functools.partial(texts.bert, 0.1), *JOBS["encoder"][1:])
    assert distance == 0


def test_dropout_does_not_stop_a_cut(capsys):
    own, ours, _ = both(functools.partial(texts.bert, 0.1), *JOBS["encoder"][1:])
    assert ours.passes.positions < 0.6 * own.passes.positions
    assert capsys.readouterr().out.count("sorted by length") == 1


def peak_of(make_model, rows):
    with Budget() as budget:
        texts.train(make_model(), rows * 2, texts.for_a_language_model, len(rows))
    return budget.peak


def filled_to(most, drawn):
    """The positions in each pass, if each takes as many of an update's sorted rows as fit."""
    passes = []
    for start in range(0, len(drawn), 32):
        lengths = sorted(drawn[start : start + 32], reverse=True)
        while lengths:
            rows = min(len(lengths), most // lengths[0])
            passes.append(rows * lengths[0])
            lengths = lengths[rows:]
    return passes


@pytest.mark.parametrize(("size", "accumulation"), [(32, 1), (2, 16)])
@pytest.mark.parametrize("cost_of_a_pass", [250, 1000])
def test_room_for_1024_tokens_is_filled_with_short_rows(size, accumulation, cost_of_a_pass, clock):
    clock(cost_of_a_pass)
    rows, make_model = texts.tokens(texts.lengths(512, 22, 512)), functools.partial(texts.llama, 32, 2)
    drawn = []

    def noting(batch):
        drawn.extend(map(len, batch))
        return texts.for_a_language_model(batch)

    own = texts.train(make_model(), rows, noting, size, accumulation)
    with Budget(1.25 * peak_of(make_model, texts.tokens([512, 511]))):
        ours = texts.train(make_model(), rows, texts.for_a_language_model, size, accumulation, options={})
    assert texts.distance(ours.weights, own.weights, texts.weights_of(make_model())) < 1e-4
    assert (ours.finder.result.batch_size, ours.finder.result.accumulation_steps) == (2, 16)
    assert not ours.finder.recoveries
    filled = filled_to(1024, drawn)
    passes = len(ours.passes.shapes)
    assert passes * cost_of_a_pass + ours.passes.positions <= len(filled) * cost_of_a_pass + sum(filled)
    assert passes <= 46 or cost_of_a_pass < 1000
    assert max(rows * width for rows, width in ours.passes.shapes) <= 1024


RARE = texts.tokens([16] * 77 + [512] + [16] * 122)
deep = functools.partial(texts.llama, 32, 8)


def test_a_rare_long_row_is_recomputed_alone(clock):
    clock(250)
    own = texts.train(deep(), RARE, texts.for_a_language_model, 8)
    with Budget(0.7 * peak_of(deep, texts.tokens([512]))):
        ours = texts.train(deep(), RARE, texts.for_a_language_model, 8, options={})
    assert ours.finder.result.recomputed
    assert texts.distance(ours.weights, own.weights, texts.weights_of(deep())) < 1e-4
    assert sorted(ours.passes.shapes) == [(1, 512), (7, 16), *[(8, 16)] * 24]


def test_a_row_that_fits_in_no_way_is_named_with_the_length_that_would():
    limit = peak_of(deep, texts.tokens([64]))
    with Budget(limit), pytest.raises(batchfit.NothingFitsError, match=r"Row 77 of .* a length of 512") as raised:
        texts.train(deep(), RARE, texts.for_a_language_model, 8, options={})
    length = int(str(raised.value).partition("A length of ")[2].split()[0])
    with Budget(limit):
        assert texts.train(
            deep(), [row[:length] for row in RARE], texts.for_a_language_model, 8, options={}
        ).finder.result


def predictions(make_model, collate, has_batchfit, **arguments):
    trainer = texts.trainer_for(make_model(), ROWS, collate, per_device_eval_batch_size=16, **arguments)
    passes = texts.Passes(trainer.model)
    if has_batchfit:
        attach(trainer)
    return trainer.predict(ROWS * 4), passes


def test_predictions_keep_their_order():
    (own, own_passes), (ours, passes) = (predictions(texts.bert, texts.for_a_classifier, on) for on in (False, True))
    np.testing.assert_allclose(ours.predictions, own.predictions, atol=1e-6)
    np.testing.assert_array_equal(ours.label_ids, own.label_ids)
    assert ours.metrics["test_loss"] == pytest.approx(own.metrics["test_loss"], rel=1e-5)
    assert passes.positions < 0.7 * own_passes.positions


@pytest.mark.parametrize("loss_only", [True, False])
def test_a_language_model_is_evaluated_in_a_cut_unless_its_logits_are_kept(loss_only):
    (own, own_passes), (ours, passes) = (
        predictions(texts.llama, texts.for_a_language_model, on, prediction_loss_only=loss_only) for on in (False, True)
    )
    assert ours.metrics["test_loss"] == pytest.approx(own.metrics["test_loss"], rel=1e-5)
    np.testing.assert_array_equal(ours.predictions, own.predictions)
    assert (passes.positions < 0.7 * own_passes.positions) == loss_only


def test_a_trainer_that_notes_each_row_keeps_their_order():
    class Noting(transformers.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.seen = []

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.seen += inputs["attention_mask"].sum(1).tolist()
            return super().compute_loss(model, inputs, *args, **kwargs)

    own, ours, _ = both(*JOBS["causal"], kind=Noting)
    assert ours.trainer.seen == own.trainer.seen


def test_a_step_that_logs_does_so_as_often_as_before():
    class Logging(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            _ = self.state.global_step % 3 or self.log({"width": inputs["input_ids"].shape[1]})
            return super().compute_loss(model, inputs, *args, **kwargs)

    own, ours, _ = both(*JOBS["causal"], 16, kind=Logging)
    widths = [[entry["width"] for entry in run.trainer.state.log_history if "width" in entry] for run in (own, ours)]
    assert widths[0] == widths[1]


@pytest.mark.parametrize("size", [32, 16])
def test_the_logs_of_supervised_fine_tuning_are_those_of_the_batch(size, capsys):
    import datasets
    import tokenizers
    import trl

    def history(has_batchfit):
        words = tokenizers.models.WordLevel({str(token): token for token in range(texts.VOCABULARY)}, "0")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="1", eos_token="0"
        )
        args = trl.SFTConfig(
            "run",
            per_device_train_batch_size=size,
            gradient_accumulation_steps=32 // size,
            optim="sgd",
            learning_rate=0.5,
            num_train_epochs=3,
            logging_steps=1,
            bf16=False,
            use_cpu=True,
        )
        args.report_to, args.save_strategy = [], "no"
        rows = datasets.Dataset.from_dict({"input_ids": [(row % 4 + 2).tolist() for row in ROWS]})
        trainer = trl.SFTTrainer(texts.llama(), args, train_dataset=rows, processing_class=tokenizer)
        if has_batchfit:
            attach(trainer, max_batch_size=size if size < 32 else None)  # so that its steps are not merged
        trainer.train()
        names = ("loss", "entropy", "mean_token_accuracy", "num_tokens")
        return [[entry[name] for name in names] for entry in trainer.state.log_history[:-1]]

    np.testing.assert_allclose(history(True), history(False), 1e-3)
    assert "sorted by length" in capsys.readouterr().out


@pytest.mark.parametrize("size", [1, 2])
def test_batches_whose_labels_may_be_their_own_tokens_are_cut_as_one(size, clock):
    def collate(rows):
        batch = texts.for_a_language_model(rows)
        return batch | {"labels": batch["input_ids"]} if batch["attention_mask"].all() else batch

    clock(200)
    own, ours, distance = both(texts.llama, ROWS, collate, size, 32 // size)
    assert distance < 1e-4
    assert len(ours.passes.shapes) < len(own.passes.shapes) / 2
