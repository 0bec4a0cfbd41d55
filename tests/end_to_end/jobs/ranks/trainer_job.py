"""Hugging Face's Trainer on two ranks: sharded as it loads, sharded by accelerate, and under DDP's options."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from transformers.distributed import DistributedConfig

import batchfit
from batchfit._recovery.by_length import measuring
from batchfit._recovery.by_length.cutter import Cutter
from batchfit.transformers import attach
from tests.by_length import texts as uneven
from tests.end_to_end.jobs.ranks import common
from tests.end_to_end.jobs.ranks.common import RANK, assert_one_answer, assert_same_run, scenario
from tests.trainer.models import Gate, arguments, causal, logged, texts, trainer


def recipe(size=24, accumulation=1, **others):
    evaluating = {"eval_strategy": "epoch", "per_device_eval_batch_size": 4}
    return arguments(size, accumulation, ddp_backend="gloo", **evaluating | others)


def keeps_the_recipe(make, expected=(8, 3), rows=(14, 9)):
    (plain := make()).train()
    Gate((ours := make()).model, rows[RANK])
    finder = attach(ours, verbose=False)
    ours.train()
    assert_one_answer(finder.result)
    assert (finder.result.batch_size, finder.result.accumulation_steps) == expected
    assert logged(ours, "eval_loss") == pytest.approx(logged(plain, "eval_loss"))
    assert_same_run(ours.model, plain.model, tolerance=1e-6)
    return ours, plain


@scenario
def a_second_call_finds_the_model_wrapped():
    def make():
        return trainer(causal(), recipe(ddp_find_unused_parameters=True), texts(96), eval_dataset=texts(16))

    ours, plain = keeps_the_recipe(make)
    ours.train(), plain.train()
    assert_same_run(ours.model, plain.model, tolerance=1e-6)


def cut_by_length(make_model, costs_of_a_pass, collate=uneven.for_a_language_model, **settings):
    """The share of its own positions that this rank computes."""
    clock = functools.partial(uneven.simulated_seconds, costs_of_a_pass[RANK])
    job = uneven.tokens(uneven.lengths(184)), collate, 4, 6
    own = uneven.train(make_model(), *job, ddp_backend="gloo", **copy.deepcopy(settings))
    with mock.patch.object(measuring, "seconds_of", clock):
        model = uneven.with_room_for(4 * 96, make_model())
        ours = uneven.train(model, *job, options={"verbose": False}, ddp_backend="gloo", **copy.deepcopy(settings))
    assert_same_run(ours.trainer.model, own.trainer.model, tolerance=1e-5)
    assert logged(ours.trainer, "loss") == pytest.approx(logged(own.trainer, "loss"), rel=1e-4)
    return ours.passes.positions / own.passes.positions


@scenario
def each_rank_cuts_by_length_or_not_as_it_finds_best():
    each_batch = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}}
    for settings in ({"ddp_find_unused_parameters": False}, {"ddp_find_unused_parameters": True}, each_batch):
        assert cut_by_length(uneven.llama, (12, 40), **settings) < 0.8
        assert cut_by_length(uneven.bert, (12, 12), uneven.for_a_classifier, **settings) < 0.8
        with mock.patch.object(Cutter, "cut", Cutter.cut if RANK else lambda *_: None):
            assert (cut_by_length(uneven.llama, (12, 12), **settings) < 0.8) == bool(RANK)


def loaded(make_model=causal, **layout):
    if RANK == 0:
        make_model().save_pretrained("model")
    torch.distributed.barrier()
    return transformers.AutoModelForCausalLM.from_pretrained("model", distributed_config=DistributedConfig(**layout))


@scenario
def sharded_as_it_loads():
    keeps_the_recipe(lambda: trainer(loaded(fsdp_size=2), recipe(), texts(96), eval_dataset=texts(16)))
    keeps_the_recipe(lambda: trainer(loaded(fsdp_size=2), recipe(1, 24), texts(96), eval_dataset=texts(16)))


@scenario
def a_sharded_model_keeps_its_padding():
    assert cut_by_length(lambda: loaded(uneven.llama, fsdp_size=2), (12, 12)) == 1


@scenario
def smaller_batches_fill_the_last_update_with_the_same_rows():
    keeps_the_recipe(lambda: trainer(loaded(fsdp_size=2), recipe(), texts(61), eval_dataset=texts(16)))


@scenario
def tensor_parallelism_is_refused():
    (made := trainer(causal(), recipe(eval_strategy="no"))).model._tp_size = 2  # accelerate refuses it on a CPU
    with pytest.raises(batchfit.InputError, match="under tensor, context or sequence parallelism"):
        attach(made)


def under_accelerates_fsdp(args, version=2, model=None, rows=None, **others):
    """accelerate turns FSDP on for cards only. This sets what it would have set for them."""
    rows = rows or texts(96)
    made = trainer(model or causal(), args, rows, eval_dataset=rows[:16], **others)
    plugin = FullyShardedDataParallelPlugin(version, auto_wrap_policy="transformer_based_wrap")
    AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
    PartialState._shared_state.update(distributed_type=DistributedType.FSDP)
    made.is_fsdp_enabled = True
    return made


@scenario
def sharded_by_accelerate():
    keeps_the_recipe(lambda: under_accelerates_fsdp(recipe()))
    keeps_the_recipe(lambda: under_accelerates_fsdp(recipe(1, 24)))
    with pytest.raises(batchfit.InputError, match="FSDP 1"):
        attach(under_accelerates_fsdp(recipe(), version=1))


@scenario
def a_head_with_one_output_is_weighed_alike_on_all_ranks():
    def make():
        config = causal(num_labels=1, pad_token_id=0).config
        rows = texts(96, label=lambda tokens: tokens[0] / 50)
        return under_accelerates_fsdp(recipe(), model=transformers.LlamaForSequenceClassification(config), rows=rows)

    keeps_the_recipe(make)


@scenario
def accumulation_that_batchfit_adds_keeps_no_whole_gradients():
    def whole_gradients(size, accumulation):
        class Looks(transformers.TrainerCallback):
            def on_substep_end(self, *_, **__):
                seen.append(made.model.model.layers[0].mlp.up_proj.weight.grad is None)

        Gate((made := under_accelerates_fsdp(recipe(size, accumulation), callbacks=[Looks()])).model, 9)
        seen, finder = [], attach(made, verbose=False)
        made.train()
        return set(seen), finder.result.trials[-1].peak_bytes

    (added, smaller_peak), (own, larger_peak) = whole_gradients(24, 1), whole_gradients(12, 2)
    assert (added, own) == ({False}, {True})
    assert larger_peak > smaller_peak


@scenario
def a_sharded_run_resumes():
    make = lambda: under_accelerates_fsdp(recipe(save_strategy="epoch"))  # noqa: E731
    whole, _ = keeps_the_recipe(make)
    Gate((resumed := make()).model, 7)
    finder = attach(resumed, verbose=False)
    resumed.train("run/checkpoint-2")
    assert (finder.result.batch_size, finder.result.accumulation_steps) == (6, 4)
    assert_same_run(resumed.model, whole.model, tolerance=1e-6)


common.start()
common.run_scenarios()
