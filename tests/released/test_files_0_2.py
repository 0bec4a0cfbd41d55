"""What release 0.2.0 wrote in the middle of an accumulated run resumes to the plain run's weights."""

import json

import keras
import numpy as np
import torch

import batchfit.keras
import batchfit.lightning
import batchfit.transformers
from tests.released.programs import keras_model
from tests.released.programs_0_2 import FILES, fit_keras, fit_lightning, hugging_face_trainer


def test_lightning():
    assert torch.load(FILES / "kept.ckpt")["batchfit"]["accumulation_steps"] == 4
    callback = batchfit.lightning.BatchFit(effective_batch_size="keep")
    resumed = fit_lightning(callback, checkpoint=FILES / "kept.ckpt")
    torch.testing.assert_close(resumed.state_dict(), fit_lightning().state_dict())


def test_a_grown_lightning_run_ends_as_it_did():
    assert torch.load(FILES / "grown.ckpt")["batchfit"]["format_version"] == 2
    resumed = fit_lightning(batchfit.lightning.BatchFit(), checkpoint=FILES / "grown.ckpt")
    torch.testing.assert_close(resumed.state_dict(), torch.load(FILES / "grown_at_the_end.pt"))


def test_the_trainer():
    assert json.loads((FILES / "checkpoint-3/batchfit.json").read_text())["accumulation_steps"] == 4
    (plain := hugging_face_trainer()).train()
    batchfit.transformers.attach(resumed := hugging_face_trainer())
    resumed.train(str(FILES / "checkpoint-3"))
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict())


def test_keras():
    model = keras.saving.load_model(FILES / "kept.keras")
    assert (model.optimizer.gradient_accumulation_steps, model.optimizer.name[-3:]) == (4, "_u1")
    fit_keras(model, batchfit.keras.BatchFit(effective_batch_size="keep"), epochs=2, initial_epoch=1)
    for ours, plain in zip(model.get_weights(), fit_keras(keras_model(), epochs=2).get_weights(), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-5)
