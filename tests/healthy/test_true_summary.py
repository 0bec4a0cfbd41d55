"""The run is what the summary says, in its first updates and when it resumes, or it stops."""

import json
import pickle
from pathlib import Path

import datasets
import lightning.pytorch as pl
import pytest
import torch
import transformers
import trl

import batchfit
from batchfit.lightning import BatchFit
from batchfit.transformers import attach
from tests.lightning.modules import Net, Scheduled, assert_same_weights, loader, trainer
from tests.trainer import models


def rewarded(kind, config, size, accumulation, **settings):
    scored = []

    def reward(completions, **_):
        scored.extend(completions)
        return [float(text.count("1")) for text in completions]

    models.causal().save_pretrained("policy")
    settings |= {"bf16": False, "num_generations": 4, "max_completion_length": 6, "num_train_epochs": 1}
    prompts = datasets.Dataset.from_dict({"prompt": [f"{word} {word + 1} 3" for word in range(2, 18)]})
    args = models.arguments(size, accumulation, config, **settings)
    return kind("policy", reward, args, prompts, processing_class=models.tokenizer()), scored


@pytest.mark.parametrize(
    ("kind", "config"), [(trl.GRPOTrainer, trl.GRPOConfig), (trl.RLOOTrainer, trl.RLOOConfig)], ids=["GRPO", "RLOO"]
)
@pytest.mark.parametrize(("size", "accumulation", "room"), [(4, 4, 99), (16, 1, 5)])
def test_a_trainer_that_generates_its_batches_keeps_its_updates(kind, config, size, accumulation, room):
    plain, own_scored = rewarded(kind, config, size, accumulation)
    plain.train()
    ours, scored = rewarded(kind, config, size, accumulation)
    models.Gate(ours.model, room)
    finder = attach(ours)
    ours.train()
    assert ours.state.global_step == plain.state.global_step == 4
    models.assert_same_weights(ours, plain)
    assert (finder.result.effective_batch_size, finder.result.lr_factor) == (16, 1)
    assert (bool(finder.result.recomputed), finder.recoveries) == (room < size, [])
    assert scored[16:] == own_scored  # the search has had one generation scored


def test_a_generating_trainer_outlives_an_error():
    plain, own_scored = rewarded(trl.GRPOTrainer, trl.GRPOConfig, 8, 2, num_iterations=2)
    plain.train()
    ours, scored = rewarded(trl.GRPOTrainer, trl.GRPOConfig, 8, 2, num_iterations=2)
    gate, shrink = models.Gate(ours.model), transformers.TrainerCallback()
    shrink.on_step_end = lambda *_, **__: setattr(gate, "rows", 3)
    ours.add_callback(shrink)
    finder = attach(ours)
    ours.train()
    assert finder.recoveries
    assert scored[16:] == own_scored
    models.assert_same_weights(ours, plain)


def test_a_loader_of_another_size_than_the_arguments_is_left_alone():
    class Doubling(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2 * self._train_batch_size, collate_fn=models.pad)

    finder = models.both_ways(lambda: models.trainer(models.causal(), models.arguments(4, 2), kind=Doubling), rows=99)
    assert "your own batches are kept" in str(finder.result)


def test_batches_that_are_balanced_by_length():
    def make():
        return models.trainer(models.causal(), models.arguments(4, 4, train_sampling_strategy="batch_rebalance"))

    models.both_ways(make, rows=99)


def growing(*callbacks):
    return trainer(BatchFit(objective="memory", max_batch_size=8), *callbacks, max_epochs=3)


def at_the_start(change):
    return pl.callbacks.LambdaCallback(on_train_start=lambda fitted, _: change(fitted))


def replace_the_loader(fitted):
    fitted.fit_loop._combined_loader.flattened = [loader(4, rows=800)]
    iter(fitted.fit_loop._data_fetcher)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (replace_the_loader, "batches have 4 rows, where batchfit's summary stands for 8"),
        (lambda fitted: setattr(fitted, "accumulate_grad_batches", 4), "made of 4 batches"),
        (lambda fitted: fitted.optimizers[0].param_groups[0].update(lr=0.01), "rate is 0.01 where .* 0.02"),
    ],
    ids=["rows", "updates", "rate"],
)
def test_a_run_whose_plan_is_undone_stops_at_once(change, cause):
    with pytest.raises(batchfit.BatchFitError, match=f'{cause}.*"keep"'):
        (fitted := growing(at_the_start(change))).fit(Net(), loader(4, rows=800))
    assert fitted.global_step < 3


def test_a_rate_that_is_only_decayed_does_not_stop_the_run():
    def decay(fitted):
        fitted.optimizers[0].param_groups[0]["lr"] *= 0.1

    with pytest.warns(batchfit.BatchFitWarning, match="all is well"):
        (fitted := growing(at_the_start(decay))).fit(Net(), loader(4, rows=800))
    assert fitted.global_step == 300


def test_samples_that_are_joined_are_not_taken_for_rows():
    samples = [(torch.rand(length, 4), torch.zeros(length, dtype=torch.long)) for length in [1] * 700 + [5] * 100]
    joined = torch.utils.data.DataLoader(
        samples, 4, collate_fn=lambda rows: list(map(torch.cat, zip(*rows, strict=True)))
    )
    (fitted := trainer(BatchFit(), max_epochs=3)).fit(Net(), joined)
    assert fitted.global_step == 300


def test_a_trainer_whose_rate_is_not_scaled_stops_at_once():
    class OwnScheduler(transformers.Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            super().create_scheduler(num_training_steps, optimizer)
            self.callback_handler.callbacks.append(reset := transformers.TrainerCallback())
            reset.on_step_begin = lambda *_, **__: self.optimizer.param_groups[0].update(lr=0.1)

    attach(ours := models.trainer(models.causal(), models.arguments(4), kind=OwnScheduler), effective_batch_size=16)
    with pytest.raises(batchfit.BatchFitError, match=r"rate is 0.1 where batchfit's summary stands for 0.4"):
        ours.train()


def test_a_grown_lightning_run_resumes_without_the_callback_only_at_its_size():
    saver = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer(BatchFit(), saver, max_epochs=3, enable_checkpointing=True).fit(whole := Scheduled(), loader(4, rows=800))
    with pytest.raises(batchfit.InputError, match=r"8 samples per update.*BatchFit\(\)"):
        trainer(max_epochs=3).fit(Scheduled(), loader(4, rows=800), ckpt_path="epoch=0.ckpt")
    trainer(max_epochs=3).fit(typed := Scheduled(), loader(8, rows=800), ckpt_path="epoch=0.ckpt")
    assert typed.rates == whole.rates[100:]
    trainer().validate(tested := Scheduled(), loader(4), ckpt_path="epoch=2.ckpt", verbose=False)
    assert_same_weights(tested, whole)


class WithHparams(Net):
    def __init__(self, batch_size=4, lr=0.01):
        super().__init__(lr)
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(self.hparams.batch_size, rows=800)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_module_loaded_from_a_grown_run_starts_from_the_users_own_recipe(weights_only):
    saver = pl.callbacks.ModelCheckpoint(".", "during", save_weights_only=weights_only)
    (fitted := trainer(BatchFit(), saver, max_epochs=3, enable_checkpointing=True)).fit(grown := WithHparams())
    fitted.save_checkpoint("after.ckpt", weights_only)
    assert (grown.hparams.batch_size, set(grown.sizes)) == (8, {8})
    for path in ("during.ckpt", "after.ckpt"):
        trainer(max_epochs=1).fit(plain := WithHparams.load_from_checkpoint(path))
        assert (set(plain.sizes), set(plain.rates)) == ({4}, {0.01})
    trainer(BatchFit(), max_epochs=3).fit(again := WithHparams.load_from_checkpoint("after.ckpt"))
    assert (again.sizes, again.rates) == (grown.sizes, grown.rates)
    assert pickle.loads(pickle.dumps(fitted)).lightning_module.hparams.batch_size == 8


def test_a_grown_trainer_run_resumes_only_with_attach():
    def make():
        return models.trainer(models.causal(), models.arguments(4, save_strategy="steps", save_steps=16))

    attach(whole := make(), effective_batch_size=16)
    whole.train()
    with pytest.raises(TypeError, match=r"resume it after batchfit.transformers.attach"):
        make().train("run/checkpoint-4")
    attach(resumed := make())
    resumed.train("run/checkpoint-4")
    models.assert_same_weights(resumed, whole)
    assert json.loads(Path("run/checkpoint-4/trainer_state.json").read_text())["global_step"] == 4
