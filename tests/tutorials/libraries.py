"""Programs in the manner of the guides of three libraries built on Lightning. `make test-libraries` runs them."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest

from tests.tutorials.comparing import assert_is_the_summarys_run, grows, programs_in

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}
WAVE = (np.sin(np.arange(812) / 5) + np.random.default_rng(0).normal(0, 0.1, 812)).astype("float32")


def forecast_by_darts(script, **validation):
    import darts.models

    model = darts.models.DLinearModel(
        input_chunk_length=12,
        output_chunk_length=1,
        kernel_size=5,
        batch_size=script.size(4),
        n_epochs=3,
        random_state=0,
        optimizer_kwargs={"lr": script.rate(1e-3)},
        pl_trainer_kwargs={"callbacks": script.lightning(), **QUIET},
    )
    model.fit(darts.TimeSeries.from_values(WAVE), **validation)
    (script.added,) = [one for one in model.trainer.callbacks if hasattr(one, "recoveries")] or [None]  # it is copied
    return model.model


@grows
def with_darts(script):
    return forecast_by_darts(script)


@grows
def with_darts_and_validation(script):
    import darts

    return forecast_by_darts(script, val_series=darts.TimeSeries.from_values(WAVE[:40]))


@grows
def with_pytorch_forecasting(script):
    import pytorch_forecasting as forecasting

    frame = pd.DataFrame({"time": np.arange(len(WAVE)), "value": WAVE, "series": "a"})
    lengths = {"max_encoder_length": 8, "max_prediction_length": 2}
    rows = forecasting.TimeSeriesDataSet(
        frame, "time", "value", ["series"], time_varying_unknown_reals=["value"], **lengths
    )
    sizes = {"hidden_size": 4, "rnn_layers": 1, "dropout": 0}
    model = forecasting.DeepAR.from_dataset(rows, learning_rate=script.rate(1e-3), optimizer="adam", **sizes)
    trainer = pl.Trainer(max_epochs=3, gradient_clip_val=0.1, callbacks=script.lightning(), **QUIET)
    trainer.fit(model, rows.to_dataloader(batch_size=script.size(4)), rows.to_dataloader(False, batch_size=256))
    return model


def with_scvi(script):
    import scvi

    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(cells := scvi.data.synthetic_iid(n_genes=20), batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=8, n_latent=2)
    model.train(3, accelerator="cpu", train_size=1.0, callbacks=script.lightning(), enable_progress_bar=False)
    return model.module


@pytest.mark.parametrize("program", programs_in(globals()), ids=lambda program: program.__name__)
def test_a_program(program):
    assert_is_the_summarys_run(program)
