"""One rank cuts its batches by length while the other runs them whole, in a loop and under Lightning."""

import functools

import lightning.pytorch as pl
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import batchfit
from batchfit._recovery.by_length import measuring
from batchfit.lightning import BatchFit
from tests.by_length import texts
from tests.end_to_end.jobs.ranks import common
from tests.end_to_end.jobs.ranks.common import RANK, assert_same_run, scenario

measuring.seconds_of = functools.partial(texts.simulated_seconds, 100_000 if RANK else 12)
ROWS = texts.tokens(texts.lengths(384))


def loader():
    return DataLoader(ROWS[RANK::2], 16, collate_fn=texts.for_a_classifier)


def assert_only_the_first_rank_has_cut(passes):
    rows = [count for count, _ in passes.shapes]
    assert sum(rows) == len(ROWS) // 2
    assert (set(rows) == {16}) == (RANK == 1)


@scenario
def in_a_loop():
    def trained(by_length, **settings):
        wrapper = DistributedDataParallel(model := texts.bert(), **settings)
        optimizer, passes = torch.optim.SGD(model.parameters(), 0.01), texts.Passes(model)
        guard = batchfit.Guard(wrapper, lambda model, batch: model(**batch).loss, by_length=by_length, verbose=False)
        for batch in loader():
            guard.backward(batch)
            optimizer.step()
            optimizer.zero_grad()
        return model, passes

    for settings in ({}, {"static_graph": True}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        (own, _), (ours, passes) = trained(False, **settings), trained(True, **settings)
        assert_same_run(ours, own, tolerance=1e-5)
        assert_only_the_first_rank_has_cut(passes)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = texts.bert()
        self.passes = texts.Passes(self.model)

    def training_step(self, batch):
        return self.model(**batch).loss

    def on_validation_start(self):
        self.passes.shapes.clear()

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@scenario
def under_lightning():
    def trained(*callbacks):
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "use_distributed_sampler"), False)
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[*callbacks], **off)
        trainer.fit(module := Module(), loader(), loader())
        return module, trainer.callback_metrics["val_loss"]

    (own, own_loss), (ours, loss) = trained(), trained(BatchFit(effective_batch_size="keep", verbose=False))
    assert_same_run(ours, own, tolerance=1e-5)
    torch.testing.assert_close(loss, own_loss)
    assert_only_the_first_rank_has_cut(ours.passes)


common.start()
common.run_scenarios()
