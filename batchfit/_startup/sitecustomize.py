"""Python imports this as it starts, in each process that a script starts under `--dry-run`."""

import importlib.machinery
import os
import runpy
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and hidden.origin:
    runpy.run_path(hidden.origin, run_name="sitecustomize")

from batchfit._command import running_command  # noqa: E402 - that file may put batchfit on the path
from batchfit._patches import Patches  # noqa: E402

if command := running_command():
    Patches(command.options)
