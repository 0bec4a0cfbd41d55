"""How many sizes a search tries, on real memory."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from batchfit.lightning import BatchFit
from tests.lightning.modules import trainer


class Wide(pl.LightningModule):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers or [nn.Linear(4, 8192), nn.Tanh()])

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def sized(own_size, rows, **options):
    data = DataLoader(torch.utils.data.TensorDataset(torch.ones(rows, 4)), own_size)
    trainer(callback := BatchFit(memory_limit="64MiB", **options), max_epochs=1).fit(Wide(), data)
    return callback.result, {trial.batch_size for trial in callback.result.trials}


@pytest.mark.parametrize(("own_size", "rows", "answer"), [(256, 1024, 256), (8, 10_000, 16)])
def test_the_own_size_or_the_quality_size_takes_three_sizes(own_size, rows, answer):
    result, sizes = sized(own_size, rows)
    assert (result.batch_size, result.limited_by) == (answer, "quality")
    assert len(sizes) <= 3


@pytest.mark.parametrize("own_size", [512, 4096])
def test_a_recipe_that_has_to_accumulate_takes_five_sizes_and_runs_its_answer_once(own_size):
    result, sizes = sized(own_size, 4096, effective_batch_size="keep")
    assert result.accumulation_steps > 1
    assert len(sizes) <= 5
    assert [trial.batch_size for trial in result.trials].count(result.batch_size) == 1


def test_packed_rows_that_fit_at_the_own_size_are_not_charged_for_accumulation():
    texts = [torch.ones(200 if index % 20 == 0 else 10, 4) for index in range(640)]
    torch.manual_seed(0)
    model = Wide(nn.Linear(4, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))
    data = DataLoader(texts, 32, shuffle=True, collate_fn=lambda rows: (torch.cat(rows), torch.ones(len(rows))))
    trainer(callback := BatchFit(effective_batch_size="keep", memory_limit="27MiB"), max_epochs=1).fit(model, data)
    assert (callback.result.batch_size, callback.result.accumulation_steps) == (32, 1)
