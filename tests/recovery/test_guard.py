"""A hand-written loop under `Guard` ends with the weights of the undisturbed loop."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import batchfit
from tools.rig.failing import FailingAt, Narrow

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")


def net(narrow=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), narrow or Narrow(), nn.Linear(8, 3)).double()


def batches(count=4, rows=21):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(rows, 4, generator=generator).double(), torch.randint(3, (rows,), generator=generator))
        for _ in range(count)
    ]


def mean_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def summed_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def padded_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[2])


def train(model, compute_loss, data, guarded=True, accumulation=1, scaler=None, around=None, **options):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    guard = batchfit.Guard(model, compute_loss, scaler=scaler, **options) if guarded else None
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for index, batch in enumerate(data):
        with around(index) if around else contextlib.nullcontext():
            if guarded:
                losses.append(guard.backward(batch, 1 / accumulation))
            else:
                losses.append(compute_loss(model, batch))
                scaler.scale(losses[-1] / accumulation).backward()
        if (index + 1) % accumulation == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 2)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return guard, [model.state_dict(), [loss.detach() for loss in losses]]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-12)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("compute_loss", [mean_loss, summed_loss, padded_loss])
def test_parts_make_the_whole_batchs_update(compute_loss, accumulation, in_backward):
    data = [(x, y, y.masked_fill(x[:, 0] > 0, -100)) for x, y in batches()]

    def run(model, guarded):
        return train(model, compute_loss, data, guarded, accumulation, torch.amp.GradScaler("cpu"))

    guard, outcome = run(net(Narrow(8, in_backward)), True)
    assert_same(outcome, run(net(), False)[1])
    assert guard.recoveries == [batchfit.Recovery(step=0, rows=21, parts=4)]


class Generated(nn.Module):
    """Layers that are shared, skipped over, checkpointed, frozen or unused, and a loss with a weight outside."""

    def __init__(self, seed):
        super().__init__()
        choices = random.Random(seed)
        torch.manual_seed(seed)
        self.first, self.unused = nn.Embedding(5, 4), nn.Linear(4, 4)
        self.layers = nn.ModuleList(choices.choice([nn.Linear(4, 4), nn.LayerNorm(4)]) for _ in range(3))
        self.layers[2].requires_grad_(choices.random() < 0.7)
        self.path = [(choices.randrange(3), choices.choice(["plain", "skip", "checkpoint"])) for _ in range(4)]
        self.double()

    def forward(self, x, y):
        x = x + self.first(y)
        for index, way in self.path:
            layer = self.layers[index]
            x = (checkpoint(layer, x, use_reentrant=False) if way == "checkpoint" else layer(x)).tanh() + x * (
                way == "skip"
            )
        return x.square().mean(1)


@pytest.mark.parametrize("seed", range(4))
def test_an_error_at_every_op_of_a_step_leaves_the_undisturbed_weights(seed):
    original, data, reduce = Generated(seed), batches(2, rows=5 + seed), (torch.mean, torch.sum)[seed % 2]

    def run(guarded, failing=None):
        outside = torch.ones((), dtype=torch.float64, requires_grad=True)
        guard, outcome = train(
            copy.deepcopy(original),
            lambda model, batch: reduce(model(*batch) * outside),
            data,
            guarded,
            accumulation=1 + seed // 2,
            around=lambda index: failing if failing and index == 1 else contextlib.nullcontext(),
        )
        return guard, [*outcome, outside.grad]

    undisturbed = run(False)[1]
    for op in itertools.count(1):
        guard, outcome = run(True, failing := FailingAt(op, torch.OutOfMemoryError()))
        assert_same(outcome, undisturbed)
        if failing.ops_left > 0:
            break
        assert [recovery.step for recovery in guard.recoveries] == [1]
    assert op > 50


def test_reentrant_checkpointing():
    def compute_loss(model, batch):
        return checkpoint(model[1:], model[0](batch[0]), use_reentrant=True).square().mean()

    assert_same(
        train(net(Narrow(8, True)), compute_loss, batches())[1], train(net(), compute_loss, batches(), False)[1]
    )


def test_a_gradient_penalty():
    def compute_loss(model, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    assert_same(train(net(Narrow(8)), compute_loss, batches())[1], train(net(), compute_loss, batches(), False)[1])


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_loss_is_still_told_a_sum_or_a_mean(reduce, seed):
    def compute_loss(model, batch):
        return reduce((model(batch[0])[:, 0] + torch.randn(len(batch[0]))).square())

    model, (batch,) = net(Narrow(32)), batches(1, rows=64)
    torch.manual_seed(seed)
    loss = batchfit.Guard(model, compute_loss).backward(batch)
    assert 0.55 < loss / (64 if reduce is torch.sum else 1) < 1.8


def test_statistics_and_random_numbers_move_once_when_the_backward_pass_fails():
    def run(narrow, guarded):
        model = nn.Sequential(net(narrow), nn.BatchNorm1d(3).double(), nn.Dropout())
        train(model, mean_loss, batches(1), guarded)
        return dict(model.named_buffers()), torch.rand(1)

    assert_same(run(Narrow(8, True), True), run(None, False))


def sizes_of_steps(limits, rows):
    """The first size that each step ran, where a step may take `limits[step]` rows."""
    narrow, sizes = Narrow(), collections.defaultdict(list)
    guard = batchfit.Guard(
        net(narrow), lambda model, batch: sizes[step].append(len(batch[0])) or mean_loss(model, batch)
    )
    for step, narrow.rows in enumerate(limits):
        guard.backward(batches(1, rows[step])[0])
    return guard, [seen[0] for seen in sizes.values()]


def test_heavy_batches_are_split_beforehand_and_light_ones_are_not():
    guard, sizes = sizes_of_steps([12] * 5, [20, 10, 20, 12, 30])
    assert (sizes, len(guard.recoveries)) == ([20, 10, 10, 12, 10], 1)


def test_whole_batches_are_tried_at_growing_intervals_and_come_back():
    guard, sizes = sizes_of_steps([10] * 40 + [20] * 60, [20] * 100)
    assert [recovery.step for recovery in guard.recoveries] == [0, 5, 14, 31]
    assert sizes[32:] == [10] * 32 + [20] * 36


def test_it_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sizes_of_steps([20] * 3 + [5] * 20, [20] * 23)
        train(net(Narrow(8)), mean_loss, batches(), verbose=False)
    (message,) = (str(warning.message) for warning in caught)
    assert message.startswith("At training step 3 a batch of 20 rows ran out of memory. batchfit ran it in 4 parts")
    assert message.endswith("No row is lost.")


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    paths: list
    epoch: int


class Encoding(collections.UserDict):
    def inputs(self):
        return self["x"]


class Opaque:
    def __init__(self, x):
        self.x = x


def split_opaque(batch, rows):
    return [Opaque(x) for x in batch.x.split(rows)]


def ragged(x):
    return [row.repeat(1 + index % 3, 1) for index, row in enumerate(x)]


LAYOUTS = {
    "tensor": (lambda x: x, lambda batch: batch),
    "list of columns": (lambda x: [x, x], lambda batch: batch[1]),
    "nested dict": (lambda x: {"in": {"x": x, "positions": x[:1]}, "task": "a"}, lambda batch: batch["in"]["x"]),
    "dataclass": (lambda x: Sample(x, ["a.png"] * len(x), 3), lambda batch: batch.x[: len(batch.paths)]),
    "tokenizer output": (lambda x: Encoding(x=x), Encoding.inputs),
    "views": (lambda x: [[x, x], x[:, 0]], lambda batch: batch[0][1]),
    "detection": (
        lambda x: (tuple(row.expand(3, 2, 4) for row in x), tuple({"boxes": boxes} for boxes in ragged(x))),
        lambda batch: torch.stack([image[2, 0] + own["boxes"][0] for image, own in zip(*batch, strict=True)]),
    ),
    "list of records": (lambda x: [{"x": row} for row in x], lambda batch: torch.stack([row["x"] for row in batch])),
    "jagged": (
        lambda x: torch.nested.nested_tensor(ragged(x), layout=torch.jagged),
        lambda batch: torch.stack([row[0] for row in batch.unbind()]),
    ),
    "sparse": (lambda x: x.to_sparse(), lambda batch: batch.to_dense()),
    "split_batch": (Opaque, lambda batch: batch.x),
}


@pytest.mark.parametrize(
    ("layout", "rows"),
    [*itertools.product(LAYOUTS, [9]), *itertools.product(["list of columns", "views", "detection"], [2, 3, 4])],
)
def test_layouts(layout, rows):
    pack, unpack = LAYOUTS[layout]
    data, split_batch = [pack(x) for x, _ in batches(2, rows)], split_opaque if layout == "split_batch" else None

    def compute_loss(model, batch):
        return model(unpack(batch)).square().mean()

    # Where no two rows pass together there is nothing to check, and parts need the user's word.
    word = "mean" if rows < 4 else "auto"
    guard, outcome = train(net(Narrow(rows // 2)), compute_loss, data, split_batch=split_batch, loss_reduction=word)
    assert_same(outcome, train(net(), compute_loss, data, False)[1])
    assert (guard.recoveries[0].rows, guard.recoveries[0].way) == (rows, "parts")


@pytest.mark.parametrize(
    ("pack", "cause"),
    [(Opaque, "rows of this Opaque"), (lambda x: Opaque and (x, torch.zeros(50, 6)), r"differ .* rows \(21, 50\)")],
)
def test_a_batch_that_cannot_be_split_is_recomputed_or_else_raises_the_frameworks_error(pack, cause):
    def compute_loss(model, batch):
        return narrow(model(batch.x if pack is Opaque else batch[0])).sum()

    data, narrow = [pack(x) for x, _ in batches()], Narrow()
    guard, outcome = train(net(Narrow(8)), compute_loss, data)
    assert_same(outcome, train(net(), compute_loss, data, guarded=False)[1])
    assert guard.recoveries[0].way == "recomputed"
    narrow.rows = 8
    with pytest.raises(torch.OutOfMemoryError, match=f"{cause}.* Pass split_batch="):
        train(net(), compute_loss, data)


def test_a_split_batch_that_loses_rows_is_refused():
    def lossy(batch, rows):
        return list(zip(batch[0].split(rows), batch[1].split(rows), strict=True))[: None if rows == 1 else 1]

    with pytest.raises(batchfit.InputError, match="must keep every row"):
        train(net(Narrow(8)), mean_loss, batches(), split_batch=lossy)


@pytest.mark.parametrize(("rows", "said", "word"), [(0, "a single row", "auto"), (1, "two rows", "mean")])
def test_when_no_part_fits_the_frameworks_error_says_so(rows, said, word):
    model = nn.Sequential(net(Narrow(rows)), nn.BatchNorm1d(3).double())
    with pytest.raises(torch.OutOfMemoryError, match=f"even {said} runs? out of memory. No batch size helps"):
        train(model, mean_loss, batches(rows=16), loss_reduction=word)
    assert all(weight.requires_grad for weight in model.parameters())


def test_other_errors_pass_untouched():
    with pytest.raises(ZeroDivisionError) as caught:
        train(net(), lambda model, batch: 1 / 0, batches())
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"model": mean_loss}, "not a torch.nn.Module"),
        ({"compute_loss": nn.MSELoss}, "is no function"),
        ({"scaler": True}, "not a torch.amp.GradScaler"),
        ({"loss_reduction": "average"}, "loss_reduction='average' is not known"),
        ({"split_batch": 2}, "split_batch=2"),
        ({"compute_loss": lambda model, batch: model(batch[0])}, r"shape \[21, 3\]"),
    ],
)
def test_bad_input(arguments, said):
    with pytest.raises(batchfit.InputError, match=said):
        batchfit.Guard(**{"model": net(), "compute_loss": mean_loss} | arguments).backward(batches()[0])


def test_a_guard_that_is_dropped_leaves_no_hook():
    train(model := net(), mean_loss, batches())
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())


@pytest.mark.parametrize(
    "padded", [[range(14, 21)], [range(11, 21)], [range(11)], [range(0), range(0, 21, 3)], [range(0), range(11)]]
)
def test_a_mean_over_tokens_is_seen_wherever_the_padding_lies(padded):
    data = [
        (x, y, y.index_fill(0, torch.tensor(rows, dtype=torch.int64), -100))
        for (x, y), rows in zip(batches(), padded, strict=False)
    ]
    assert_same(train(net(Narrow(11)), padded_loss, data)[1], train(net(), padded_loss, data, guarded=False)[1])


def test_a_sum_that_is_zero_on_the_first_rows_is_still_a_sum():
    def weighted_loss(model, batch):
        return (nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).sum()

    data = [(x, y, torch.arange(21).ge(12).double()) for x, y in batches()]
    assert_same(train(net(Narrow(6)), weighted_loss, data)[1], train(net(), weighted_loss, data, guarded=False)[1])


@pytest.mark.parametrize(
    "change",
    [lambda batch: batch.update(x=batch["x"] / 3), lambda batch: batch["x"].div_(3), lambda batch: batch.pop("z")],
    ids=["rebinding", "in place", "popping"],
)
def test_a_step_may_change_its_batch_before_it_fails(change):
    def compute_loss(model, batch):
        change(batch)
        return mean_loss(model, (batch["x"], batch["y"]))

    def data():
        return [{"x": x, "y": y, "z": y + 1} for x, y in [*batches(1, 6), *batches()]]

    guard, outcome = train(net(Narrow(6)), compute_loss, data())
    assert_same(outcome, train(net(), compute_loss, data(), guarded=False)[1])
    assert guard.recoveries


def test_a_batch_that_was_written_to_unforeseen_is_not_run_again():
    guard = batchfit.Guard(net(Narrow(6)), lambda model, batch: mean_loss(model, (batch[0].div_(3), batch[1])))
    with pytest.raises(torch.OutOfMemoryError, match="already changed it in place"):
        guard.backward(batches()[0])


def test_weights_can_be_swapped():
    guard = batchfit.Guard(model := net(), mean_loss)
    guard.backward(batches()[0])
    torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.zeros(8).double()))
    assert not model[0].bias.any()


def test_a_large_tensor_of_bytes_on_the_model_is_compared_without_a_wider_copy():
    model = torch.nn.Linear(4, 1)
    model.table = torch.ones(8 << 20, dtype=torch.uint8)

    def loss(model, x):
        return Narrow(rows=4)(model(x)).square().mean()

    with torch.profiler.profile(profile_memory=True) as profile:
        (guard := batchfit.Guard(model, loss, verbose=False)).backward(torch.rand(8, 4))
    assert [recovery.way for recovery in guard.recoveries] == ["parts"]
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= model.table.nbytes
