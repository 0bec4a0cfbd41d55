import collections
import fractions
from pathlib import Path

import numpy as np
import torch

from batchfit._trainers.lightning import checkpoints


class Marks:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_the_record_is_read_without_running_anything_else_in_the_checkpoint():
    record = {"format_version": 1, "batch_size": 8, "lr_factor": 1.5}
    others = [Marks(), np.ones(3), {1, 2}, fractions.Fraction(1, 3), collections.deque([1]), torch.float32]
    torch.save({"state_dict": torch.nn.Linear(2, 2).state_dict(), "others": others, "batchfit": record}, "one.ckpt")
    assert checkpoints.read_ahead("one.ckpt") == {"batchfit": record}
    assert not Path("ran").exists()
