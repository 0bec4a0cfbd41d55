"""Parts and merged batches are used only on evidence, and cost nothing once that is settled."""

import collections
import functools
import gc
import sys
import types
import weakref

import lightning.pytorch as pl
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, default_collate

import batchfit
from batchfit._backends.torch import branches
from batchfit.lightning import BatchFit
from tests.exact.runs import TRAINERS, Job, assert_own_update, distance, is_recomputed, run
from tests.lightning.modules import trainer as lightning_trainer
from tools.rig import losses
from tools.rig.failing import Budget

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
small_model = functools.partial(losses.Model, depth=2)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("loss", [losses.mean, losses.summed, losses.classes, losses.token_mean, losses.masked_mean])
def test_a_settled_step_runs_each_row_once_copies_nothing_and_reads_no_number(loss):
    model, batch = small_model().double(), default_collate(losses.rows_of(64)[:32])
    with Budget() as whole, Ops() as own:
        loss(model, batch).backward()
    guard = batchfit.Guard(model, loss)
    with Budget(0.45 * whole.peak):
        for _ in range(4):
            with Ops() as ours:
                guard.backward(batch)
    parts = guard.recoveries[0].parts
    assert [ours.counts[name] for name in ("addmm", "clone")] == [
        parts * own.counts[name] for name in ("addmm", "clone")
    ]
    assert not ours.counts["_local_scalar_dense"]


def test_what_the_garbage_collector_runs_is_no_branch_of_the_step():
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            finalised.append(True)

    def lines(collect):
        Cycle()
        with branches.lines_run() as seen:
            collect()
        return seen

    finalised, phases = [], []
    gc.callbacks.append(callback := lambda phase, _: phases.append(phase))  # as JAX has one
    try:
        assert lines(gc.collect) == lines(int)
    finally:
        gc.callbacks.remove(callback)
    assert finalised
    assert phases


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    ("loss", "word"), [(losses.summed, "sum"), (losses.clamped_count, lambda batch: batch["late_mask"].sum())]
)
def test_the_users_word_gives_parts(trainer, loss, word):
    assert not is_recomputed(assert_own_update(trainer, Job(loss, small_model, options={"loss_reduction": word})))


def test_a_count_that_is_no_number_is_refused():
    job = Job(losses.masked_mean, small_model, options={"loss_reduction": lambda batch: batch["mask"]})
    with pytest.raises(batchfit.InputError, match="count as one number"):
        assert_own_update("Guard", job)


def with_a_rare_term(model, batch):
    """It first comes in the last part of a batch."""
    errors, is_rare = losses.errors(model, batch), batch["y"] == 3
    is_rare &= batch["late_mask"].any(1)
    return errors.sum() / 500 + (errors[is_rare].mean() if is_rare.any() else 0)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("loss", [with_a_rare_term, losses.late_mask, losses.class_weights])
def test_beside_the_gradients_of_earlier_batches(trainer, loss):
    assert_own_update(trainer, Job(loss, small_model, losses.rows_of(32 * 6), accumulation=2))


@pytest.mark.parametrize("trainer", ["Lightning", "Trainer"])
@pytest.mark.parametrize(
    ("loss", "is_merged"),
    [
        *((loss, True) for loss in (losses.mean, losses.summed, losses.classes, losses.ignored_pixels)),
        *((loss, True) for loss in (losses.a_term_that_joins, losses.late_mixup)),
        *((loss, False) for loss in (losses.token_mean, losses.class_weights, losses.in_batch_negatives)),
        *((loss, False) for loss in (losses.annealed_sum, losses.a_coefficient_that_leaves_zero)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_accumulation_steps_are_merged_only_while_that_keeps_the_update(trainer, loss, is_merged):
    job = Job(loss, small_model, losses.rows_of(32 * 6 + 13), size=8, accumulation=4)
    ours = run(trainer, job, 10**9)
    assert distance(ours, run(trainer, job), job) < 1e-10
    assert ours.result.batch_size == (32 if is_merged else 8) or loss is losses.ignored_pixels


@pytest.mark.parametrize("trainer", ["Lightning", "Trainer"])
def test_merged_steps_are_taken_apart_after_an_error(trainer):
    job = Job(losses.classes, small_model, size=16, accumulation=2)
    assert assert_own_update(trainer, job, share=0.7, first_short_update=2).result.batch_size == 32


@pytest.mark.parametrize("trainer", ["Lightning", "Trainer"])
def test_an_epochs_short_last_batch(trainer):
    assert_own_update(trainer, Job(losses.token_mean, small_model, losses.rows_of(100)))


class Counting(losses.Model):
    def __init__(self):
        super().__init__(depth=2)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x) * (1 + self.steps // 3)


def test_a_counter_of_steps_moves_once():
    ours = assert_own_update("Guard", Job(losses.mean, Counting))
    assert (ours.model.steps, is_recomputed(ours)) == (6, False)


@pytest.mark.parametrize("first_short_update", [0, 2])
def test_a_state_that_the_loss_carries_in_a_closure(first_short_update):
    def loss(model, batch):
        nonlocal memory
        scores = losses.pooled(model, batch["x"] + (memory[:, None, :1] if model.updates else 0))
        memory = scores.detach()
        return scores.sub(1).square().mean()

    memory = None
    assert_own_update("Guard", Job(loss, small_model), first_short_update=first_short_update)


class Centring(losses.Model):
    def __init__(self):
        super().__init__(depth=10)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        scores = super().forward(x) - self.centre
        if self.updates == 3:
            self.centre.lerp_(scores.detach().mean((0, 1)), 0.5)
        return scores


def test_a_buffer_that_moves_only_at_some_steps_moves_once():
    assert_own_update("Guard", Job(losses.mean, Centring))


class Distilling(losses.Model):
    def __init__(self):
        super().__init__(depth=10)
        self.teacher = torch.nn.Linear(24, 4).requires_grad_(False)

    def forward(self, x):
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.head.weight.data
        return super().forward(x)


def test_a_step_that_moves_weights_runs_once_or_else_stops():
    job = Job(losses.mean, Distilling)
    assert "model" not in assert_own_update("Lightning", job).result.recomputed
    with pytest.raises(torch.OutOfMemoryError, match="changes weights or large buffers"):
        assert_own_update("Guard", job, first_short_update=2)


def test_hooks_that_update_inside_the_backward_pass_see_one_gradient_for_each_batch():
    def make():
        model = small_model()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad.sign() / 100))
        return model

    assert is_recomputed(assert_own_update("Lightning", Job(losses.mean, make)))


def test_cuda_graphs_get_no_second_backward_pass():
    job = Job(losses.mean, lambda: torch.compile(small_model(), mode="reduce-overhead"))
    with torch.compiler.set_stance("force_eager"):
        assert is_recomputed(assert_own_update("Guard", job))


class Adversarial(pl.LightningModule):
    """Manual optimization. The critic's gradients add up over two batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = small_model().double(), losses.Model(depth=3).double()

    def training_step(self, batch, index):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(batch["x"]).repeat(1, 1, 2)
        self.manual_backward((self.critic(fake.detach()).mean() - self.critic(batch["x"]).mean()).square())
        if index % 2:
            for_critic.step()
            for_critic.zero_grad()
        self.toggle_optimizer(for_generator)
        for_generator.zero_grad()
        self.manual_backward(self.critic(fake).mean().square())
        for_generator.step()
        self.untoggle_optimizer(for_generator)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01, momentum=0.9) for part in (self.generator, self.critic)]


@pytest.mark.parametrize("first_short_batch", [0, 2, 3])
def test_a_step_that_makes_its_own_updates_keeps_them(first_short_batch):
    def fit(limit, *callbacks):
        def squeeze(trainer, module, batch, index):
            budget.limit = limit if index >= first_short_batch else 10**9

        fitter = lightning_trainer(pl.callbacks.LambdaCallback(on_train_batch_start=squeeze), *callbacks, max_epochs=1)
        model, rows = Adversarial(), losses.rows_of(32 * 6)
        with Budget(10**9 if first_short_batch else limit) as budget:
            fitter.fit(model, DataLoader(rows, 32))
        return [model.state_dict(), fitter.global_step], budget

    own, whole = fit(10**9)
    ours, budget = fit(0.45 * whole.peak, BatchFit(effective_batch_size="keep"))
    torch.testing.assert_close(ours, own, rtol=0, atol=1e-12)
    assert budget.errors


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("loss", [losses.token_mean, losses.dice], ids=["parts", "recomputed"])
def test_no_batch_waits_for_the_garbage_collector(trainer, loss):
    def collate(rows):
        alive.append(sum(batch() is not None for batch in batches))
        batches.append(weakref.ref((batch := default_collate(rows))["x"]))
        return batch

    def noted_loss(model, batch):
        if model.updates == 2:
            gc.collect(), gc.disable(), alive.clear(), batches.clear()
        return loss(model, batch)

    alive, batches = [], []
    job = Job(noted_loss, small_model, losses.rows_of(32)[:32] * 9, collate=collate)
    limit = 0.6 * run(trainer, Job(loss, small_model)).budget.peak
    try:
        assert run(trainer, job, limit, first_short_update=1).recoveries
    finally:
        gc.enable()
    assert max(alive) <= 3  # the trainers read ahead


def faded_in_mixup(model, batch):
    x = batch["x"]
    return losses.mean(model, {"x": x + 0.1 * max(0, model.updates - 2) * torch.cat([x[1:], x[:1]])})


def installed(function, folder):
    """As if it came from a package."""
    code = function.__code__.replace(co_filename=str(folder / "site-packages" / "recipe.py"))
    return types.FunctionType(code, function.__globals__)


@pytest.mark.parametrize("where", ["without a branch", "in a package", "compiled", "under a debugger"])
def test_inputs_that_begin_to_mix_in_mid_run(where, tmp_path):
    loss = {
        "without a branch": faded_in_mixup,
        "in a package": installed(losses.late_mixup, tmp_path),
        "compiled": torch.compile(losses.late_mixup, backend="aot_eager"),
    }.get(where, losses.late_mixup)
    earlier = sys.gettrace()
    sys.settrace((lambda *_: None) if where == "under a debugger" else earlier)
    try:
        assert_own_update("Guard", Job(loss, small_model))
    finally:
        sys.settrace(earlier)
