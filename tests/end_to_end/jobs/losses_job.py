"""The table of losses against a real allocator. Arguments: the trainer, the device, and the losses if not all."""

import functools
import json
import sys

import pytest
import torch

from tests.exact import runs
from tools.processes import freeze_imports
from tools.rig import losses
from tools.rig.capping import cap_torch, lift_cap

freeze_imports()
trainer, device, *names = sys.argv[1:]
#: In MiB. The batches need about twice as much.
CAP = 150
torch.set_num_threads(1)


def train(job, has_batchfit):
    model = job.make_model().double().to(device)
    found = runs.TRAINERS[trainer](job, model, functools.partial(setattr, model, "updates"), has_batchfit)
    return runs.Outcome(model, None, *found)


def distance_of(loss):
    model = functools.partial(losses.Model, loss is losses.batch_norm, width=32, depth=16)
    job = runs.Job(loss, model, losses.rows_of(32 * (6 if device == "cuda" else 2), tokens=320), device=device)
    own = train(job, has_batchfit=False)
    cap_torch(device, CAP)
    with pytest.raises(RuntimeError, match="memory"):
        train(job, has_batchfit=False)
    ours = train(job, has_batchfit=True)
    lift_cap(device)
    return runs.distance(ours, own, job)


chosen = [loss for loss in (*losses.ADDITIVE, *losses.OTHERS) if loss.__name__ in names or not names]
print("RESULT", json.dumps({loss.__name__: distance_of(loss) for loss in chosen}))
