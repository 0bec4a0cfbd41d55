import pickle

import lightning
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

import batchfit
from tools.timm_schedulers import CosineLRScheduler


def two_groups(kind, rate=0.01):
    return kind([{"params": [nn.Parameter(torch.ones(1, 1))], "lr": each} for each in (rate, rate / 10)])


@pytest.mark.parametrize(
    ("kind", "scaling", "factor"),
    [
        (torch.optim.SGD, "auto", 16),
        (torch.optim.AdamW, "auto", 4),
        (torch.optim.RMSprop, "auto", 4),
        (torch.optim.Adafactor, "auto", 4),
        *([(torch.optim.Muon, "auto", 4)] if hasattr(torch.optim, "Muon") else []),  # the oldest torch has none
        *((type(name, (torch.optim.Adagrad,), {}), "auto", 4) for name in ("FusedLAMB", "LARS", "PagedLion8bit")),
        (torch.optim.Adam, "linear", 16),
        (torch.optim.SGD, None, 1),
        (torch.optim.SGD, lambda ratio: ratio / 2, 8),
    ],
)
def test_rules(kind, scaling, factor):
    optimizer = two_groups(kind)
    sizes = {"base_batch_size": 16, "effective_batch_size": 256}
    assert batchfit.scale_learning_rate(optimizer, **sizes, lr_scaling=scaling) == factor
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.01 * factor, 0.001 * factor])


def test_an_unknown_optimizer_is_left_with_a_notice():
    with pytest.warns(batchfit.BatchFitWarning, match="no rule is known for Adagrad"):
        assert (
            batchfit.scale_learning_rate(two_groups(torch.optim.Adagrad), base_batch_size=8, effective_batch_size=64)
            == 1
        )


def test_a_result_found_without_an_optimizer_gets_the_real_ones_rule():
    result = batchfit.find_max_batch(lambda size: None, state=(), max_batch_size=64, base_batch_size=32)
    assert batchfit.scale_learning_rate(two_groups(torch.optim.SGD), result) == 2


SCHEDULES = {
    "step": lambda optimizer, n: lr_scheduler.StepLR(optimizer, n // 4),
    "multi": lambda optimizer, n: lr_scheduler.MultiStepLR(optimizer, [n // 4, n // 2]),
    "exponential": lambda optimizer, n: lr_scheduler.ExponentialLR(optimizer, 0.1 ** (1 / n)),
    "restarts": lambda optimizer, n: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, n // 2),
    "cycle": lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, optimizer.param_groups[0]["lr"], n),
    "cyclic": lambda optimizer, n: lr_scheduler.CyclicLR(optimizer, 0, optimizer.param_groups[0]["lr"], n // 4),
    "sequence": lambda optimizer, n: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, total_iters=n // 4), lr_scheduler.CosineAnnealingLR(optimizer, n * 3 // 4)],
        [n // 4],
    ),
}


def rates(optimizer, scheduler, steps=20):
    seen = []
    for _ in range(steps):
        seen += [group["lr"] for group in optimizer.param_groups]
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_scaled_schedule_is_the_one_typed_by_hand(schedule):
    scaled, typed = two_groups(torch.optim.SGD), two_groups(torch.optim.SGD, 0.04)
    scheduler = schedule(scaled, 20)
    batchfit.scale_learning_rate(scaled, base_batch_size=8, effective_batch_size=32)
    assert rates(scaled, scheduler) == pytest.approx(rates(typed, schedule(typed, 20)))


class OwnPeak(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [0.01 / (self.last_epoch + 1) for _ in self.base_lrs]


@pytest.mark.parametrize("wrapped", [False, True], ids=["bare", "Fabric"])
@pytest.mark.parametrize(
    ("schedule", "step"),
    [
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step), lambda each, _: each.step()),
        (OwnPeak, lambda each, _: each.step()),
        (
            lambda optimizer: CosineLRScheduler(optimizer, 20, lr_min=1e-4, warmup_t=5, warmup_lr_init=1e-5),
            lambda each, done: each.step(done),
        ),
    ],
    ids=["LambdaLR", "a rate of its own", "timm"],
)
def test_the_factor_outlasts_the_steps_of_any_scheduler(schedule, step, wrapped):
    def seen(**sizes):
        optimizer = two_groups(torch.optim.SGD)
        scheduler = schedule(optimizer)
        optimizer = lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer) if wrapped else optimizer
        batchfit.scale_learning_rate(optimizer, base_batch_size=8, **sizes)
        pickle.dumps(scheduler if isinstance(scheduler, OwnPeak) else scheduler.state_dict())
        for done in range(1, 20):
            yield from (group["lr"] for group in optimizer.param_groups)
            optimizer.step()
            step(scheduler, done)

    own = [4 * rate for rate in seen(effective_batch_size="keep")]
    assert list(seen(effective_batch_size=32)) == pytest.approx(own)


def test_the_results_rate_is_the_peak_of_the_schedule():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    result = batchfit.find_max_batch(
        lambda size: None, state=[model, optimizer, scheduler], max_batch_size=64, base_batch_size=32
    )
    assert result.learning_rate == pytest.approx(0.2)


def test_rebatch_keeps_everything_but_the_size():
    def loader(size):
        sampler = SubsetRandomSampler(range(50), torch.Generator().manual_seed(0))
        return DataLoader(range(100), size, sampler=sampler, collate_fn=tuple, num_workers=1, drop_last=True)

    original = loader(4)
    resized = batchfit.rebatch(original, 16)
    assert list(resized) == list(loader(16))
    assert (resized.num_workers, resized.batch_size, original.batch_size, len(original)) == (1, 16, 4, 12)


class Buckets:
    def __init__(self, batch_size):
        self.batch_size = batch_size
        self.batches = list(self.cut())

    def cut(self):
        return iter(BatchSampler(range(20), self.batch_size, False))

    def __iter__(self):
        return iter(self.batches)


def test_a_custom_batch_sampler_is_resized_only_if_it_follows_its_attribute():
    class Lazy(Buckets):
        __iter__ = Buckets.cut

    assert [len(each) for each in batchfit.rebatch(DataLoader(range(20), batch_sampler=Lazy(4)), 8)] == [8, 8, 4]
    with pytest.raises(batchfit.BatchFitError, match="Buckets cannot be resized"):
        batchfit.rebatch(DataLoader(range(20), batch_sampler=Buckets(4)), 8)
    with pytest.raises(batchfit.BatchFitError, match="batch_size=None"):
        batchfit.rebatch(DataLoader(range(20), None), 8)


@pytest.mark.parametrize("scales_again", [False, True])
def test_a_scheduler_of_the_users_resumes_at_its_scaled_rate(scales_again):
    class Floored(lr_scheduler.LRScheduler):
        def get_lr(self):
            return [0.0002 + base * 0.9**self.last_epoch for base in self.base_lrs]

    def start(scales):
        scheduler = Floored(optimizer := two_groups(torch.optim.SGD))
        if scales:
            batchfit.scale_learning_rate(optimizer, base_batch_size=8, effective_batch_size=32)
        return optimizer, scheduler

    first, second = start(True), start(scales_again)
    rates(*first, steps=3)
    for saved, loaded in zip(first, second, strict=True):
        loaded.load_state_dict(saved.state_dict())
    assert first[1].state_dict()["base_lrs"] == pytest.approx([0.04, 0.004])
    # Unless it is scaled again, the floor is not.
    assert rates(*second, steps=3) == pytest.approx(rates(*first, steps=3), abs=1e-9 if scales_again else 0.0007)


def test_rebatch_says_what_it_takes():
    with pytest.raises(batchfit.InputError, match=r"rebatch\(\) takes a DataLoader"):
        batchfit.rebatch({"first": DataLoader(range(8)), "second": DataLoader(range(8))}, 4)


def test_a_step_functions_loader_gives_the_batch_that_the_rate_was_tuned_for():
    optimizer, loader = two_groups(torch.optim.SGD), DataLoader(range(100), batch_size=8)
    result = batchfit.find_max_batch(lambda size: None, loader, state=[optimizer], max_batch_size=64)
    assert (result.base_batch_size, result.lr_factor) == (8, 8)
