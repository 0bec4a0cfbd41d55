"""Memory runs out after the search, and the run is still the undisturbed one."""

import pickle

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import batchfit
from batchfit.lightning import BatchFit, Tuner
from tests.lightning.modules import assert_same_weights, dataset, loader, sizer, trainer
from tools.rig.failing import Narrow

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")


class Steps:
    def __init__(self, reduction="mean"):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.narrow, self.head = nn.Linear(4, 8), Narrow(), nn.Linear(8, 3)
        self.reduction, self.first_labels = reduction, torchmetrics.SumMetric()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, batch):
        return self.head(self.narrow(self.body(batch[0]).tanh()))

    def training_step(self, batch, batch_idx=0, stage="train"):
        self.log(f"{stage} early", batch[0].mean(), on_step=True, on_epoch=True)
        self.first_labels.update(batch[1].sum())
        scores = self(batch)
        loss = nn.functional.cross_entropy(scores, batch[1], reduction=self.reduction)
        self.log(f"{stage} loss", loss, on_step=True, on_epoch=True, batch_size=len(scores))
        self.log(f"{stage} rows", float(len(scores)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log(f"{stage} highest", scores.max(), on_step=True, on_epoch=False)
        self.accuracy.update(scores, batch[1])
        return {"loss": loss, "scores": scores, "by time": scores.T, "names": list(map(str, batch[1].tolist()))}

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, stage="val")

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8), "interval": "step"}]


class Net(Steps, pl.LightningModule):
    pass


class Squeeze:
    """From the second batch on, only `rows` rows fit. It also notes what other callbacks would see."""

    def __init__(self, rows=10**9, in_backward=False):
        self.limit, self.seen, self.events = (rows, in_backward), [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        module.narrow.rows, module.narrow.in_backward = self.limit
        outputs = {name: value for name, value in outputs.items() if name != "names" or self.events.append(value)}
        self.seen.append([outputs, dict(trainer.callback_metrics), trainer.global_step])

    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def on_after_backward(self, trainer, module):
        self.seen.append([weight.grad.clone() for weight in module.parameters() if weight.grad is not None])

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.events.append("zero")


def squeeze(*limit, namespace=pl):
    return type("Squeeze", (Squeeze, namespace.Callback), {})(*limit)


def everything(model, squeezer):
    metrics = [model.accuracy.compute(), model.first_labels.compute(), dict(model.trainer.callback_metrics)]
    return [
        model.state_dict(),
        squeezer.seen,
        metrics,
        model.trainer.optimizers and model.trainer.optimizers[0].param_groups[0]["lr"],
    ]


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("reduction", "arguments"),
    [("mean", {}), ("sum", {}), ("mean", {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1})],
)
def test_weights_logs_metrics_outputs_and_hooks_are_the_undisturbed_ones(reduction, arguments, in_backward):
    callback, squeezer, observer = (
        BatchFit(effective_batch_size="keep", max_batch_size=25),
        squeeze(7, in_backward),
        squeeze(),
    )
    trainer(callback, squeezer, **arguments).fit(model := Net(reduction), loader(25, 110), loader(25, 60))
    trainer(observer, **arguments).fit(plain := Net(reduction), loader(25, 110), loader(25, 60))
    torch.testing.assert_close(everything(model, squeezer), everything(plain, observer), atol=2e-5, rtol=1e-5)
    assert squeezer.events == observer.events
    assert callback.recoveries[0] == batchfit.Recovery(1, 25, 4)
    assert any(recovery.stage == "validation" for recovery in callback.recoveries) != in_backward


@pytest.mark.parametrize("extreme", [torch.max, torch.min])
def test_an_extreme_is_known_though_kernels_round_by_the_number_of_rows(extreme):
    class Rounding(Net):
        def training_step(self, batch, batch_idx):
            self.log("extreme", extreme(batch[0]) * (1 + 2e-7 * len(batch[0]) ** 0.5))
            return nn.functional.cross_entropy(self(batch), batch[1])

    def logged(*callbacks):
        (fitter := trainer(*callbacks)).fit(Rounding(), loader(25, 100))
        return fitter.callback_metrics["extreme"].item()

    assert logged(callback := sizer(25), squeeze(7)) == pytest.approx(logged(), rel=1e-5)
    assert callback.recoveries


@pytest.mark.parametrize("in_backward", [False, True])
def test_mixed_precision_with_a_scaler(in_backward):
    def fit(*callbacks):
        precision = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        trainer(*callbacks, plugins=[precision]).fit(model := Net(), loader(25, 100))
        return model

    assert_same_weights(fit(callback := sizer(25), squeeze(7, in_backward)), fit(), atol=2e-4)
    assert callback.recoveries


def test_after_the_tuner_in_the_other_namespace():
    kind = type("Net", (Steps, pytorch_lightning.LightningModule), {})
    fitter = trainer(squeeze(7, namespace=pytorch_lightning), namespace=pytorch_lightning)
    (tuner := Tuner(fitter)).scale_batch_size(model := kind(), loader(25, 100), max_val=25, verbose=False)
    fitter.fit(model, loader(25, 100))
    trainer().fit(plain := Net(), loader(25, 100))
    assert_same_weights(model, plain, atol=1e-6)
    assert tuner.recoveries[0].parts == 4


def test_recover_false_raises_and_nothing_stays_on_the_trainer():
    with pytest.raises(torch.OutOfMemoryError):
        trainer(sizer(25, recover=False), squeeze(7)).fit(Net(), loader(25))
    with pytest.raises(torch.OutOfMemoryError, match="even a single row"):
        (fitter := trainer(sizer(25), squeeze(0))).fit(model := Net(), loader(25))
    assert "training_step" not in vars(fitter.strategy)
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())


def test_a_backbone_that_thaws():
    class Thawing(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.body.requires_grad_(trainer.global_step > 2)

    def fit(*callbacks):
        (model := Net()).body.requires_grad_(False)
        trainer(Thawing(), *callbacks, accumulate_grad_batches=2).fit(model, loader(25))
        return model

    assert_same_weights(fit(callback := sizer(25), squeeze(7, True)), fit(), atol=1e-6)
    assert callback.recoveries[0].step == 6


def test_several_loaders_keep_their_proportions():
    class Two(Net):
        def training_step(self, batch):
            return super().training_step(batch["a"])["loss"] + self(batch["b"]).square().mean()

    def fit(*callbacks):
        trainer(*callbacks).fit(model := Two(), {"a": loader(8, 40), "b": loader(24, 120)})
        return model

    assert_same_weights(fit(callback := sizer(8), squeeze(7)), fit(), atol=1e-6)
    assert callback.recoveries[0].parts == 4


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_inference_gives_the_same_outputs_in_order(method, reduction):
    def run(rows, *callbacks):
        (model := Net(reduction)).narrow.rows = rows
        returned = getattr(trainer(squeezer := squeeze(rows), *callbacks), method)(model, loader(25, 60))
        return [returned, squeezer.seen]

    torch.testing.assert_close(run(7, callback := BatchFit()), run(25))
    assert (callback.result, callback.recoveries[0].rows) == (None, 25)


def test_inference_stays_under_a_memory_limit():
    class Wide(Net):
        def predict_step(self, batch):
            sizes.append(len(batch[0]))
            return (batch[0][:, :1] * torch.ones(1 << 18)).mean(1)

    sizes = []
    outputs = trainer(BatchFit(memory_limit="50MiB")).predict(Wide(), loader(128, 256))
    torch.testing.assert_close(torch.cat(outputs), dataset(256).tensors[0][:, 0])
    assert 12 <= max(sizes) <= 50


def test_outputs_that_cannot_be_joined_say_so():
    class Padded(Net):
        def predict_step(self, batch):
            return self(batch).repeat(1, len(batch[0]))

    (model := Padded()).narrow.rows = 13
    with pytest.raises(batchfit.BatchFitError, match="cannot join their outputs"):
        trainer(BatchFit()).predict(model, loader(25, 25))


def predictions(step, rows, loaders, *callbacks):
    model = type("Predicting", (Net,), {"predict_step": step})()
    model.narrow.rows = rows
    return trainer(*callbacks).predict(model, loaders)


def halving(self, batch):
    batch[0] /= 2
    return self(batch)


def counting_a_rare_value(self, batch):
    return self(batch), batch[0].gt(2.2).sum().float()


def by_loader(self, batch, batch_idx, dataloader_idx):
    return self(batch) if dataloader_idx else self(batch).mean(0)


def squeezing(self, batch):
    return self(batch)[:, :1].squeeze()


@pytest.mark.parametrize(
    ("step", "rows", "loaders"),
    [
        (halving, 7, loader(20, 60)),
        (counting_a_rare_value, 3, loader(6, 120)),
        (by_loader, 3, [loader(12, 24), loader(12, 24)]),
        (squeezing, 1, loader(4, 8)),
        (squeezing, 2, loader(3, 6)),
    ],
)
def test_predictions_are_those_of_whole_batches(step, rows, loaders):
    torch.testing.assert_close(predictions(step, rows, loaders, BatchFit()), predictions(step, 99, loaders))


def test_a_limit_leaves_what_fits_as_it_is():
    limited = predictions(halving, 99, loader(20, 60), BatchFit(memory_limit="2GiB"))
    torch.testing.assert_close(limited, predictions(halving, 99, loader(20, 60)), rtol=0, atol=0)


def test_after_a_fit_no_smaller_batch_is_run_twice():
    trainer(callback := sizer(memory_limit="2GiB"), max_epochs=1).fit(Net(), loader())
    sizes = []
    predictions(lambda self, batch: sizes.append(len(batch[0])) or 0, 99, loader(20, 40), callback)
    assert sizes == [20, 20]


def test_a_metric_object_is_logged_with_its_value_for_the_whole_batch():
    class Logging(Net):
        def training_step(self, batch):
            self.accuracy(scores := self(batch), batch[1])
            self.log("accuracy", self.accuracy, on_step=True)
            return nn.functional.cross_entropy(scores, batch[1])

    def shown(limit):
        def note(trainer, module, *_):
            module.narrow.rows = limit
            values.append(trainer.callback_metrics["accuracy"])

        values, noting = [], pl.callbacks.LambdaCallback(on_train_batch_end=note)
        trainer(sizer(20), noting, max_epochs=1).fit(Logging(), loader(20, 80))
        return values

    torch.testing.assert_close(shown(7), shown(99))


def test_the_trainers_results_are_pickled_without_the_net():
    class Pickling(pl.LightningModule):
        def test_step(self, batch):
            pickled.append(pickle.dumps(self.trainer._results))

    pickled = []
    trainer(BatchFit()).test(Pickling(), loader(10, 10), verbose=False)
    assert pickle.loads(pickled[0]) == {}
    assert b"batchfit" not in pickled[0]


def test_two_views_of_each_row_are_not_cut_apart():
    def two_views(rows):
        return [torch.cat([column, column]) for column in torch.utils.data.default_collate(rows)]

    class Shortage(pl.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            model.narrow.rows = 5

    callbacks = BatchFit(effective_batch_size="keep"), Shortage()
    with pytest.raises(torch.OutOfMemoryError, match="each example has several rows"):
        trainer(*callbacks).fit(Net(), DataLoader(dataset(), 8, collate_fn=two_views))
