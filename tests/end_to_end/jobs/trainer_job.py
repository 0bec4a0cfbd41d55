"""A Trainer under a real cap. Arguments: the job; "crash", "attach" or "uncapped"; the device; a file for weights."""

import json
import sys

import torch

from batchfit.transformers import attach
from tools.processes import freeze_imports
from tools.rig import fine_tuning
from tools.rig.capping import cap_torch, lift_cap

freeze_imports()
job, way, device, path = sys.argv[1:]
make, cap = {
    "lora": (fine_tuning.trainer, fine_tuning.CAP),
    "contrastive": (fine_tuning.contrastive_trainer, 450),
    "one_row": (fine_tuning.one_row_trainer, 220),
}[job]


def weights():
    return torch.cat([weight.detach().cpu().flatten() for weight in trainer.model.parameters() if weight.requires_grad])


torch.set_num_threads(1)
make(device, rows=2).train()  # loads what is lazy
trainer, facts = make(device), {}
before = weights()
if way != "uncapped":
    cap_torch(device, cap)
finder = attach(trainer) if way == "attach" else None
trainer.train()
lift_cap(device)
torch.save({"weights": weights(), "change": weights() - before}, path)
if result := finder and finder.result:
    facts = {
        "size": result.batch_size,
        "effective": result.effective_batch_size,
        "is_recomputed": bool(result.recomputed),
    }
print("RESULT", json.dumps(facts))
