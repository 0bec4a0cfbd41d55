import re

import matplotlib.pyplot as plt
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import batchfit

GIB = 1 << 30


def explain(model, x, batch_size, **options):
    options = {"compute_loss": lambda model, x: model(x).square().mean()} | options
    return batchfit.explain(model, sample=x, batch_size=batch_size, **options)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


HEALTHY = {
    "cnn": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3)),
        (3, 16, 16),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), (6, 32)),
    "recurrent": (Recurrent, (20, 8)),
}


@pytest.mark.parametrize(("make", "shape"), HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_model_gets_no_finding_and_a_peak_that_comes_true(make, shape):
    model, x = make(), torch.randn(4, *shape)
    report = explain(model, x, 512)
    assert report.findings == ()
    assert max(report.sizes_tried) <= 32
    ran = batchfit.find_max_batch(
        model, sample=x, compute_loss=lambda model, x: model(x).square().mean(), max_batch_size=512
    )
    assert report.peak_bytes == pytest.approx(ran.trials[-1].peak_bytes, rel=0.1)
    assert report.max_batch(report.peak_bytes) == pytest.approx(512, abs=2)
    assert str(report.max_batch("1 gb")).endswith(" (estimate)")
    assert explain(model, x, 10**8).findings == ()


def test_a_loop_that_keeps_its_losses_leaks():
    model, kept = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)), []
    optimizer = torch.optim.SGD(model.parameters())

    def step(size):
        errors = model(torch.ones(size, 8)).square()
        optimizer.zero_grad()
        errors.mean().backward()
        optimizer.step()
        kept.append(errors.detach())

    report = batchfit.explain(step, state=[model, optimizer], batch_size=65_536, memory_limit="5GiB")
    (finding,) = report.findings
    assert finding.kind == "leak"
    assert re.search(
        r"256 KiB per step, so it runs out in about 20,4\d\d steps. A smaller batch only delays", finding.message
    )


@pytest.mark.parametrize("leaks", [True, False])
def test_watch_on_a_real_loop(leaks, recwarn):
    model, x, kept = nn.Linear(4, 1), torch.ones(65_536, 4), []
    with batchfit.watch() as watcher:
        for _ in range(4000):
            output = model(x)
            kept += [output.detach()] * leaks
            watcher.step()
            if watcher.bytes_per_step:
                break
    assert [each.category for each in recwarn] == [batchfit.MemoryLeakWarning] * leaks
    assert watcher.bytes_per_step == (pytest.approx(256 << 10, rel=0.25) if leaks else None)


def test_a_mask_that_broadcasts_is_quadratic():
    def masked_loss(model, x):
        outputs = model(x).reshape(-1, 1)
        return (outputs * torch.ones(len(outputs))).mean()

    report = explain(Recurrent(), torch.randn(2, 25, 8), 815, compute_loss=masked_loss, memory_limit="8GiB")
    (finding,) = report.findings
    assert report.max_batch(4 * report.peak_bytes) == pytest.approx(2 * 815, rel=0.03)
    assert finding.kind == "quadratic"
    assert f"test_explain.py:{masked_loss.__code__.co_firstlineno + 2}" in finding.message
    assert re.search(r"\[20375, 20375\], 1.55 GiB.*broadcasting.*pairwise", finding.message)


def test_one_dense_layer_that_is_too_large_is_named_by_the_error():
    model = nn.ModuleDict({"wide": nn.Linear(2048, 2048)})
    with pytest.raises(
        batchfit.NothingFitsError, match=r"No batch size helps.*wide.weight.*\[2048, 2048\]: 16 MiB"
    ) as raised:
        batchfit.find_max_batch(
            model, sample=torch.ones(1, 2048), compute_loss=lambda model, x: model.wide(x).sum(), memory_limit="40MiB"
        )
    report = raised.value.report
    assert [each.kind for each in report.findings] == ["model_too_large"]
    assert report.fixed_bytes == pytest.approx(64 << 20, rel=0.01)
    assert report.max_batch("40MiB") == 0


def test_a_model_that_would_get_the_process_killed_is_refused_without_a_step(monkeypatch):
    monkeypatch.setattr("batchfit._trial.host_memory.cgroup_limits", lambda: [(100 << 20, 80 << 20)])
    with pytest.raises(batchfit.NothingFitsError, match="64 MiB with their gradients"):
        batchfit.find_max_batch(nn.Linear(2048, 2048), sample=torch.ones(1, 2048), compute_loss=pytest.fail)


def test_an_autoencoder_of_30_gib_from_the_meta_device():
    with torch.device("meta"):
        convolutions = [
            nn.Conv2d(3, 256, 6, 4, 1),
            nn.Conv2d(256, 512, 6, 4, 1),
            nn.Conv2d(512, 10_000, 14),
            nn.ConvTranspose2d(10_000, 512, 14),
            nn.ConvTranspose2d(512, 256, 8, 4, 2),
        ]
        pairs = [(each, nn.BatchNorm2d(each.out_channels)) for each in convolutions]
        model = nn.Sequential(*(layer for pair in pairs for layer in pair), nn.ConvTranspose2d(256, 3, 8, 4, 2))
    images = torch.ones(1, 3, 224, 224)
    optimizer = torch.optim.Adam(model.parameters())
    report = batchfit.explain(
        model, sample=(images, images), loss_fn=mse_loss, optimizer=optimizer, batch_size=32, memory_limit="24GiB"
    )
    (finding,) = report.findings
    assert finding.kind == "model_too_large"
    assert (round(report.weights_bytes / GIB, 1), round(report.fixed_bytes / GIB, 1)) == (7.5, 30.1)
    assert "4.weight (Conv2d), [10000, 512, 14, 14]: 3.74 GiB" in finding.message
    assert finding.message.index("16-bit") < finding.message.index("lighter optimizer")
    assert report.max_batch("24GiB") == 0 < report.max_batch("80GiB")


def test_a_batch_size_built_into_a_layer():
    class Flat(nn.Module):
        def forward(self, x):
            return x.view(32, 4)

    model = nn.Sequential(nn.Linear(4, 4), Flat())
    (finding,) = explain(model, torch.ones(32, 4), 32).findings
    assert finding.kind == "fixed_batch"
    assert re.match(r"1 \(Flat\) at test_explain.py:\d+ has the batch size 32 built in", finding.message)


def test_names_are_text_and_never_markup(capsys):
    model = nn.Sequential()
    model.add_module("<b>[red]x", nn.Linear(4, 999))
    report = explain(model, torch.ones(2, 4), 64, verbose=True)
    assert "<b>[red]x (Linear)" in capsys.readouterr().out
    assert "&lt;b&gt;[red]x" in report._repr_html_()
    assert "<b>[red]" not in report._repr_html_()


def test_plots_draw_on_the_given_axes():
    model, x = nn.Linear(4, 999), torch.ones(2, 4)
    result = batchfit.find_max_batch(
        model, sample=x, compute_loss=lambda model, x: model(x).sum(), memory_limit="1MiB", objective="throughput"
    )
    figure, (left, right) = plt.subplots(1, 2)
    assert result.plot(ax=left) is left
    assert [line.get_label() for line in left.lines] == ["ran", "budget, 1 MiB", f"answer, {result.batch_size}"]
    assert list(figure.axes[-1].lines[0].get_xdata()) == [size for size, _ in result.throughput]
    report = explain(model, x, 64)
    assert report.plot(ax=right).patches[-1].get_width() == report.peak_bytes / (1 << 20)
    assert f"batch size {result.batch_size}" in result._repr_html_()


def test_the_rows_of_the_sample_are_a_hint_at_a_built_in_size():
    report = explain(nn.Linear(4, 4), torch.ones(32, 4), 64, compute_loss=lambda model, x: model(x).view(32, 4).sum())
    assert ([each.kind for each in report.findings], report.batch_size) == (["fixed_batch"], 32)


def test_validation_has_its_own_peak():
    report = explain(nn.Linear(8, 8), torch.ones(2, 8), 64, val_data=torch.ones(9, 4096, 8), memory_limit="4MiB")
    assert re.search(r"validation at this size peaks at about 24 MiB, which does not fit; about 10 would", str(report))


def test_remedies_leave_out_what_does_not_apply():
    model, x = nn.Linear(8, 256).bfloat16(), torch.ones(2, 8).bfloat16()
    training, inference = (str(explain(model, x, 10**5, memory_limit="4MiB", training=each)) for each in (True, False))
    assert "checkpointing" in training
    assert "running it in batches of" in inference
    assert not re.search("16-bit", training)
    assert not re.search("checkpointing|accumulation", inference)


def test_the_meta_device_says_what_it_cannot_see():
    model, x = nn.Linear(4, 4, device="meta"), torch.ones(2, 4)
    assert re.search(r"\(estimated\).*runs no kernels", str(explain(model, x, 2)), re.DOTALL)
    assert "(measured)" in str(explain(nn.Linear(4, 4), x, 2))
    with pytest.raises(batchfit.BatchFitError, match=r"Leave out \.item"):
        explain(model, x, 2, compute_loss=lambda model, x: model(x).sum().item())
