"""What the `batchfit` command was given. It is in the environment, which the script's processes inherit."""

import json
import os
from typing import Any, NamedTuple

_VARIABLE = "BATCHFIT_COMMAND"


class DryRun(NamedTuple):
    #: The command's process, and where it waits to be given its exit status.
    pid: int
    address: str


class Command(NamedTuple):
    options: dict[str, Any]
    dry_run: DryRun | None

    def publish(self) -> None:
        os.environ[_VARIABLE] = json.dumps(self)


def running_command() -> Command | None:
    if _VARIABLE not in os.environ:
        return None
    options, dry_run = json.loads(os.environ[_VARIABLE])
    return Command(options, dry_run and DryRun(*dry_run))


def dry_run() -> DryRun | None:
    return command.dry_run if (command := running_command()) else None
