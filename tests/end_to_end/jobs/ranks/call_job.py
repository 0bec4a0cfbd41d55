"""`find_max_batch` on wrapped and sharded modules, on two ranks."""

import contextlib
import io
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import batchfit
from tests.end_to_end.jobs.ranks import common
from tests.end_to_end.jobs.ranks.common import (
    RANK,
    Gate,
    Network,
    assert_one_answer,
    assert_same_run,
    dealt_out,
    scenario,
)

LOSS = nn.functional.cross_entropy


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def search(model, data=None, optimizer=None, **options):
    data = dealt_out(count=48_000) if data is None else data
    result = batchfit.find_max_batch(model, data, optimizer=optimizer, loss_fn=LOSS, **{"verbose": False} | options)
    assert_one_answer(result)
    return result


def sharded(model, **settings):
    settings = {"mesh": init_device_mesh("cpu", (2,))} | settings
    for part in (model.first, model.second, model):
        fully_shard(part, **settings)
    return model


def trains_as_without_a_search(wrap, make_optimizer=adamw, **network):
    """Rank 1 fails early in the backward pass, and rank 0 late in the forward pass: they run other trials."""
    ours, plain = (wrap(Network(gate, **network)) for gate in (Gate((200, 40)[RANK], in_backward=bool(RANK)), Gate()))
    optimizer, plain_optimizer = make_optimizer(ours), make_optimizer(plain)
    for _ in range(2):  # before the model's first step, and after an epoch
        result = search(ours, optimizer=optimizer)
        assert 34 <= result.batch_size <= 40
        assert (result.effective_batch_size, result.base_batch_size) == (2 * result.batch_size, 16)
        assert len(set(common.everyones(len(result.trials)))) == 2
        assert ("rank 1 has the least room" in str(result)) == (RANK == 0)
        assert "ran at first" not in str(result)
        common.train(ours, optimizer, batchfit.rebatch(dealt_out(), result))
        common.train(plain, plain_optimizer, dealt_out(result.batch_size))
        assert_same_run(ours, plain)


@scenario
def ddp_options():
    def hooked(make_state, hook):
        def wrap(model):
            (wrapper := DistributedDataParallel(model)).register_comm_hook(make_state(), hook)
            return wrapper

        return wrap

    def wrapped(**settings):
        return lambda model: DistributedDataParallel(model, **settings)

    trains_as_without_a_search(wrapped())
    trains_as_without_a_search(wrapped(static_graph=True), has_unused=True)
    trains_as_without_a_search(wrapped(find_unused_parameters=True), has_unused=True)
    trains_as_without_a_search(wrapped(gradient_as_bucket_view=True, bucket_cap_mb=0.0005))
    trains_as_without_a_search(wrapped(), lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    trains_as_without_a_search(hooked(lambda: None, default_hooks.fp16_compress_hook))
    low_rank = lambda: powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)  # noqa: E731
    trains_as_without_a_search(hooked(low_rank, powerSGD_hook.powerSGD_hook))


@scenario
def a_weight_that_only_trials_use_stays_unused():
    class Routed(Network):
        def forward(self, inputs):
            return self.unused(super().forward(inputs)) if len(inputs) == 2 else super().forward(inputs)

    ours, plain = (DistributedDataParallel(Routed(Gate(40), True), find_unused_parameters=True) for _ in range(2))
    search(ours)
    for model in (ours, plain):
        common.train(model, adamw(model), dealt_out())
    assert_same_run(ours, plain)


@scenario
def hooks_on_weights_act_in_trials_and_after():
    model, calls = DistributedDataParallel(Network(Gate(40))), []
    model.module.head.bias.register_post_accumulate_grad_hook(lambda _: calls.append(1))
    search(model)
    in_trials = len(calls)
    common.train(model, adamw(model), dealt_out())
    assert in_trials > 0
    assert len(calls) == in_trials + 30


@scenario
def fully_shard_options():
    trains_as_without_a_search(sharded)
    trains_as_without_a_search(lambda model: sharded(model, reshard_after_forward=False))
    trains_as_without_a_search(lambda model: sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))


@scenario
def older_fsdp():
    for uses_own_weights in (False, True):
        settings = {"auto_wrap_policy": ModuleWrapPolicy([nn.Linear]), "use_orig_params": uses_own_weights}
        trains_as_without_a_search(
            lambda model, settings=settings: FullyShardedDataParallel(model, device_id=torch.device("cpu"), **settings)
        )


@scenario
def validation_and_inference_leave_no_gathered_weights():
    ours, plain = sharded(Network(Gate((200, 40)[RANK]))), sharded(Network())
    inputs = common.rows(4).tensors[0]
    for _ in range(2):  # the second time, the root is still gathered from that forward pass
        assert search(ours, val_data=dealt_out()).val_batch_size <= 40
        assert search(ours, training=False).batch_size <= 40
        with torch.no_grad():
            assert torch.equal(ours(inputs), plain(inputs))
        assert_same_run(ours, plain)
        with torch.no_grad():
            ours(inputs)


@scenario
def a_step_function():
    for wrap in (DistributedDataParallel, sharded):
        ours, plain = wrap(Network(Gate((200, 40)[RANK]))), wrap(Network())
        optimizer = adamw(ours)

        def step(size, model=ours, optimizer=optimizer):
            common.train(model, optimizer, [common.rows(size).tensors])
            dist.all_reduce(torch.ones(1))

        result = batchfit.find_max_batch(step, state=[types.SimpleNamespace(model=ours), optimizer], verbose=False)
        assert_one_answer(result)
        assert 68 <= result.effective_batch_size == 2 * result.batch_size <= 80
        common.train(ours, optimizer, dealt_out())
        common.train(plain, adamw(plain), dealt_out())
        assert_same_run(ours, plain)


@scenario
def a_size_that_fails_only_with_the_real_collectives():
    class NeedsRoomToTalk(Gate):
        def forward(self, hidden):
            dist.all_reduce(count := torch.ones(1))
            self.rows = 30 if RANK and count > 1 else 40
            return super().forward(hidden)

    for in_backward in (False, True):
        ours, plain = sharded(Network(NeedsRoomToTalk(in_backward=in_backward))), sharded(Network())
        result = search(ours)
        assert 25 <= result.batch_size <= 30
        assert "but not with the real collectives" in str(result)
        for model in (ours, plain):
            common.train(model, adamw(model), dealt_out(result.batch_size))
        assert_same_run(ours, plain)


@scenario
def an_error_on_one_rank_is_raised_on_both():
    class Slips(Gate):
        def __init__(self, only_with_others):
            super().__init__(40)
            self.only_with_others = only_with_others

        def forward(self, hidden):
            dist.all_reduce(count := torch.ones(1))
            if RANK and (count > 1 or not self.only_with_others):
                raise ZeroDivisionError("a slip")
            return super().forward(hidden)

    for wrap, only_with_others in ((DistributedDataParallel, False), (sharded, False), (sharded, True)):
        with pytest.raises(ZeroDivisionError if RANK else batchfit.BatchFitError, match="a slip"):
            search(wrap(Network(Slips(only_with_others))))
    with pytest.raises(batchfit.NothingFitsError, match="Not even batch size"):
        search(sharded(Network(Gate(0 if RANK else 40))))
    with pytest.raises(batchfit.InputError, match="no rows"):
        search(DistributedDataParallel(Network()), DataLoader(common.rows(0 if RANK else 80), 8))
    with pytest.raises(batchfit.InputError, match=r"different batch sizes, \[8, 4\]"):
        search(DistributedDataParallel(Network()), dealt_out((8, 4)[RANK]))


@scenario
def shards_made_by_hand():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from common.rows(50)

    model, shard = DistributedDataParallel(Network()), common.rows((1000, 996)[RANK], seed=RANK)
    for data in (DataLoader(shard, 8), shard):
        result = search(model, data, max_batch_size=12)
        assert (result.batch_size, result.steps_per_epoch) == (11, 91)
    assert search(model, DataLoader(Endless(), 8), max_batch_size=30).batch_size == 24
    assert search(model, common.rows(1000), max_batch_size=12).steps_per_epoch == 42
    uneven = DataLoader(common.rows((1000, 970)[RANK]), 64)
    with pytest.raises(batchfit.NothingFitsError, match="some would take more steps"):
        search(DistributedDataParallel(Network(Gate(8))), uneven)


@scenario
def each_rank_counts_its_own_shards():
    def wide():
        model = Network()
        model.second = nn.Sequential(*[nn.Linear(width, 528 - width) for width in (16, 512) * 200])
        return model

    # 13 MiB of weights, and four times that with gradients and Adam's state.
    with pytest.raises(batchfit.NothingFitsError):
        search(DistributedDataParallel(wide()), memory_limit="45MiB", max_batch_size=4)
    model = wide()
    for layer in (*model.second, model):
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    assert search(model, memory_limit="45MiB", max_batch_size=4).batch_size == 4


@scenario
def gathered_weights_count():
    def peak(**options):
        model = Network()
        model.second = nn.Sequential(
            nn.Linear(16, 1024), nn.Linear(1024, 1024).requires_grad_(False), nn.Linear(1024, 16)
        )
        with torch.autograd.profiler.profile() if options.pop("by_tracer") else contextlib.nullcontext():
            return search(sharded(model), max_batch_size=2, memory_limit="1GiB").trials[-1].peak_bytes

    # The shard of 2 MiB, the buffer that the ranks fill, and the whole weight that is copied out of it.
    assert all(10 << 20 <= peak(by_tracer=by_tracer) <= 16 << 20 for by_tracer in (False, True))


@scenario
def only_the_first_rank_prints():
    with contextlib.redirect_stdout(printed := io.StringIO()):
        search(DistributedDataParallel(Network(Gate(40))), verbose=True)
    assert ("batchfit: batch size" in printed.getvalue()) == (RANK == 0)


@scenario
def a_bare_model_is_sized_by_one_rank_alone():
    if RANK == 0:
        result = batchfit.find_max_batch(Network(Gate(40)), common.rows(), loss_fn=LOSS, verbose=False)
        assert "this is for one rank alone" in str(result)


@scenario
def one_rank_may_size_what_is_inside_the_wrapper_or_inference_or_ask_for_a_report():
    ours, plain = (DistributedDataParallel(Network(Gate(40)), static_graph=True) for _ in range(2))
    if RANK == 0:
        arguments = {"data": common.rows(), "loss_fn": LOSS, "verbose": False}
        assert "this is for one rank alone" in str(batchfit.find_max_batch(ours.module, **arguments))
        assert 34 <= batchfit.find_max_batch(ours, training=False, **arguments).batch_size <= 40
        assert batchfit.explain(ours, batch_size=8, **arguments).batch_size == 8
    for model in (ours, plain):
        common.train(model, adamw(model), dealt_out())
    assert_same_run(ours, plain)


@scenario
def one_rank_may_validate_alone():
    model, val_data = DistributedDataParallel(Network(Gate(40))), None if RANK else DataLoader(common.rows(), 8)
    assert 34 <= search(model, val_data=val_data).batch_size <= 40


@scenario
def a_shard_that_is_all_padding():
    class Tempered(Network):
        def __init__(self, gate):
            super().__init__(gate)
            self.temperature = nn.Parameter(torch.ones(1))

        def forward(self, inputs):
            output = super().forward(inputs) / self.temperature
            assert output.isfinite().all()
            return output

    ours, plain = sharded(Tempered(Gate(40))), sharded(Tempered(Gate()))
    search(ours)
    for model in (ours, plain):
        common.train(model, adamw(model), dealt_out())
    assert_same_run(ours, plain)


@scenario
def the_collectives_do_not_follow_the_trials():
    def cost(wrap, mode):
        model, count = wrap(Network(Gate(40))), dist.group.WORLD._get_sequence_number_for_group
        before, trials = count(), len(search(model, mode=mode).trials)
        return trials, count() - before

    for wrap in (DistributedDataParallel, sharded):
        (few, collectives), (many, as_many) = cost(wrap, "power"), cost(wrap, "binsearch")
        assert few < many
        assert collectives == as_many


@scenario
def accelerates_loaders():
    from accelerate import Accelerator, DataLoaderConfiguration

    model, loader = Accelerator(cpu=True).prepare(Network(Gate(40)), DataLoader(common.rows(4800), 8))
    result = search(model, loader)
    assert (result.base_batch_size, result.steps_per_epoch) == (16, len(batchfit.rebatch(loader, result)))
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    with pytest.raises(batchfit.InputError, match="split_batches"):
        search(model, splitting.prepare(DataLoader(common.rows(), 8)))


@scenario
def refusals():
    with torch.device("meta"):
        empty = Network()
    with pytest.raises(batchfit.InputError, match="meta device"):
        search(sharded(empty))
    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))["shard"]
    with pytest.raises(batchfit.InputError, match="pipeline parallelism"):
        search(sharded(Network(), mesh=alone))
    stage = PipelineStage(Network(), RANK, 2, torch.device("cpu"))
    with pytest.raises(batchfit.InputError, match="pipeline parallelism"):
        batchfit.find_max_batch(lambda size: None, state=[stage])
    with pytest.raises(batchfit.InputError, match="sharded model"):
        batchfit.Guard(sharded(Network()), lambda model, batch: None)


common.start()
common.run_scenarios()
