"""Under `torchrun`: ranks with unequal room agree on a size, one recovers, and all end with the plain run's weights."""

import os

import transformers

from batchfit.transformers import attach
from tests.trainer.models import Gate, arguments, assert_same_weights, causal, logged, texts, trainer
from tools.processes import freeze_imports, let_gloo_finish_at_exit

freeze_imports()
let_gloo_finish_at_exit()
rank = int(os.environ["RANK"])


class Squeeze(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        gate.rows = 3 if rank else gate.rows


def make():
    args = arguments(24, ddp_backend="gloo", eval_strategy="epoch", per_device_eval_batch_size=4)
    return trainer(causal(), args, texts(96), eval_dataset=texts(16))


(plain := make()).train()
gate = Gate((ours := make()).model, (14, 9)[rank])
ours.add_callback(Squeeze())
finder = attach(ours)
ours.train()
assert_same_weights(ours, plain)
assert len(logged(ours, "eval_loss")) == 2
sizes = f"{finder.result.batch_size} x {finder.result.accumulation_steps} of {finder.result.effective_batch_size}"
print(f"rank {rank}: {sizes}, {bool(finder.recoveries)}")
