"""In a loop that is written by hand: audio frames, compilers, and errors."""

import functools
import queue

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import batchfit
from tests.by_length import texts
from tools.rig import losses
from tools.rig.failing import Budget

pytestmark = pytest.mark.usefixtures("clock")


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.memory, self.head = nn.Linear(5, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 6)

    def forward(self, frames):
        return self.head(self.first(frames).tanh().cumsum(1))


def clips(seed, fill=torch.zeros, rows=16):
    torch.manual_seed(seed)
    lengths = torch.tensor(texts.lengths(rows, 30, 200, seed)).clamp(min=12)
    is_real = torch.arange(200)[None, :, None] < lengths[:, None, None]
    words = lengths // 8
    targets = torch.randint(1, 6, (rows, 25)) * (torch.arange(25) < words[:, None])
    return torch.randn(rows, 200, 5).where(is_real, fill(rows, 200, 5)).double(), lengths, targets, words


def ctc(model, batch):
    frames, lengths, targets, words = batch
    return F.ctc_loss(model(frames).log_softmax(2).transpose(0, 1), targets, lengths, words, reduction="sum") / 100


def channels_first(model, batch):
    return ctc(model, (batch[0].transpose(1, 2), *batch[1:]))


def gradients(model, loss, batches, guard=None):
    for batch in batches:
        guard.backward(batch) if guard else loss(model, batch).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def compared(make_model, loss, batches, **options):
    own, model = gradients(make_model(), loss, batches), make_model()
    passes, guard = texts.Passes(model), batchfit.Guard(model, loss, **options)
    torch.testing.assert_close(gradients(model, loss, batches, guard), own)
    return passes, guard


@pytest.mark.parametrize("fill", [torch.zeros, torch.randn], ids=["silence", "noise"])
@pytest.mark.parametrize("is_time_last", [False, True])
def test_frames_are_trimmed_to_their_lengths(fill, is_time_last):
    batches = [clips(seed, fill) for seed in range(3)]
    if is_time_last:
        batches = [(frames.transpose(1, 2), *others) for frames, *others in batches]
    passes, _ = compared(lambda: Listener().double(), channels_first if is_time_last else ctc, batches)
    assert passes.positions < 0.5 * 3 * 16 * 200


def test_real_frames_that_are_silent_are_kept():
    batches = [clips(seed) for seed in range(3)]
    for frames, lengths, *_ in batches[1:]:
        frames[:, int(lengths.min()) // 2 :] = 0
    compared(lambda: Listener().double(), ctc, batches)


def language_loss(model, batch):
    return model(**batch).loss


def text_batches(count, rows=16, longest=96):
    lengths = [texts.lengths(rows, 12, longest, seed) for seed in range(count)]
    return [texts.for_a_language_model(texts.tokens(one)) for one in lengths]


def test_a_declared_mean_is_no_licence_to_cut():
    passes, _ = compared(texts.llama, language_loss, text_batches(2), loss_reduction="mean")
    assert passes.shapes == [(16, 96)] * 2


def test_an_error_lowers_the_limit_and_loses_nothing(clock):
    clock(1000)
    batches, model = text_batches(4, rows=64), texts.llama(32, 2)
    with Budget() as ample:
        own = gradients(texts.llama(32, 2), language_loss, batches)
    guard = batchfit.Guard(model, language_loss, verbose=False)
    with Budget(ample.peak / 8):
        torch.testing.assert_close(gradients(model, language_loss, batches, guard), own)
    assert [recovery.step for recovery in guard.recoveries] == [0]


def test_a_row_that_fits_in_no_way_is_named_with_the_length_that_would():
    rows = texts.tokens([16] * 5 + [512] + [16] * 2)
    with Budget() as short:
        language_loss(texts.llama(32, 2), texts.for_a_language_model([rows[5][:64]])).backward()
    with Budget(short.peak), pytest.raises(torch.OutOfMemoryError) as raised:
        batchfit.Guard(texts.llama(32, 2), language_loss).backward(texts.for_a_language_model(rows))
    before, _, after = raised.value.__notes__[-1].partition(" A length of ")
    assert before.startswith("batchfit: Row 5 of this batch has a length of 512")
    with Budget(short.peak):
        batch = texts.for_a_language_model([row[: int(after.split()[0])] for row in rows])
        assert batchfit.Guard(texts.llama(32, 2), language_loss, verbose=False).backward(batch).isfinite()


def test_a_compiler_gets_a_few_shapes():
    def batch(seed):
        lengths = torch.tensor(texts.lengths(16, 12, 128, seed))
        mask = (torch.arange(128) < lengths[:, None]).double()
        return {"x": torch.randn(16, 128, losses.FEATURES).double() * mask[..., None], "mask": mask}

    def counting(graph, inputs):
        compiled.append(next(one.shape[:2] for one in inputs if one.ndim == 3))
        return graph

    compiled, batches, make_model = [], list(map(batch, range(24))), functools.partial(losses.Model, depth=1)
    own = gradients(make_model().double(), losses.masked_mean, batches)
    model = torch.compile(make_model().double(), backend=counting, dynamic=False)
    ours = gradients(model, losses.masked_mean, batches, batchfit.Guard(model, losses.masked_mean))
    torch.testing.assert_close(ours, own)
    assert 1 < len(compiled) <= 6
    assert len({rows for rows, width in compiled if (rows, width) != (16, 128)}) == 1
    assert {width for _, width in compiled} <= {8, 16, 32, 64, 128}


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_the_checks_leave_a_large_table_alone(zeros):
    def counting(model, batch):
        table[batch["input_ids"][:, 0].tolist()] += 1
        return model(**batch).loss

    table, batch = zeros(5000), text_batches(1)[0]
    batchfit.Guard(texts.llama(), counting).backward(batch)
    assert table.max() == 1


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_step_that_reports_to_a_tracker_does_so_once_for_each_batch(kind):
    def reporting(model, batch):
        reports.put(len(batch["input_ids"]))
        return model(**batch).loss

    reports = kind()
    batchfit.Guard(texts.llama(), reporting).backward(text_batches(1)[0])
    assert [reports.get() for _ in range(reports.qsize())] == [16]
