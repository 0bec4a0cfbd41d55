"""What is recomputed, and that the model and its hooks notice no more than they must."""

import collections
import copy
import functools
import inspect
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import batchfit
from tests.exact.runs import TRAINERS, Job, assert_own_update, distance, is_recomputed, run
from tools.rig import losses
from tools.rig.failing import Budget

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")


def seeded(make):
    return lambda: (torch.manual_seed(0), make())[1]


def flat_with_batch_norm():
    layers = [(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16), nn.ReLU(inplace=True)) for _ in range(16)]
    return nn.Sequential(nn.Linear(8, 48), *(layer for group in layers for layer in group), nn.Linear(48, 4))


class Carrying(losses.Model):
    """Its blocks move state, draw from Python's generator, and hand a term to the loss on the side."""

    def __init__(self):
        super().__init__(depth=10)
        self.blocks = nn.ModuleList(map(Stateful, self.blocks))


class Stateful(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.calls = block, 0
        nn.utils.parametrizations.spectral_norm(block.up)

    def forward(self, x):
        self.calls += 1
        self.penalty = (x := self.block(x * (1 + random.random() / 10 + self.calls / 100))).square().mean()
        return x


class Checkpointed(losses.Model):
    def __init__(self, is_reentrant):
        super().__init__(depth=4)
        self.is_reentrant = is_reentrant

    def forward(self, x):
        x = self.first(x)
        for block in (*self.blocks, *self.blocks):
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return self.head(x)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(8, 24, 2), nn.Linear(24, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def with_penalties(model, batch):
    return losses.dice(model, batch) + sum(block.penalty for block in model.blocks) / 100


def time_first(rows):
    return {"x": torch.stack([row["x"] for row in rows], 1)}


def with_prototypes(rows):
    return {"x": torch.stack([row["x"] for row in rows]), "prototypes": torch.arange(128.0).view(32, 4).sin().double()}


def to_prototypes(model, batch):
    return (losses.pooled(model, batch["x"]) @ batch["prototypes"].T).logsumexp(1).mean()


def four_crops(rows):
    return {"x": torch.stack([row["x"] for row in rows]).view(1, -1, 16, 8)}


class Trimming(losses.Model):
    def forward(self, x, lengths):
        return super().forward(x[:, : int(lengths.max())]).mean(1)


def longest_first(rows):
    return {"x": torch.stack([row["x"] for row in rows]), "lengths": torch.tensor([16] * 8 + [9] * 23 + [16])}


class WithCapacity(losses.Model):
    def forward(self, x):
        is_served = (x[..., 0] > 0).flatten().cumsum(0).view(len(x), -1, 1) <= 200
        return super().forward(x) * is_served


class WithALateTerm(losses.Model):
    term = 0

    def forward(self, x):
        scores = super().forward(x)
        if self.updates > 3:
            self.term = scores.square().mean()
        return scores


class Gated(nn.Module):
    """Time comes first, and the gate hides that attention mixes it."""

    def __init__(self):
        super().__init__()
        self.attention, self.gate = nn.MultiheadAttention(8, 2), nn.Parameter(torch.zeros(()))
        self.rest = losses.Model(depth=3)

    def forward(self, x):
        return self.rest(x + self.gate * self.attention(x, x, x)[0])


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = (
            losses.Model(width=8, depth=2),
            losses.Model(width=96, depth=1).requires_grad_(False),
        )


def to_the_teacher(model, batch):
    return (losses.pooled(model.student, batch["x"]) @ losses.pooled(model.teacher, batch["x"]).T).logsumexp(1).mean()


def spread(scores):
    scores = F.normalize(scores)
    return (scores @ scores.T).logsumexp(1).mean()


def of_hidden_states(model, batch):
    return model(batch["tokens"], output_hidden_states=True).hidden_states[-2].sin().mean()


def short_rows(count):
    return [{"tokens": row["tokens"][:24]} for row in long_rows(count)]


JOBS = {
    "trimmed to the longest row": lambda: Job(
        lambda model, batch: spread(model(**batch)), functools.partial(Trimming, depth=10), collate=longest_first
    ),
    "experts with a capacity": lambda: Job(losses.mean, functools.partial(WithCapacity, depth=10)),
    "a gate at zero": lambda: Job(lambda model, batch: spread(model(batch["x"])[0]), seeded(Gated), collate=time_first),
    "a frozen teacher": lambda: Job(to_the_teacher, Taught),
    "a flat Sequential with BatchNorm": lambda: Job(losses.classes, seeded(flat_with_batch_norm)),
    "blocks with state": lambda: Job(with_penalties, Carrying),
    "checkpointed": lambda: Job(losses.dice, functools.partial(Checkpointed, False)),
    "checkpointed, reentrant": lambda: Job(losses.dice, functools.partial(Checkpointed, True)),
    "time first": lambda: Job(
        lambda model, batch: model(batch["x"]).sin().mean(), seeded(TimeFirst), collate=time_first
    ),
    "as many prototypes as rows": lambda: Job(to_prototypes, collate=with_prototypes),
    "crops of one volume": lambda: Job(lambda model, batch: model(batch["x"][0]).sin().mean(), collate=four_crops),
}


@pytest.mark.parametrize("first_short_update", [0, 2])
@pytest.mark.parametrize("name", JOBS)
def test_the_update_and_the_buffers_are_the_own(name, first_short_update):
    assert is_recomputed(assert_own_update("Guard", JOBS[name](), first_short_update=first_short_update))


@pytest.mark.parametrize("name", ["a flat Sequential with BatchNorm", "time first", "crops of one volume"])
def test_from_the_start_of_a_fit(name):
    assert assert_own_update("Lightning", JOBS[name]()).result.recomputed


def test_a_module_that_begins_to_hand_the_loss_a_term_is_no_longer_run_by_rows():
    job = Job(lambda model, batch: losses.dice(model, batch) + model.term, functools.partial(WithALateTerm, depth=12))
    assert_own_update("Guard", job, share=0.35)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_hooks_that_a_library_installs_at_the_first_pass_are_installed_once(trainer):
    job = Job(of_hidden_states, functools.partial(llama, num_hidden_layers=3), short_rows(64))
    own = run(trainer, job)
    assert distance(run(trainer, job, 0.45 * own.budget.peak), own, job) < 1e-5  # it computes norms in float32


class Capturing(losses.Model):
    """It wraps its blocks for one pass, and leaves them so if that fails, as transformers 4 does for hidden states."""

    def forward(self, x):
        outputs, forwards = [], [block.forward for block in self.blocks]
        for block, forward in zip(self.blocks, forwards, strict=True):
            block.forward = lambda x, forward=forward: outputs.append(forward(x)) or outputs[-1]
        scores = super().forward(x)
        for block, forward in zip(self.blocks, forwards, strict=True):
            block.forward = forward
        return scores + outputs[0][..., :4]


@pytest.mark.parametrize("loss", [losses.mean, losses.dice], ids=lambda loss: loss.__name__)
def test_a_wrapper_that_a_failed_pass_leaves_behind_is_removed(loss):
    ours = assert_own_update("Guard", Job(loss, functools.partial(Capturing, depth=8)))
    assert all(inspect.ismethod(block.forward) for block in ours.model.blocks)


def test_a_cache_that_the_step_does_not_use_is_no_obstacle_to_rows():
    def loss(model, batch):
        return spread(model.model(batch["tokens"]).last_hidden_state[:, -1])

    job = Job(loss, functools.partial(llama, num_hidden_layers=3), short_rows(64))
    own = run("Guard", job)
    assert distance(run("Guard", job, 0.2 * own.budget.peak), own, job) < 1e-5


def test_outputs_that_a_module_adds_to_its_input_are_freed_once_they_are_joined():
    outputs, alive = weakref.WeakSet(), []

    class Filling(losses.Model):
        def forward(self, features):
            features["tokens"] = super().forward(features["x"])
            outputs.add(features["tokens"].untyped_storage())
            return features

    def loss(model, batch):
        tokens = model({"x": batch["x"]})["tokens"]
        alive.append(len(outputs))
        return spread(tokens.mean(1))

    assert_own_update("Guard", Job(loss, functools.partial(Filling, depth=2)), share=0.25)
    assert alive[-1] == 0


def test_a_small_shortage_recomputes_few_blocks_and_keeps_the_dropout_masks():
    def make():
        model = losses.Model(depth=8)
        for block in model.blocks:
            block.norm = nn.Sequential(block.norm, nn.Dropout(0.2))
        return model

    recomputed = assert_own_update("Lightning", Job(losses.dice, make), share=0.95).result.recomputed
    assert 0 < len(recomputed) < 8
    assert all(name.startswith("model.blocks.") for name in recomputed)


def test_hooks_see_each_batch_once_and_the_model_is_as_it_was():
    model, seen = losses.Model(depth=8).double(), collections.defaultdict(list)
    batch, before = torch.utils.data.default_collate(losses.rows_of(32)), pickle.dumps(model)

    def loss(model, batch):
        return losses.dice(model, batch) + seen["features"].pop().square().mean()

    hooks = [
        model.register_forward_hook(lambda _, inputs, output: seen["rows"].append(len(output))),
        model.blocks[6].register_forward_hook(lambda _, inputs, output: seen["features"].append(output)),
    ]
    with Budget() as whole:
        expected = torch.autograd.grad(loss(model, batch), list(model.parameters()))
    guard = batchfit.Guard(model, loss)
    with Budget(0.5 * whole.peak):
        guard.backward(batch)
        seen.clear(), model.zero_grad()
        guard.backward(batch)
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
    assert (seen, guard.recoveries[0].way) == ({"rows": [32], "features": []}, "recomputed")
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    assert len(pickle.dumps(model)) == len(before)
    assert not any("forward" in vars(module) for module in model.modules())


def llama(**config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 12, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes | config))


def language_modelling(model, batch):
    return model(batch["tokens"], labels=batch["tokens"]).loss


def long_rows(count):
    return [{"tokens": row} for row in torch.randint(16, (count, 192), generator=torch.Generator().manual_seed(0))]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_model_of_which_no_row_fits(trainer):
    job = Job(language_modelling, llama, long_rows(2), size=1)
    assert is_recomputed(assert_own_update(trainer, job, share=0.5))


def test_the_call_says_what_would_fit_and_advises_nothing_that_was_tried():
    def search(limit):
        arguments = {"compute_loss": language_modelling, "optimizer": torch.optim.SGD(model.parameters())}
        with pytest.raises(batchfit.NothingFitsError) as caught:
            batchfit.find_max_batch(
                model, sample={"tokens": long_rows(1)[0]["tokens"][None]}, memory_limit=limit, **arguments
            )
        return str(caught.value)

    model = llama()
    before = copy.deepcopy(model.state_dict())
    assert "It does fit with model.layers.0" in search("3MiB")
    assert "was tried" in (hopeless := search("600KiB"))
    assert "activation checkpointing" not in hopeless
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Stem(nn.Module):
    """Nothing but BatchNorm's own layer could be recomputed."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.norm = nn.Parameter(torch.randn(8, 64)), nn.BatchNorm1d(16)

    def forward(self, x):
        return F.gelu(self.norm(x @ self.weight)).sin().cos()[..., :4]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_batch_norm_sees_parts_of_32_rows_only_where_recomputing_is_not_enough(trainer):
    job = Job(losses.classes, Stem, losses.rows_of(256), size=128)
    own = run(trainer, job)
    ours = run(trainer, job, 0.45 * own.budget.peak)
    assert ours.model.norm.num_batches_tracked == 2
    if ours.result:
        assert "BatchNorm sees 32 rows at a time, as it would on several GPUs" in str(ours.result)
    else:
        assert ours.recoveries[0].parts == 4
    stopped = batchfit.NothingFitsError if ours.result else torch.OutOfMemoryError
    small = Job(losses.classes, Stem, losses.rows_of(64))
    with pytest.raises(stopped, match=r'(?s)BatchNorm normalises each row.*loss_reduction="mean"'):
        run(trainer, small, limit := 0.45 * (own := run(trainer, small)).budget.peak)
    small.options = {"loss_reduction": "mean"}
    assert 0 < distance(run(trainer, small, limit), own, small) < 0.5


def test_max_batch_size_bounds_the_rows_in_the_model_of_a_batch_that_stays_whole():
    class Noting(losses.Model):
        def forward(self, x):
            most[0] = max(most[0], len(x) * (self.updates > 0))
            return super().forward(x)

    job, most = Job(losses.in_batch_negatives, Noting, options={"max_batch_size": 8}), [0]
    ours = run("Lightning", job, 10**9)
    assert (most, ours.result.recomputed) == ([8], ("model",))
    assert distance(ours, run("Lightning", job), job) < 1e-10


@pytest.mark.parametrize("loss", [losses.classes, losses.dice, losses.batch_norm], ids=lambda loss: loss.__name__)
def test_a_compiled_model_stays_compiled(loss):
    runs, has_batch_norm = [], loss is losses.batch_norm

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: (runs.append(1), compiled(*arguments))[1]

    torch.compiler.reset()
    model = losses.Model(has_batch_norm, depth=10 if has_batch_norm else 3).double()
    plain, batch = copy.deepcopy(model), torch.utils.data.default_collate(losses.rows_of(32))
    with Budget() as whole:
        for _ in range(4):
            loss(plain, batch).backward()
    guard = batchfit.Guard(torch.compile(model, backend=backend), loss)
    with Budget(0.5 * whole.peak):
        for _ in range(4):
            before = len(runs)
            guard.backward(batch)
    assert guard.recoveries
    assert len(runs) > before
    torch.testing.assert_close(
        *([[weight.grad for weight in one.parameters()], one.state_dict()] for one in (model, plain))
    )
