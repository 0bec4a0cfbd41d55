"""Objects from `accelerator.prepare` and `fabric.setup` give what the bare ones do."""

import copy
import types

import accelerate
import lightning.fabric
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchfit
from tools.rig.failing import Narrow

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
both = pytest.mark.parametrize("library", ["accelerate", "fabric"])


@pytest.fixture(autouse=True)
def without_an_earlier_accelerator():
    accelerate.state.AcceleratorState._reset_state(True)
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def job(library, rows=10**9, precision=None, accumulation=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 256), Narrow(rows), nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    loader = DataLoader(TensorDataset(torch.randn(200, 4), torch.randn(200, 1)), 4)
    schedule, backward = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.Tensor.backward
    if library == "accelerate":
        owner = accelerate.Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=accumulation)
        model, optimizer, loader, schedule = owner.prepare(model, optimizer, loader, schedule)
        backward = owner.backward
    elif library == "fabric":
        owner = lightning.fabric.Fabric(accelerator="cpu", precision=precision and f"{precision}-mixed")
        (model, optimizer), loader = owner.setup(model, optimizer), owner.setup_dataloaders(loader)
        backward = owner.backward
    return types.SimpleNamespace(model=model, optimizer=optimizer, loader=loader, schedule=schedule, backward=backward)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def search(made, **options):
    return batchfit.find_max_batch(made.model, made.loader, optimizer=made.optimizer, loss_fn=nn.MSELoss(), **options)


@both
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_the_call_gives_the_bare_answer_and_leaves_no_trace(library, precision):
    wrapped, bare = job(library, 40, precision), job(None, 40)
    before = copy.deepcopy([wrapped.model.state_dict(), wrapped.optimizer.state_dict()["state"]])
    found, expected = search(wrapped), search(bare)
    assert (found.batch_size, found.lr_factor, found.lr_reason) == (expected.batch_size, 9, expected.lr_reason)
    torch.testing.assert_close([wrapped.model.state_dict(), wrapped.optimizer.state_dict()["state"]], before)


@both
def test_trials_run_in_the_wrappers_precision(library):
    made, seen = job(library, 8, "bf16"), set()
    next(layer for layer in made.model.modules() if isinstance(layer, Narrow)).register_forward_hook(
        lambda _, __, output: seen.add(output.dtype)
    )
    search(made)
    assert seen == {torch.bfloat16}


def test_accelerates_accumulation_counts_in_the_effective_batch():
    result = search(job("accelerate", 40, accumulation=2))
    assert (result.effective_batch_size, result.base_batch_size) == (72, 8)


@both
def test_a_step_function(library):
    made = job(library, 40, "bf16")

    def step(size):
        made.backward(loss_of(made.model, (torch.ones(size, 4), torch.ones(size, 1))))
        made.optimizer.step()
        made.schedule.step()

    result = batchfit.find_max_batch(step, made.loader, state=[made.model, made.optimizer, made.schedule])
    assert (result.batch_size, result.lr_factor) == (36, 9)
    assert (made.optimizer.param_groups[0]["lr"], dict(made.optimizer.state)) == (0.01, {})


@both
def test_explain(library):
    def report(made):
        return batchfit.explain(
            made.model, made.loader, batch_size=4096, optimizer=made.optimizer, loss_fn=nn.MSELoss()
        )

    found, expected = report(job(library)), report(job(None))
    assert (found.weights_bytes, found.optimizer_bytes) == (expected.weights_bytes, expected.optimizer_bytes)
    assert found.peak_bytes == pytest.approx(expected.peak_bytes, rel=0.02)


@both
def test_rebatch_keeps_the_wrapper_and_the_original(library):
    resized = batchfit.rebatch(loader := job(library).loader, 32)
    assert type(resized) is type(loader)
    assert ([len(x) for x, _ in resized], len(resized)) == ([32] * 6 + [8], 7)
    assert {len(x) for x, _ in loader} == {4}


def test_rebatch_keeps_a_ranks_share():
    loader = accelerate.data_loader.prepare_data_loader(DataLoader(range(16), 2), num_processes=2, process_index=1)
    assert [batch.tolist() for batch in batchfit.rebatch(loader, 4)] == [[4, 5, 6, 7], [12, 13, 14, 15]]


@both
def test_the_rate_stays_scaled(library):
    made = job(library)
    assert batchfit.scale_learning_rate(made.optimizer, base_batch_size=4, effective_batch_size=16) == 4
    made.optimizer.step()
    made.schedule.step()
    assert made.optimizer.param_groups[0]["lr"] == pytest.approx(0.02)


@pytest.mark.parametrize(("library", "accumulation"), [("accelerate", 1), ("accelerate", 2), ("fabric", 1)])
def test_the_guard_takes_the_place_of_the_wrappers_backward(library, accumulation):
    guarded, plain = (job(library, rows, "bf16", accumulation) for rows in (2, 99))
    batchfit.Guard(guarded.model, loss_of).backward(batch := next(iter(plain.loader)))
    plain.backward(loss_of(plain.model, batch))
    gradients = ([weight.grad for weight in made.model.parameters()] for made in (guarded, plain))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)


def test_the_guard_scales_as_the_wrapper_would():
    fabric = lightning.fabric.Fabric(
        accelerator="cpu",
        plugins=lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0)),
    )
    batchfit.Guard(model := fabric.setup(nn.Linear(1, 1)), lambda model, x: model(x).mean()).backward(torch.ones(2, 1))
    assert model.bias.grad.item() == 64


class Detector(nn.Module):
    """As torchvision's: lists of images and targets, a dict of losses in training, and detections otherwise."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(4, 4), Narrow(20))

    def forward(self, images, targets=None):
        boxes = self.head(torch.stack([image.mean((1, 2)) for image in images]))
        if not self.training:
            return [{"boxes": box} for box in boxes]
        return {"loss_box": (boxes[0] - targets[0]["boxes"]).abs().mean(), "loss_class": boxes.square().mean()}


def test_a_dict_of_losses_needs_no_compute_loss():
    rows = [(torch.ones(4, 5 + row % 3, 5), {"boxes": torch.ones(1 + row % 2, 4)}) for row in range(60)]
    loader = DataLoader(rows, 2, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    result = batchfit.find_max_batch(Detector(), loader, val_data=loader)
    assert (result.batch_size, result.val_batch_size) == (18, 18)


def test_accelerates_count_of_steps_is_put_back():
    owner = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = owner.prepare(nn.Linear(1, 1))

    def step(size):
        with owner.accumulate(model):
            owner.backward(model(torch.ones(size, 1)).mean())

    batchfit.find_max_batch(step, state=[model], max_batch_size=8)
    assert (owner.step, owner.sync_gradients) == (0, True)


def test_a_loader_that_skips_batches_is_refused():
    with pytest.raises(batchfit.InputError, match="cannot be resized"):
        batchfit.rebatch(accelerate.skip_first_batches(job("accelerate").loader, 10), 8)
