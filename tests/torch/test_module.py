import collections
import copy
import gc
import os
import random
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import batchfit
from batchfit._trial import host_memory


class Net(nn.Module):
    """Refuses batches over `limit` (`val_limit` in eval mode) with a stand-in error, after its state has moved."""

    seen = []

    def __init__(self, limit=80, val_limit=10**9, error=torch.OutOfMemoryError):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
        self.limit, self.val_limit, self.error, self.calls = limit, val_limit, error, 0
        Net.seen = []

    def forward(self, x):
        self.calls += 1
        Net.seen.append((len(x), self.training))
        output = self.body(x) + 0 * random.random() * np.random.rand()
        if len(x) > (self.limit if self.training else self.val_limit):
            raise self.error("too many rows")
        return output


def rows(count=100):
    return torch.randn(count, 4), torch.randint(3, (count,))


def find(model, data=None, **options):
    return batchfit.find_max_batch(model, data, **{"loss_fn": cross_entropy, "verbose": False} | options)


def everything(model, optimizer, scheduler):
    return copy.deepcopy(
        {
            "weights": model.state_dict(),
            "gradients": [each.grad for each in model.parameters()],
            "modes": [each.training for each in model.modules()],
            "calls": model.calls,
            "optimizer": optimizer.state_dict()["state"],
            "scheduler": scheduler.last_epoch,
            "generators": [torch.get_rng_state(), np.random.get_state()[1], random.getstate()[1]],
        }
    )


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("trained", [False, True])
def test_no_trace(error, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, (x, y) = Net(error=error), rows()
    model.large = nn.Parameter(torch.randn(100_000))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if trained:
        (cross_entropy(model(x[:8]), y[:8]) + model.large.sum()).backward()
        optimizer.step()
    model.body[2].eval()
    before = everything(model, optimizer, scheduler)
    if error is torch.OutOfMemoryError:
        find(model, (x, y), optimizer=optimizer)
    else:
        with pytest.raises(error, match="too many rows"):
            find(model, (x, y), optimizer=optimizer)
    torch.testing.assert_close(everything(model, optimizer, scheduler), before, rtol=0, atol=0)
    assert not [name for name in os.listdir(tmp_path) if not name.startswith("torchinductor")]


def test_no_tensor_from_a_trial_stays_alive():
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model, data = Net(), rows()
    before = tensors()
    result = find(model, data)
    assert tensors() == before
    assert "Adam's state is assumed" in str(result)


def test_a_step_function_with_scheduler_and_scaler():
    model, (x, y) = Net(), rows()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    had_state = []

    def step(size):
        had_state.append(bool(optimizer.state))
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(x[:size]), y[:size]) * 100).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    before = everything(model, optimizer, scheduler)
    result = batchfit.find_max_batch(
        step, x, state=[model, optimizer, scheduler, scaler], base_batch_size=18, tolerance=0
    )
    torch.testing.assert_close(everything(model, optimizer, scheduler), before, rtol=0, atol=0)
    assert had_state[1:3] == [False, True]  # the first call is the look at the model
    assert scaler.get_scale() == 2.0**127
    assert (result.batch_size, result.lr_factor, result.learning_rate) == (72, 2, 0.002)


def test_an_optimizer_that_the_step_seldom_reaches_is_counted():
    model = nn.Linear(1000, 1000)
    optimizer = torch.optim.Adam(model.parameters())
    result = batchfit.find_max_batch(
        lambda size: model(torch.ones(size, 1000)).sum().backward(), state=[model, optimizer], max_batch_size=2
    )
    assert result.trials[0].peak_bytes > 4 * 4_000_000


def test_gradients_that_stay_alive_under_accumulation_are_counted():
    def peak(**options):
        model = nn.Linear(1000, 1000)
        optimizer = torch.optim.SGD(model.parameters())
        sample = torch.ones(2, 1000), torch.zeros(2).long()
        return find(model, sample=sample, optimizer=optimizer, max_batch_size=2, **options).trials[0].peak_bytes

    assert peak(effective_batch_size=8) > peak() + 3_900_000


@pytest.mark.parametrize("drop_last", [False, True])
def test_100_rows_and_a_limit_of_80(drop_last):
    loader = DataLoader(TensorDataset(*rows()), batch_size=32, drop_last=drop_last)
    result = find(Net(), loader, margin=0, tolerance=0)
    assert result.batch_size == 80
    assert {size for size, _ in Net.seen} == {trial.batch_size for trial in result.trials}
    assert result.steps_per_epoch == len(batchfit.rebatch(loader, result))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y),
        lambda x, y: [x, y],
        lambda x, y: (x.double().numpy(), y.numpy()),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
        lambda x, y: {"x": x, "labels": y},
        lambda x, y: list(zip(x, y, strict=True)),
        TensorDataset,
        lambda x, y: DataLoader(TensorDataset(x, y), 8, shuffle=True, num_workers=1),
    ],
)
def test_every_form_of_data_gives_the_same_answer(form):
    result = find(Net(limit=1000), form(*rows()))
    assert (result.batch_size, result.limited_by) == (100, "dataset")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass data= .* or sample="),
        ({"data": (torch.ones(5, 4), torch.ones(6))}, r"different numbers of rows: \[5, 6\]"),
        ({"data": (torch.ones(0, 4), torch.ones(0))}, "no rows"),
        ({"data": ([[1, 2], [3]], [0, 1])}, "differ in length"),
        ({"data": [(torch.ones(3 + (index == 70)), 0) for index in range(99)]}, "rows differ in shape"),
        ({"data": torch.ones(5, 4)}, "needs a target"),
        ({"data": rows(), "loss_fn": None}, "needs a scalar loss"),
        ({"data": rows(), "autocast": "bf16"}, "autocast='bf16' is not known"),
        ({"data": rows(), "optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of the model's weights"),
        ({"data": rows(), "min_batch_size": 200}, r"at most 100 \(dataset\)"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(batchfit.BatchFitError, match=message):
        find(Net(), **arguments)


def test_a_generator_is_refused_whole():
    batches = (rows(8) for _ in range(3))
    with pytest.raises(batchfit.BatchFitError, match=r"read only once.*sample="):
        find(Net(), batches)
    assert len(list(batches)) == 3


def test_a_stream_that_can_start_over_is_counted_and_left_at_its_start():
    class Cursor(IterableDataset):
        position = 0

        def __iter__(self):
            while self.position < 50:
                self.position += 1
                yield torch.ones(4) * self.position, 0

    stream = Cursor()
    assert find(Net(), stream).batch_size == 50
    assert len(list(stream)) == 50


def test_a_lazy_model_stays_lazy_and_a_meta_model_is_refused():
    assert find(lazy := nn.LazyLinear(3), rows()).batch_size
    assert (type(lazy), lazy.has_uninitialized_params()) == (nn.LazyLinear, True)
    with pytest.raises(batchfit.BatchFitError, match=r"meta device.*explain"):
        find(nn.Linear(4, 3, device="meta"), rows())


def test_a_pretrained_model_is_tried_in_train_mode_and_inference_in_eval_mode():
    model = Net(val_limit=30).eval()
    assert find(model, rows(), margin=0, tolerance=0).batch_size == 80
    result = find(model.train(), rows(), loss_fn=None, training=False, margin=0, tolerance=0)
    assert (result.batch_size, result.learning_rate, model.training) == (30, None, True)


def test_batchnorm_refusing_one_row_still_ends_in_nothing_fits():
    with pytest.raises(batchfit.NothingFitsError) as raised:
        find(Net(limit=1), rows())
    assert isinstance(raised.value.__cause__, torch.OutOfMemoryError)


def test_validation_gets_its_own_size():
    assert find(Net(), rows(), val_data=rows()).val_batch_size == find(Net(), rows()).batch_size
    assert find(Net(val_limit=16), rows(), val_data=rows(), margin=0).val_batch_size == 16
    assert (
        find(Net(), rows(), val_data=DataLoader(TensorDataset(*rows()), 5), val_batch_size="keep").val_batch_size == 5
    )
    with pytest.raises(batchfit.NothingFitsError, match="validation does not fit at its batch size of 40"):
        find(Net(val_limit=16), rows(), val_data=rows(), val_batch_size=40)
    with pytest.raises(batchfit.NothingFitsError, match="validation does not fit at any"):
        find(Net(val_limit=0), rows(), val_data=rows())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_sized_as_it_will_run(dtype, monkeypatch):
    # On some processors oneDNN adds a float32 buffer to each bfloat16 product, which eats into the saving.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 3))
    plain, mixed = (find(model, sample=rows(), memory_limit="4MiB", autocast=each) for each in (None, dtype))
    assert mixed.batch_size > 1.7 * plain.batch_size


def test_trials_do_not_change_what_torch_compile_does_afterwards():
    shapes = []

    def backend(graph, inputs):
        shapes.append([str(each.shape) for each in inputs if torch.is_tensor(each)])
        if any(each.shape[:1] == (64,) for each in inputs if torch.is_tensor(each)):
            raise torch.OutOfMemoryError("while tuning")  # it reaches us wrapped
        return graph

    class Small(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    compiled = torch.compile(Small(4, 3), backend=backend)
    assert find(compiled, rows(), mode="power").batch_size == 32
    assert len(shapes) >= 6
    shapes.clear()
    compiled(torch.ones(32, 4))
    assert len(shapes) == 1
    assert "torch.Size([32, 4])" in shapes[0]


def test_the_users_profiler_is_left_running():
    with torch.profiler.profile() as profile:
        assert find(Net(), rows()).max_fit <= 80
    assert any("addmm" in event.name for event in profile.events())


def test_collate_functions_that_drop_corrupt_rows_and_take_rows_apart():
    def collate(batch):
        batch = [row for row in batch if row is not None]
        labels = torch.tensor([row.pop("label") for row in batch])
        return torch.stack([row["x"] for row in batch]), labels

    data = [None if index == 7 else collections.UserDict(x=torch.ones(4), label=1) for index in range(50)]
    assert find(Net(), DataLoader(data, 4, collate_fn=collate)).batch_size == 50
    assert data[0]["label"] == 1


def test_memory_limit_counts_tensors_and_not_the_heaps_fragmentation(monkeypatch):
    class Rows(nn.Linear):  # a row's tensors come to 48 KiB, and the heap will seem to grow by 128
        def forward(self, x):
            Rows.last = len(x)
            return super().forward(x)

    def size():
        model = nn.Sequential(Rows(4, 4096), nn.Tanh(), nn.Linear(4096, 3))
        return find(model, sample=rows(), memory_limit="32MiB").batch_size

    plain = size()
    monkeypatch.setattr(host_memory.Growth, "__exit__", lambda growth, *_: setattr(growth, "nbytes", Rows.last << 17))
    assert size() == plain


def test_an_effective_batch_that_cannot_be_had_or_divides_badly_under_a_ceiling():
    with pytest.raises(batchfit.BatchFitError, match="more than the 100 rows of an epoch"):
        find(Net(), rows(), effective_batch_size=128)
    with pytest.warns(batchfit.BatchFitWarning, match="effective_batch_size=200 or 205 would be faster"):
        find(Net(), rows(500), effective_batch_size=202, max_batch_size=50, min_batch_size=2)
