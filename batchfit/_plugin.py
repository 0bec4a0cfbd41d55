"""The entry point that every Lightning Trainer calls. Without the variable it must import nothing."""

import functools
import os
import sys
from typing import Any


def callbacks() -> list[object]:
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        module = sys.modules.get(f"{namespace}.trainer.connectors.checkpoint_connector")
        _guard_resuming(getattr(module, "_CheckpointConnector", object))
    if os.environ.get("BATCHFIT", "").strip().lower() not in ("1", "true", "yes", "on"):
        return []
    from batchfit.lightning import BatchFit

    callback = BatchFit()
    callback.gives_way = True
    return [callback]


def _guard_resuming(connector: type) -> None:
    """Lightning has no hook for this, and nothing that a checkpoint can hold makes it refuse with a reason."""
    restore = vars(connector).get("restore_training_state")
    if restore is None or hasattr(restore, "is_guarded"):
        return

    @functools.wraps(restore)
    def guarded(self: Any) -> None:
        restore(self)
        if "batchfit" in (checkpoint := vars(self).get("_loaded_checkpoint") or {}):
            from batchfit._hosts.lightning.resuming_without import refuse_other_sizes

            refuse_other_sizes(self.trainer, checkpoint)

    vars(guarded)["is_guarded"] = True
    connector.restore_training_state = guarded  # type: ignore[attr-defined]
