"""LoRA on padded text under a real cap. Arguments: "crash", "attach" or "uncapped"; the device; a file for weights.

On a CPU the model is a pretrained one. On a card it is made here, so that nothing is downloaded.
"""

import json
import sys

import torch

from batchfit.transformers import attach
from tests.end_to_end.jobs.capping import cap_torch
from tests.rig import fine_tuning

way, device, path = sys.argv[1:]
torch.set_num_threads(1)
fine_tuning.warm_up(device)
trainer, facts = fine_tuning.trainer(device), {}
if way != "uncapped":
    cap_torch(device, fine_tuning.CAP)
finder = attach(trainer) if way == "attach" else None
trainer.train()
torch.save({name: weight.cpu() for name, weight in trainer.model.named_parameters() if weight.requires_grad}, path)
if finder:
    facts = {"size": finder.result.batch_size, "effective": finder.result.effective_batch_size}
print("RESULT", json.dumps(facts))
