"""Python imports this as it starts, in each process that a script starts under `--dry-run`."""

from batchfit._command import running_command
from batchfit._patches import Patches

if command := running_command():
    Patches(command.options)
