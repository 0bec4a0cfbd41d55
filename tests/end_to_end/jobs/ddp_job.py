"""Two gloo ranks on loopback, with limits of 32 and 8. Arguments: the strategy, and how rank 1 fails."""

import sys
from pathlib import Path

import torch

from tests.lightning.modules import OwnLoaders, sizer, trainer
from tools.processes import freeze_imports, let_gloo_finish_at_exit

freeze_imports()
let_gloo_finish_at_exit()


class Uneven(OwnLoaders):
    def __init__(self, failure):
        super().__init__(batch_size=2, stateful=False)
        self.failure = failure

    def training_step(self, batch, batch_idx):
        def fail(*_):
            raise ZeroDivisionError("unrelated") if self.failure == "unrelated" else torch.OutOfMemoryError()

        too_many = len(batch[0]) > (32, 8)[self.global_rank]
        # An error that the own size escapes would only make the run keep that size.
        if self.global_rank and (self.failure == "unrelated" or (too_many and self.failure != "backward")):
            fail()
        loss = super().training_step(batch, batch_idx)
        assert self.all_gather(loss).shape == (2,)
        if too_many:
            loss.register_hook(fail if self.global_rank else lambda _: (_ for _ in ()).throw(MemoryError()))
        return loss

    def on_train_end(self):
        Path(f"rank{self.global_rank}").write_text(f"{self.sizes[0]} {self.rates[0]} {self.net[0].weight.sum()}")


if __name__ == "__main__":
    callback = sizer(None, verbose=True)
    fitted = trainer(callback, devices=2, strategy=sys.argv[1], max_epochs=1)
    fitted.fit(Uneven(sys.argv[2]))
    if fitted.is_global_zero:
        print("effective", callback.result.effective_batch_size, "steps", callback.result.steps_per_epoch)
