"""Under Lightning, logs and outputs are those of the padded batch, in its order."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from batchfit.lightning import BatchFit
from tests.by_length import texts
from tests.lightning.modules import trainer

pytestmark = pytest.mark.usefixtures("clock")
ROWS = texts.tokens(texts.lengths(384))


class Classifier(pl.LightningModule):
    kept = None

    def __init__(self):
        super().__init__()
        self.model = texts.bert()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch):
        output = self.model(**batch)
        self.log_dict({"loss": output.loss, "confidence": output.logits.softmax(1)[:, 0].mean()}, batch_size=16)
        self.more(batch, output)
        return {"loss": output.loss, "scores": output.logits.detach()}

    def validation_step(self, batch):
        output = self.model(**batch)
        self.accuracy.update(output.logits, batch["labels"])
        self.log("val_loss", output.loss, batch_size=len(batch["labels"]))
        self.more(batch, output)

    def on_validation_epoch_end(self):
        self.log("accuracy", self.accuracy.compute())

    def predict_step(self, batch):
        output = self.model(**batch)
        self.more(batch, output)
        return output.logits, batch["attention_mask"].sum(1).tolist()

    def more(self, batch, output):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class LogsPerplexity(Classifier):
    def more(self, batch, output):
        if not self.trainer.predicting:
            self.log("perplexity", (10 * output.loss).exp(), batch_size=16)


class LogsPadding(Classifier):
    def more(self, batch, output):
        if not self.trainer.predicting:
            self.log("filled", batch["attention_mask"].float().mean(), batch_size=16)


class KeepsRows(Classifier):
    def setup(self, stage):
        self.kept = self.kept or []

    def more(self, batch, output):
        self.kept.append(batch["attention_mask"].sum(1).tolist())


class WritesRows(Classifier):
    def more(self, batch, output):
        if self.trainer.predicting:
            with open(self.path, "a") as file:
                print(*batch["attention_mask"].sum(1).tolist(), file=file)


class KeepsSomeBatches(KeepsRows):
    def more(self, batch, output):
        if self.global_step % 7 == 6:
            self.kept.append(batch["attention_mask"].sum(1).tolist())


class KeepsRareRows(KeepsRows):
    def more(self, batch, output):
        self.kept.extend(length for length in batch["attention_mask"].sum(1).tolist() if length in range(40, 50))


class KeepsALongList(KeepsRows):
    def setup(self, stage):
        self.kept = self.kept or [0] * 5000

    def more(self, batch, output):
        self.kept.extend(batch["attention_mask"].sum(1).tolist())


class KeepsInAGlobal(Classifier):
    def on_predict_start(self):
        KEPT.clear()

    def predict_step(self, batch):
        KEPT.extend(batch["attention_mask"].sum(1).tolist())
        return self.model(**batch).logits

    def on_predict_end(self):
        self.kept = list(KEPT)


class LogsSomeBatches(Classifier):
    def more(self, batch, output):
        filled = {"filled": batch["attention_mask"].float().mean()} if self.global_step % 7 == 6 else {}
        _ = self.trainer.predicting or self.log_dict(filled, batch_size=16)


class AddsToItsBatch(Classifier):
    def validation_step(self, batch):
        super().validation_step(batch)
        batch["seen"] = True

    def on_validation_batch_end(self, outputs, batch, *_):
        assert batch["seen"]


class PredictsRareRows(Classifier):
    def predict_step(self, batch):
        lengths = batch["attention_mask"].sum(1).tolist()
        return self.model(**batch).logits, [length for length in lengths if length > 50]


class PredictsClassesThatSeePadding(Classifier):
    def predict_step(self, batch):
        return (self.model(**batch).logits[:, 0] + 0.3 / batch["input_ids"].shape[1]).gt(0)


KEPT = []
KINDS = [Classifier, LogsPerplexity, LogsPadding, LogsSomeBatches, WritesRows, AddsToItsBatch, PredictsRareRows]
KINDS += [PredictsClassesThatSeePadding, KeepsRows, KeepsSomeBatches, KeepsRareRows, KeepsALongList, KeepsInAGlobal]


def run(kind, has_batchfit):
    module, seen = kind(), []
    module.path, passes = f"rows-{has_batchfit}.txt", texts.Passes(module.model)

    def note(trainer, module, outputs, *_):
        seen.append({**trainer.callback_metrics, "scores": outputs["scores"]})

    hooks = pl.callbacks.LambdaCallback(on_train_start=lambda *_: passes.shapes.clear(), on_train_batch_end=note)
    fit = trainer(hooks, *[BatchFit(effective_batch_size="keep")] * has_batchfit, max_epochs=1, num_sanity_val_steps=0)
    loader = DataLoader(ROWS, 16, collate_fn=texts.for_a_classifier)
    positions = []
    fit.fit(module, loader, loader)
    seen.append(dict(fit.callback_metrics))
    positions.append(passes.positions)
    seen.append(fit.predict(module, loader))
    return module, seen, [*positions, passes.positions - positions[0]]


@pytest.mark.parametrize("kind", KINDS)
def test_logs_outputs_and_notes_are_those_of_the_whole_batch(kind, tmp_path):
    (own, expected, own_positions), (ours, seen, positions) = (run(kind, on) for on in (False, True))
    torch.testing.assert_close(seen, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(texts.weights_of(ours), texts.weights_of(own))
    if kind is Classifier:
        assert all(now < 0.7 * before for now, before in zip(positions, own_positions, strict=True))
    assert ours.kept == own.kept
    if kind is WritesRows:
        assert (tmp_path / ours.path).read_text() == (tmp_path / own.path).read_text()
