"""Neither DeepSpeed nor a TPU can be had in the suite, so these are stand-ins with their names."""

import types

import pytest
import torch

import batchfit


def test_a_deepspeed_engine_is_refused_by_name():
    engine = type("DeepSpeedEngine", (torch.nn.Linear,), {"__module__": "deepspeed.runtime.engine"})(2, 1)
    with pytest.raises(batchfit.InputError, match="does not support DeepSpeed"):
        batchfit.find_max_batch(engine, sample=torch.ones(2, 2))
    with pytest.raises(batchfit.InputError, match="does not support DeepSpeed"):
        batchfit.find_max_batch(lambda size: pytest.fail("it ran"), state=[engine])


def test_a_model_on_a_tpu_is_refused_by_name():
    model = torch.nn.Linear(2, 1)
    model.parameters = lambda: [types.SimpleNamespace(device=torch.device("xla"))]
    with pytest.raises(batchfit.InputError, match="does not support TPUs"):
        batchfit.find_max_batch(model, sample=torch.ones(2, 2))
