import torch

import batchfit


def test_a_peak_that_only_the_system_could_read_still_counts_the_model():
    model = torch.nn.Linear(4096, 4096).requires_grad_(False)
    with torch.autograd.profiler.profile():  # so that batchfit cannot start its own
        result = batchfit.find_max_batch(model, sample=torch.ones(2, 4096), training=False, max_batch_size=64)
    assert min(trial.peak_bytes for trial in result.trials) >= model.weight.nbytes
