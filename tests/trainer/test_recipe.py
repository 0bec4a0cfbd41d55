"""By default the run is the user's own, at whatever size fits."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import batchfit
from batchfit.transformers import attach
from tests.trainer.models import (
    WORDS,
    Gate,
    arguments,
    assert_same_weights,
    bert,
    both_ways,
    causal,
    logged,
    sizes,
    t5,
    texts,
    tokenizer,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")


@pytest.mark.parametrize(("own", "found"), [((48, 1), (12, 4)), ((1, 32), (8, 4)), ((6, 4), (12, 2))])
def test_the_update_is_the_own_runs_on_padded_text(own, found):
    assert sizes(both_ways(lambda: trainer(causal(), arguments(*own)), rows=14)) == found


class IgnoresTheCount(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels, **_):
        return super().forward(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize(("own", "found"), [((48, 1), (12, 4)), ((1, 32), (8, 4)), ((24, 2), (12, 4))])
@pytest.mark.parametrize("is_divided", [False, True])
def test_a_mean_over_rows_keeps_its_weights_in_an_epochs_short_last_update(own, found, is_divided):
    def make():
        made = trainer(bert(IgnoresTheCount), arguments(*own), texts(label=lambda tokens: tokens[0] % 2))
        made.model_accepts_loss_kwargs = not is_divided
        return made

    assert sizes(both_ways(make, rows=14)) == found


class OwnMean(transformers.Trainer):
    """It ignores the count of tokens, and so the Trainer would not divide its loss for accumulation."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


@pytest.mark.parametrize(
    "make",
    [
        lambda: trainer(causal(), kind=OwnMean),
        lambda: trainer(
            bert(transformers.BertForTokenClassification), rows=texts(label=lambda row: [t % 2 for t in row])
        ),
        lambda: trainer(causal(), arguments(dataloader_drop_last=True)),
    ],
    ids=["own loss", "mean over each batch's tokens", "drop_last"],
)
def test_batches_that_would_make_another_update_are_kept_and_run_in_parts(make):
    finder = both_ways(make)
    assert (sizes(finder), finder.result.recomputed, finder.recoveries) == ((8, 6), (), [])


@pytest.mark.parametrize("own", [(48, 1), (2, 24)], ids=["parts", "merged"])
def test_a_mean_that_the_trainer_has_divided_is_not_divided_again(own):
    both_ways(lambda: trainer(causal(), arguments(*own)), loss_reduction="mean")


def test_a_loss_function_checkpointing_and_adapters():
    def loss(outputs, labels, num_items_in_batch):
        scores, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(scores, targets, reduction="sum") / num_items_in_batch

    def make():
        model = peft.get_peft_model(causal(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        args = arguments(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False})
        return trainer(model, args, compute_loss_func=loss)

    assert sizes(both_ways(make, rows=14)) == (12, 4)


@pytest.mark.parametrize("options", [{"bf16": True}, {"optim": "adamw_torch", "warmup_steps": 2}])
def test_where_the_own_size_fits_the_run_is_bit_for_bit_the_same(options):
    def run(attached):
        events, made = (
            [],
            trainer(causal(attention_dropout=0.2), arguments(eval_strategy="epoch", **options), eval_dataset=texts(20)),
        )
        call_event = made.callback_handler.call_event
        made.callback_handler.call_event = lambda event, *given, **named: (
            events.append(event) or call_event(event, *given, **named)
        )
        if attached:
            attach(made)
        made.train()
        return made, events

    (ours, our_events), (plain, events) = run(True), run(False)
    assert_same_weights(ours, plain, atol=0)
    assert (our_events, logged(ours, "eval_loss")) == (events, logged(plain, "eval_loss"))
    assert ours.state.total_flos == plain.state.total_flos


class Once(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(texts(200))

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("stream", [lambda: datasets.Dataset.from_list(texts(200)).to_iterable_dataset(), Once])
def test_streams_lose_no_row(stream):
    assert sizes(both_ways(lambda: trainer(causal(), arguments(max_steps=4), stream()), rows=14)) == (12, 4)


def test_trl():
    def make():
        rows = datasets.Dataset.from_list(texts()).remove_columns("labels")
        args = arguments(kind=trl.SFTConfig, bf16=False)
        made.append(trl.SFTTrainer(causal(), args, train_dataset=rows, processing_class=tokenizer()))
        return made[-1]

    made = []
    assert sizes(both_ways(make, rows=14)) == (12, 4)
    assert logged(made[0], "num_tokens") == logged(made[1], "num_tokens")


def seq2seq_runs():
    def make():
        args = arguments(
            kind=transformers.Seq2SeqTrainingArguments,
            predict_with_generate=True,
            generation_max_length=6,
            eval_strategy="epoch",
            per_device_eval_batch_size=20,
        )

        def metrics(found):
            return {"total": float(found.predictions.clip(0).sum()), "length": found.predictions.shape[1]}

        return trainer(t5(), args, kind=transformers.Seq2SeqTrainer, eval_dataset=texts(20), compute_metrics=metrics)

    (plain := make()).train()
    Gate((ours := make()).model, 14, eval_rows=7)
    finder = attach(ours)
    ours.train()
    return ours, plain, finder


def test_seq2seq_generates_at_a_size_of_its_own():
    ours, plain, finder = seq2seq_runs()
    assert_same_weights(ours, plain, atol=1e-5)
    assert logged(ours, "eval_total") == logged(plain, "eval_total")
    assert (finder.result.val_batch_size, ours.args.per_device_eval_batch_size) == (6, 20)
    assert "validation" not in {recovery.stage for recovery in finder.recoveries}


def test_seq2seq_meets_no_error_after_the_search():
    assert seq2seq_runs()[2].recoveries == []


class Squeeze(transformers.TrainerCallback):
    def __init__(self, gate):
        self.gate = gate

    def on_step_end(self, *_, **__):
        self.gate.rows = self.gate.eval_rows = 5


@pytest.mark.parametrize("kind", [transformers.Trainer, OwnMean])
def test_it_recovers_in_mid_run(kind):
    (plain := trainer(causal(), arguments(16, 2), kind=kind)).train()
    ours = trainer(causal(), arguments(16, 2), kind=kind)
    ours.add_callback(Squeeze(Gate(ours.model, 18)))
    finder = attach(ours)
    with pytest.warns(batchfit.BatchFitWarning, match="At training step 1 a batch of 16 rows ran out of memory"):
        ours.train()
    assert_same_weights(ours, plain)
    assert logged(ours, "loss") == pytest.approx(logged(plain, "loss"), abs=1e-3)
    assert finder.recoveries[0] == batchfit.Recovery(1, 16, 4)


def test_predict_is_made_to_fit_and_keeps_no_logits_on_the_device():
    plain, ours = (trainer(causal(), arguments(per_device_eval_batch_size=20)) for _ in range(2))
    Gate(ours.model, eval_rows=6)
    finder, moved = attach(ours), []
    ours.preprocess_logits_for_metrics = lambda logits, _: moved.append(ours.args.eval_accumulation_steps) or logits
    found, expected = ours.predict(texts(40)), plain.predict(texts(40))
    torch.testing.assert_close([found.predictions, found.label_ids], [expected.predictions, expected.label_ids])
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])
    assert (moved, ours.args.eval_accumulation_steps, finder.recoveries[0].stage) == ([1, 1], None, "test")


def test_bad_input_is_refused():
    with pytest.raises(batchfit.InputError, match=r"not a transformers\.Trainer"):
        attach(causal())
    with pytest.raises(batchfit.InputError, match="auto_find_batch_size"):
        attach(trainer(causal(), arguments(auto_find_batch_size=True)))
    (made := trainer(causal())).args.deepspeed = {"zero_optimization": {"stage": 2}}
    with pytest.raises(batchfit.InputError, match="does not support DeepSpeed"):
        attach(made)
    finder = attach(made := trainer(causal()))
    with pytest.raises(batchfit.InputError, match="already attached"):
        attach(made)
    finder.detach()
    made.train()
    assert finder.result is None


class ClassWeights(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits, labels, weight=torch.tensor([1.0, 20.0]))


class OwnLabels(transformers.Trainer):
    def get_batch_samples(self, *arguments):
        batches, _ = super().get_batch_samples(*arguments)
        return batches, None

    def compute_loss(self, model, inputs, **_):
        return model(**inputs | {"labels": inputs["input_ids"].masked_fill(inputs["input_ids"] == 0, -100)}).loss


@pytest.mark.parametrize(("model", "kind"), [(bert, ClassWeights), (causal, OwnLabels)])
def test_a_loss_that_depends_on_its_batch_is_not_regrouped(model, kind):
    rows = texts(label=lambda tokens: int(tokens[0] % 4 == 0))
    assert sizes(both_ways(lambda: trainer(model(), arguments(2, 8), rows, kind), rows=99)) == (2, 8)


def test_the_workers_of_a_stream_keep_their_turns():
    rows = datasets.Dataset.from_list(texts(48)).to_iterable_dataset(2)
    assert sizes(
        both_ways(lambda: trainer(causal(), arguments(6, 2, max_steps=2, dataloader_num_workers=2), rows))
    ) == (6, 2)


@pytest.mark.parametrize("rows", [[], [{"prompt": "raw"}], [{"input_ids": [WORDS + 1], "labels": [1]}] * 2])
def test_an_evaluation_set_that_the_run_never_reads_does_not_stop_it(rows):
    finder = both_ways(lambda: trainer(causal(), arguments(8), eval_dataset=rows))
    assert "evaluation was not sized" in str(finder.result)


def test_the_arguments_stay_the_users():
    attach(made := trainer(causal(), args := arguments(1, 16)))
    made.train()
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (1, 16)


def test_a_compute_loss_that_gives_its_outputs_too():
    class WithOutputs(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss, _ = self.compute_loss(model, inputs, return_outputs=True)
            self.accelerator.backward(loss := loss / self.current_gradient_accumulation_steps)
            return loss.detach()

    rows = texts(label=lambda tokens: tokens[0] % 2)
    assert sizes(both_ways(lambda: trainer(bert(), rows=rows, kind=WithOutputs), rows=14)) == (12, 4)


def test_batch_norm_gets_no_small_parts():
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.norm = torch.nn.Embedding(WORDS, 2), torch.nn.BatchNorm1d(2)

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.norm(self.words(input_ids[:, 0])), labels)}

    made = trainer(Normed(), arguments(48), texts(48 + 13, label=lambda tokens: tokens[0] % 2))
    Gate(made.model, 14)
    attach(made)
    with pytest.raises(batchfit.NothingFitsError, match="BatchNorm normalises each row by the others"):
        made.train()


def test_an_auxiliary_loss_over_the_whole_batch_keeps_its_batches():
    def make():
        torch.manual_seed(0)
        shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
        config = transformers.MixtralConfig(vocab_size=WORDS, num_key_value_heads=2, **shape, **router)
        return trainer(transformers.MixtralForCausalLM(config), arguments(2, 8), texts(48))

    assert sizes(both_ways(make, rows=99)) == (2, 8)


def test_trials_checkpoint_activations_as_the_run_will():
    was_on = set()
    (model := causal()).model.register_forward_hook(lambda *_: was_on.add(model.is_gradient_checkpointing))
    name = next(name for name in ("activation_checkpointing", "gradient_checkpointing") if hasattr(arguments(), name))
    attach(ours := trainer(model, arguments(max_steps=1, **{name: True})), verbose=False)
    ours.train()
    assert was_on == {True}
