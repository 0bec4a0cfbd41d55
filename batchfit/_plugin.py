"""The entry point that every Lightning Trainer calls. Unless it is asked for, it must import no more than this."""

import functools
import os
import sys
from typing import Any

from batchfit._command import running_command

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _is_switched_on() -> bool:
    value = os.environ.get("BATCHFIT", "").strip().lower()
    if value and value not in _ON + _OFF:
        from batchfit._core.errors import InputError

        raise InputError(
            f"BATCHFIT={os.environ['BATCHFIT']} means nothing. Use one of {', '.join(_ON)}, or of {', '.join(_OFF)}. "
            "To give options, use the command: batchfit --effective-batch-size keep train.py"
        )
    return value in _ON


def callbacks() -> list[object]:
    command = running_command()
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        module = sys.modules.get(f"{namespace}.trainer.connectors.checkpoint_connector")
        _guard_resuming(getattr(module, "_CheckpointConnector", object))
    if not (_is_switched_on() or command):
        return []
    from batchfit.lightning import BatchFit

    callback = BatchFit(**(command.options if command else {}))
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
            from batchfit._trainers.lightning.resuming_without import refuse_other_sizes

            refuse_other_sizes(self.trainer, checkpoint)

    vars(guarded)["is_guarded"] = True
    connector.restore_training_state = guarded  # type: ignore[attr-defined]
