"""What a first search runs, in steps and rows."""

from batchfit.lightning import BatchFit
from tests.lightning.modules import Net, loader, sizer, trainer

#: Global, so that the search does not restore it.
sizes = []


class Counted(Net):
    def on_train_start(self):
        self.searched = list(sizes)

    def training_step(self, batch, batch_idx):
        sizes.append(len(batch[0]))
        return super().training_step(batch, batch_idx)


def searched_with(callback, size):
    sizes.clear()
    trainer(callback, max_epochs=1).fit(model := Counted(), loader(size, rows=8192))
    return model.searched


def test_a_batch_that_plainly_fits_and_stays_costs_three_steps_at_most():
    assert 2 * 256 <= sum(searched_with(BatchFit(effective_batch_size="keep"), 256)) <= 3 * 256


def test_a_run_that_outlives_errors_compares_fewer_batches():
    options = {"size": None, "memory_limit": "200KiB", "margin": 0.1, "tolerance": 0.02}
    insured, uninsured = (searched_with(sizer(recover=recover, **options), 4) for recover in (False, True))
    assert len(uninsured) <= len(insured) - 5
