"""What release 0.1.0 wrote opens whole, and each run goes on at its size and rate."""

import dataclasses
import json
import pickle
import shutil

import keras
import pytest
import torch

import batchfit
import batchfit.keras
import batchfit.lightning
from tests.keras.models import Observer
from tests.released.programs import FILES, Module, X, Y, keras_model, lightning_trainer, loader

STORED_RESULT = json.loads((FILES / "result.json").read_text())
#: Updates 5 to 9 of a ramp from 0.01 to 0.04 over 8 updates, each of two batches.
LIGHTNING_RATES = [0.01 + 0.03 * min(1, update / 8) for update in range(5, 10) for _ in range(2)]
#: Keras moves along the same ramp with each batch.
KERAS_RATES = [0.01 + 0.03 * min(1, batch / 16) for batch in range(10, 20)]


def unpickled(name):
    return pickle.loads((FILES / name).read_bytes())


def sizes_and_factor(result):
    return result.batch_size, result.accumulation_steps, result.base_batch_size, result.lr_factor


@pytest.mark.parametrize("read", [lambda: batchfit.Result.from_dict(STORED_RESULT), lambda: unpickled("result.pickle")])
def test_a_result_opens_whole_and_gives_its_size_and_rate(read):
    result = read()
    assert result.to_dict() == STORED_RESULT
    optimizer = torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), 0.01)
    batchfit.scale_learning_rate(optimizer, result)
    assert (batchfit.rebatch(loader(), result).batch_size, optimizer.param_groups[0]["lr"]) == (40, 0.04)


def test_trials_that_were_pickled_by_themselves_open():
    assert [dataclasses.asdict(trial) for trial in unpickled("trials.pickle")] == STORED_RESULT["trials"]


def test_a_pickled_report_opens():
    report = unpickled("report.pickle")
    assert (report.batch_size, report.weights_bytes, report.max_batch("1MiB") > 40) == (40, 20, True)
    assert "largest tensors" in str(report)


def test_a_lightning_checkpoint_resumes():
    module, callback = Module(), batchfit.lightning.BatchFit()
    lightning_trainer(callback, epochs=2).fit(module, loader(), ckpt_path=FILES / "lightning.ckpt")
    assert sizes_and_factor(callback.result) == (20, 2, 10, 4)
    assert (module.sizes, module.rates) == ([20] * 10, pytest.approx(LIGHTNING_RATES))


def test_a_keras_file_resumes():
    model, callback, observer = keras.saving.load_model(FILES / "model.keras"), batchfit.keras.BatchFit(), Observer()
    model.fit(X, Y, 10, epochs=2, initial_epoch=1, callbacks=[callback, observer], verbose=0)
    assert sizes_and_factor(callback.result) == (20, 2, 10, 4)
    assert observer.rates == pytest.approx(KERAS_RATES)


def test_a_backup_folder_resumes():
    backup = keras.callbacks.BackupAndRestore(str(shutil.copytree(FILES / "backup", "backup")))
    model, callback, observer = keras_model(), batchfit.keras.BatchFit(), Observer()
    model.fit(X, Y, 10, epochs=2, callbacks=[callback, backup, observer], verbose=0)
    assert sizes_and_factor(callback.result) == (20, 2, 10, 4)
    assert observer.rates == pytest.approx(KERAS_RATES[::2])  # an update is one batch, and no longer two
    assert int(model.optimizer.iterations) == 10
