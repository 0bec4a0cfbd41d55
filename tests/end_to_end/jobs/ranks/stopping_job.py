"""A sharded run in which rank 1 runs out of memory after its third batch. The argument names the trainer."""

import sys

from tests.end_to_end.jobs.ranks import common


def under_lightning():
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.strategies import ModelParallelStrategy

    from batchfit.lightning import BatchFit
    from tests.end_to_end.jobs.ranks.modules import Sharded, fit, loaders

    def squeeze(trainer, module, *_):
        module.net.gate.rows = 1 if common.RANK and trainer.global_step >= 3 else module.net.gate.rows

    fit(Sharded(), ModelParallelStrategy(2, 1), loaders(8), BatchFit(), LambdaCallback(on_train_batch_end=squeeze))


def under_the_trainer():
    import transformers
    from transformers.distributed import DistributedConfig

    from batchfit.transformers import attach
    from tests.trainer.models import Gate, arguments, causal, trainer

    class Squeeze(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            gate.rows = 1 if common.RANK and state.global_step >= 3 else gate.rows

    causal().save_pretrained("model")
    common.everyones("saved")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "model", distributed_config=DistributedConfig(fsdp_size=2)
    )
    gate = Gate(model)
    attach(made := trainer(model, arguments(8, ddp_backend="gloo"), callbacks=[Squeeze()]))
    made.train()


common.start()
{"lightning": under_lightning, "trainer": under_the_trainer}[sys.argv[1]]()
