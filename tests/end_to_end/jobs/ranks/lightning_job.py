"""The Lightning callback under DDP's options and under sharded strategies, on two ranks."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

import batchfit
from batchfit.lightning import BatchFit, Tuner
from tests.end_to_end.jobs.ranks import common
from tests.end_to_end.jobs.ranks.common import RANK, Gate, assert_one_answer, assert_same_run, scenario
from tests.end_to_end.jobs.ranks.modules import Module, Sharded, fit, loaders
from tests.lightning.modules import trainer

#: The size alone changes, so that the run can be compared with one that has it typed in.
ONLY_THE_SIZE = {"objective": "memory", "min_steps_per_epoch": 1, "lr_scaling": None, "verbose": False}


def uneven_gate():
    return Gate((200, 40)[RANK], in_backward=bool(RANK))


def data_parallel(**settings):
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, **settings)


def trains_as_with_the_size_typed_in(make_strategy, kind=Module, **module):
    ours, plain, callback = kind(uneven_gate(), **module), kind(**module), BatchFit(**ONLY_THE_SIZE)
    fitted = fit(ours, make_strategy(), loaders(8), callback)
    assert_one_answer(result := callback.result)
    assert 68 <= result.effective_batch_size == 2 * result.batch_size <= 80
    typed = fit(plain, make_strategy(), loaders(result.batch_size, result.val_batch_size))
    assert (ours.sizes, ours.val_sizes) == (plain.sizes, plain.val_sizes)
    assert_same_run(fitted.model, typed.model)


@scenario
def ddp_options():
    class WithHook(DDPStrategy):
        def _register_ddp_hooks(self):  # Lightning's own does so on CUDA only
            self.model.register_comm_hook(None, default_hooks.fp16_compress_hook)

    trains_as_with_the_size_typed_in(lambda: DDPStrategy(static_graph=True), has_unused=True)
    trains_as_with_the_size_typed_in(lambda: DDPStrategy(find_unused_parameters=True), has_unused=True)
    trains_as_with_the_size_typed_in(lambda: DDPStrategy(gradient_as_bucket_view=True, bucket_cap_mb=0.0005))
    trains_as_with_the_size_typed_in(WithHook)


@scenario
def the_tuner_under_a_static_graph():
    ours, plain = Module(uneven_gate()), Module()
    ours.batch_size, ours.train_dataloader = 8, lambda: loaders(ours.batch_size)[0]
    tuned = trainer(strategy=DDPStrategy(static_graph=True), devices=2)
    size = Tuner(tuned).scale_batch_size(ours, **ONLY_THE_SIZE)
    tuned.fit(ours)
    fit(plain, DDPStrategy(static_graph=True), loaders(size)[:1])
    assert_same_run(ours, plain)


@scenario
def a_module_that_broadcasts_objects_and_makes_groups():
    class Talks(Module):
        def on_train_start(self):
            assert self.trainer.log_dir  # it is broadcast

        def configure_optimizers(self):
            self.group = torch.distributed.new_group()
            return super().configure_optimizers()

    trains_as_with_the_size_typed_in(DDPStrategy, Talks)


def shards(counts, size):
    return DataLoader(common.rows(counts[RANK], seed=RANK), size)


@scenario
def shards_made_by_hand():
    module, callback = Module(), BatchFit(max_batch_size=12, **ONLY_THE_SIZE)
    data = (shards((1000, 996), 8), shards((112, 105), 8))
    fit(module, DDPStrategy(), data, callback, use_distributed_sampler=False, max_epochs=1)
    assert common.everyones((len(module.sizes), sum(module.sizes))) == [(91, 1000), (91, 996)]
    assert common.everyones((len(module.val_sizes), sum(module.val_sizes))) == [(14, 112), (14, 105)]
    assert "at 12 some ranks would take more steps than others" in str(callback.result)
    assert_same_run(module, module)


@scenario
def shards_that_are_equal_only_at_a_size_that_does_not_fit():
    ours, plain, data = Module(Gate(8)), Module(), [shards((1000, 970), 64)]
    fit(ours, DDPStrategy(), data, BatchFit(verbose=False), use_distributed_sampler=False, max_epochs=1)
    fit(plain, DDPStrategy(), data, use_distributed_sampler=False, max_epochs=1)
    assert_same_run(ours, plain, tolerance=1e-5)


@scenario
def fully_shard():
    trains_as_with_the_size_typed_in(data_parallel, Sharded)


@scenario
def fully_shard_keeps_a_recipe_that_does_not_fit():
    ours, plain, callback = Sharded(Gate((60, 25)[RANK])), Sharded(), BatchFit(effective_batch_size="keep")
    fit(ours, data_parallel(), loaders(60), callback)
    fit(plain, data_parallel(), loaders(60))
    assert (callback.result.batch_size, callback.result.accumulation_steps) == (20, 3)
    assert_same_run(ours, plain, tolerance=1e-5)


@scenario
def the_older_fsdp_strategy():
    class OnTheCpu(FSDPStrategy):
        """Lightning's own is refused without a GPU, and names the card by its index."""

        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

    trains_as_with_the_size_typed_in(lambda: OnTheCpu(auto_wrap_policy=ModuleWrapPolicy([nn.Linear])))


@scenario
def a_sharded_run_resumes_with_its_effective_batch_and_rate():
    for as_shards in (True, False):
        folder, options = f"saved-{as_shards}", {"objective": "memory", "min_steps_per_epoch": 1, "verbose": False}
        whole, first = Sharded(Gate(27)), BatchFit(multiple_of=12, **options)
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        fit(
            whole,
            data_parallel(save_distributed_checkpoint=as_shards),
            loaders(8),
            first,
            saver,
            enable_checkpointing=True,
        )
        resumed, second = Sharded(Gate(14)), BatchFit(**options)
        strategy = data_parallel(save_distributed_checkpoint=as_shards)
        fit(resumed, strategy, loaders(8), second, ckpt_path=f"{folder}/epoch=0.ckpt")
        assert (first.result.batch_size, second.result.batch_size, second.result.accumulation_steps) == (24, 12, 2)
        assert second.result.lr_factor == first.result.lr_factor > 1
        assert_same_run(resumed, whole, tolerance=1e-5)


@scenario
def a_sharded_run_resumes_in_mid_epoch_with_the_same_updates_to_go():
    saver = ModelCheckpoint("mid-epoch", "{step}", save_top_k=-1, every_n_train_steps=4)
    keeping = {"effective_batch_size": "keep", "verbose": False}
    fit(Sharded(), data_parallel(), loaders(24), BatchFit(**keeping), saver, enable_checkpointing=True)
    module, callback = Sharded(Gate(14)), BatchFit(**keeping)
    resumed = fit(module, data_parallel(), loaders(24), callback, ckpt_path="mid-epoch/step=4.ckpt")
    assert callback.result.accumulation_steps == 2
    plain = fit(Sharded(), data_parallel(), loaders(24), ckpt_path="mid-epoch/step=4.ckpt")
    assert resumed.global_step == plain.global_step
    assert plain.global_step in (20, 21)  # Lightning 2.4 takes one more after such a resume, without batchfit too


@scenario
def the_tuner_and_the_call_refuse_to_shard_twice():
    module, sharding = Sharded(), trainer(strategy=data_parallel(), devices=2)
    module.batch_size, module.train_dataloader = 8, lambda: loaders(module.batch_size)[0]
    for search in (Tuner(sharding).scale_batch_size, lambda module: batchfit.find_max_batch(module, trainer=sharding)):
        with pytest.raises(batchfit.InputError, match=r"Use Trainer\(callbacks"):
            search(module)
    sharding.fit(module)
    assert sum(module.sizes) == 480


common.start()
common.run_scenarios()
