"""Leaves a large frozen model out of the saved copy.

TensorFlow never writes to a buffer that has a second reference, so that reference is a copy which costs nothing
until a step does write to the variable.
"""

from typing import Any

import tensorflow as tf

from batchfit._backends.tensorflow.device import nbytes
from batchfit._backends.tensorflow.state import copy_of
from batchfit._trial.snapshot import Snapshot, Watch
from batchfit._trial.stash import Read


def _shared_value(variable: Any) -> Any:
    # After a sparse read, such as an embedding's, TensorFlow would hand out a copy.
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return variable.read_value()


class FrozenVariables(Watch):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._unsaved: dict[int, tuple[Any, Any]] = {}
        self._saved: dict[int, Read] = {}
        snapshot.exits.callback(self._unsaved.clear)

    def takes(self, variable: Any) -> bool:
        """Whether the values of `variable` are now in this one's care."""
        if not self.is_worth_leaving_out(nbytes(variable)):
            return False
        self._unsaved[id(variable)] = variable, _shared_value(variable)
        self.snapshot.on_restore(lambda: variable.assign(self._values_of(variable), read_value=False))
        return True

    def _values_of(self, variable: Any) -> Any:
        return self._saved[id(variable)]() if id(variable) in self._saved else self._unsaved[id(variable)][1]

    def after_step(self) -> None:
        for key, (variable, original) in list(self._unsaved.items()):
            if tf.reduce_all((current := _shared_value(variable)) == original):
                self._unsaved[key] = variable, current  # a sparse read moves the variable to a new buffer
            else:
                self._saved[key] = copy_of(original, self.snapshot)
                del self._unsaved[key]
