"""Padded text under `Guard`, with the real clock and a cap in which its longest parts fail. Argument: the device."""

import sys

import torch

import batchfit
from tests.by_length import texts
from tools.rig.capping import cap_torch

(device,) = sys.argv[1:]
torch.set_num_threads(1)
model = texts.llama(256, 2).to(device)
rows = texts.tokens([*texts.lengths(52, 12, 64), *[256] * 12])
batch = {name: column.to(device) for name, column in texts.for_a_language_model(rows).items()}


def gradient():
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()
    model.zero_grad()
    return found


model(**batch).loss.backward()
own, passes = gradient(), texts.Passes(model)
guard = batchfit.Guard(model, lambda model, batch: model(**batch).loss)
guard.backward(batch)  # loads what is lazy
model.zero_grad()
passes.shapes.clear()
cap_torch(device, 60)
guard.backward(batch)
assert guard.recoveries
assert (gradient() - own).norm() < 1e-4 * own.norm()
assert passes.positions < 0.5 * batch["input_ids"].numel()
