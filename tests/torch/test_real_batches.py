"""Trials of the call see the batches that the run will."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchfit
from tools.rig import data as rig

MIB = 1 << 20


def find(model, data, compute_loss, **options):
    defaults = {"optimizer": torch.optim.SGD(model.parameters(), 0.01), "verbose": False, "min_steps_per_epoch": 1}
    return batchfit.find_max_batch(model, data, compute_loss=compute_loss, **defaults | options)


def peak_of(step):
    """By torch's own profiler."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()


@pytest.mark.parametrize("form", ["loader", "dataset", "tensors"])
def test_trials_have_distinct_rows(form):
    rows, seen = torch.arange(500.0)[:, None], []
    data = {"loader": DataLoader(TensorDataset(rows), 8, True), "dataset": TensorDataset(rows), "tensors": (rows,)}

    def loss(model, batch):
        seen.append((len(batch[0]), len(batch[0].unique())))
        return model(batch[0]).sum()

    assert find(nn.Linear(1, 1), data[form], loss, max_batch_size=200).batch_size == 200
    assert [pair for pair in seen if pair[0] != pair[1]] in ([], [(32, 16)])  # the rows that are given twice


def test_mined_triplets_fit_at_the_answer():
    model, loader = nn.Linear(4, 8), DataLoader(rig.labelled(classes=10), 32, shuffle=True)

    def loss(model, batch):
        return rig.triplet_loss(model(batch[0]), batch[1])

    result = find(model, loader, loss, memory_limit="12MiB")
    assert 80 <= result.batch_size <= 150
    real = list(batchfit.rebatch(loader, result))
    assert max(peak_of(lambda batch=batch: loss(model, batch).backward()) for batch in real) <= 12 * MIB


def test_where_batches_of_one_shape_differ_the_size_is_for_the_heavier_and_says_so():
    is_routed = torch.arange(2000) >= 1500
    loader = DataLoader(TensorDataset(torch.ones(2000, 4), is_routed), 8)
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 4096))

    def loss(model, batch):
        hidden = model[0](batch[0])
        return hidden.square().mean() + model[1](hidden[batch[1]]).square().sum()

    result = find(model, loader, loss, memory_limit="24MiB")
    heaviest = torch.ones(result.batch_size, 4), torch.ones(result.batch_size, dtype=torch.bool)
    assert peak_of(lambda: loss(model, heaviest).backward()) <= 24 * MIB
    assert "the size is for the heavier ones" in str(result)


def test_batches_that_are_alike_get_no_such_note():
    loader = DataLoader(rig.labelled(), 8)
    result = find(rig.node_net(), loader, lambda model, batch: model(batch[0]).sum(), memory_limit="2MiB")
    assert result.limited_by == "memory"
    assert "heavier" not in str(result)


@pytest.mark.parametrize("shuffle", [False, True])
def test_unpadded_rows_are_sized_for_the_heaviest_batch_that_can_occur(shuffle):
    model, graphs = rig.node_net(), rig.graphs()
    loader = DataLoader(graphs, 32, shuffle, collate_fn=rig.packed)
    result = find(model, loader, lambda model, batch: model(batch[0]).sum(), memory_limit="10MiB")
    assert result.batch_size > 64
    heaviest = sorted(graphs, key=len)[-result.batch_size :]
    real = [rig.packed(heaviest)] if shuffle else list(batchfit.rebatch(loader, result))
    assert 6 * MIB < max(peak_of(lambda batch=batch: model(batch[0]).sum().backward()) for batch in real) <= 10 * MIB


def test_an_own_size_that_real_unpadded_batches_get_through_is_not_shrunk():
    texts = [torch.ones(200 if place % 20 == 0 else 10, 4) for place in range(640)]
    loader = DataLoader(texts, 32, shuffle=True, collate_fn=rig.packed)
    result = find(rig.node_net(), loader, lambda model, batch: model(batch[0]).sum(), memory_limit="8MiB")
    assert result.batch_size >= 32


@pytest.mark.parametrize("kind", [rig.FourOfEachClass, rig.FourOfEachClassWithItsSize])
def test_a_samplers_layout_holds(kind):
    rows = rig.labelled()
    loader = DataLoader(rows, 32, sampler=kind(rows.tensors[1], 32))
    result = find(nn.Linear(4, 2), loader, lambda model, batch: model(batch[0]).sum(), max_batch_size=142)
    assert (result.batch_size, result.lr_factor, result.limited_by) == (32, 1, "own_batches")
    assert "your own batches are kept" in str(result)
    assert all(rig.has_four_of_each_class(labels) for _, labels in batchfit.rebatch(loader, result))
    with pytest.raises(batchfit.InputError, match="cannot be resized"):
        batchfit.rebatch(loader, 142)


def test_labels_that_happen_to_take_turns_are_no_layout():
    loader = DataLoader(TensorDataset(torch.ones(800, 4), torch.arange(800) % 4), 16)
    assert len(next(iter(batchfit.rebatch(loader, 50)))[0]) == 50


def test_a_loader_that_would_ignore_the_size_is_not_returned():
    class Precut(DataLoader):
        def __iter__(self):
            return iter([torch.ones(8, 4)] * 10)

    with pytest.raises(batchfit.InputError, match="same shape as before"):
        batchfit.rebatch(Precut(rig.labelled(80), 8), 20)
    with pytest.raises(batchfit.InputError, match="same shape as before"):
        batchfit.rebatch(DataLoader(torch.ones(80, 4), 8, collate_fn=lambda rows: torch.stack(rows[:8])), 20)


def test_a_step_that_works_only_at_the_own_size_keeps_it():
    loader = DataLoader(rig.labelled(), 32)
    result = find(nn.Linear(4, 2), loader, lambda model, batch: (model(batch[0]) + torch.ones(32, 2)).sum())
    assert (result.batch_size, result.limited_by) == (32, "own_batches")
    assert "the step fails at batch size 2 (RuntimeError" in str(result)


def test_noise_drawn_for_a_constant_size_keeps_that_size():
    model = nn.ModuleDict({"generator": nn.Linear(2, 4), "critic": nn.Linear(4, 1)})

    def loss(model, batch):
        return model["critic"](batch[0]).mean() - model["critic"](model["generator"](torch.randn(32, 2))).mean()

    result = find(model, DataLoader(rig.labelled(), 32), loss, max_batch_size=256)
    assert (result.batch_size, result.lr_factor) == (32, 1)
    assert "32 rows whatever the batch has" in str(result)


def test_real_and_fake_rows_that_are_joined_keep_their_size():
    model = nn.ModuleDict({"generator": nn.Linear(2, 4), "critic": nn.Linear(4, 1)})

    def loss(model, batch):
        return model["critic"](torch.cat([batch[0], model["generator"](torch.randn(32, 2))])).mean()

    assert find(model, DataLoader(rig.labelled(), 32), loss, max_batch_size=256).batch_size == 32


def test_queries_that_happen_to_be_as_many_and_a_loop_over_rows_may_grow():
    model, loader = nn.ModuleList([nn.Linear(4, 2), nn.Linear(8, 2)]), DataLoader(rig.labelled(), 32)
    for loss in (
        lambda model, batch: (model[0](batch[0]) @ model[1](torch.ones(32, 8)).T).sum(),
        lambda model, batch: sum(model[0](row[None]).sum() for row in batch[0]),
    ):
        assert find(model, loader, loss, max_batch_size=64).batch_size == 64


def test_a_batch_sampler_whose_size_is_a_property_or_a_slot():
    class Slotted:
        __slots__ = ("size",)
        batch_size = property(lambda self: self.size, lambda self, size: setattr(self, "size", size))

        def __iter__(self):
            return (list(range(start, start + self.size)) for start in range(0, 960, self.size))

    sampler = Slotted()
    sampler.size = 8
    assert len(next(iter(batchfit.rebatch(DataLoader(rig.labelled(), batch_sampler=sampler), 20)))[0]) == 20
    assert sampler.size == 8


def test_an_error_from_a_trial_names_its_size():
    tried = []

    def step(size):
        tried.append(size)
        assert 180 % size == 0

    with pytest.raises(AssertionError) as raised:
        batchfit.find_max_batch(step, state=(), verbose=False)
    assert raised.value.__notes__ == [f"batchfit was trying batch size {tried[-1]}."]


class KeepsItsLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.logits = nn.Linear(4, 1000), []

    def forward(self, x):
        logits = self.layer(x)
        if not self.training:
            self.logits.append(logits)
        return logits


def test_what_validation_keeps_is_projected_over_the_set():
    model = KeepsItsLogits()
    data, given = DataLoader(rig.labelled(), 32), {"loss_fn": nn.functional.cross_entropy, "memory_limit": "16MiB"}
    given["val_data"] = DataLoader(rig.labelled(16_000), 32)
    with pytest.warns(batchfit.MemoryLeakWarning, match=r"about 6[12](\.\d)? MiB over its 16,000 rows"):
        result = batchfit.find_max_batch(model, data, verbose=False, **given)
    assert "validation keeps memory" in str(result)
    assert "validation_keeps" in [
        finding.kind for finding in batchfit.explain(model, data, batch_size=32, **given).findings
    ]
    assert model.logits == []
    assert not batchfit.explain(model.layer, data, batch_size=32, **given).findings


def test_the_instruments_records_are_not_the_steps_memory():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(500)))
    result = find(model, (torch.ones(5000, 8),), lambda model, batch: model(batch[0]).sum(), memory_limit="32MiB")
    assert 20 * MIB < peak_of(lambda: model(torch.ones(result.batch_size, 8)).sum().backward()) <= 32 * MIB
