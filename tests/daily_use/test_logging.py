"""The loggers' files hold the sizes and the learning rate that ran."""

import json
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import batchfit
from batchfit.transformers import attach
from tests.lightning.modules import Net, loader, sizer, trainer
from tests.trainer import models


class Logged(Net):
    def __init__(self, lr=0.01):
        super().__init__(lr)
        self.save_hyperparameters()


def as_logged(size, accumulation, rate):
    values = {"batch_size": size, "accumulation_steps": accumulation, "effective_batch_size": size * accumulation}
    return {f"batchfit/{name}": value for name, value in (values | {"learning_rate": pytest.approx(rate)}).items()}


def events_in(folder):
    return EventAccumulator(str(folder)).Reload()


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
@pytest.mark.parametrize(("module", "own"), [(Logged, {"lr": 0.01}), (Net, {})])
def test_lightnings_loggers(kind, module, own):
    trainer(sizer(40), logger=(logger := kind("logs"))).fit(model := module(), loader())
    expected = own | as_logged(model.sizes[0], 1, model.rates[-1])
    assert (model.sizes[0], model.rates[-1]) == (40, pytest.approx(0.04))
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == expected
    if kind is TensorBoardLogger:
        start = events_in(logger.log_dir).PluginTagToContent("hparams")["_hparams_/session_start_info"]
        columns = parse_session_start_info_plugin_data(start).hparams
        assert {name: value.number_value for name, value in columns.items()} == expected


def test_tensorboard_keeps_the_columns_of_a_module_that_logs_its_own_later():
    class Late(Net):
        def on_train_start(self):
            self.logger.log_hyperparams({"width": 8}, {"hp/accuracy": 0})

    trainer(sizer(40), logger=(logger := TensorBoardLogger("logs"))).fit(Late(), loader())
    first = events_in(logger.log_dir).PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert set(parse_session_start_info_plugin_data(first).hparams) == {"width", *as_logged(40, 1, 0.04)}


def test_a_logger_that_refuses_them_still_gets_the_modules():
    class Strict(CSVLogger):
        def log_hyperparams(self, params):
            if "batchfit/batch_size" in params:
                raise ValueError("it was logged with another value")
            super().log_hyperparams(params)

    with pytest.warns(batchfit.BatchFitWarning, match="Strict did not take"):
        trainer(sizer(40), logger=(logger := Strict("logs"))).fit(Logged(), loader())
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == {"lr": 0.01}


def test_the_trainers_integrations():
    trained = models.trainer(models.causal(), models.arguments(report_to=["tensorboard"]))
    attach(trained, max_batch_size=16)
    trained.train()
    (events,) = Path("run").rglob("events.out.*")
    (text,) = events_in(events.parent).Tensors("args/text_summary")
    logged = json.loads(text.tensor_proto.string_val[0])
    assert {name: value for name, value in logged.items() if "batchfit" in name} == as_logged(16, 3, 0.1)
    assert "batchfit/batch_size" not in trained.args.to_dict()
