"""What the `batchfit` command was given. It is in the environment, which the script's processes inherit."""

import json
import os
from typing import Any, NamedTuple

VARIABLE = "BATCHFIT_COMMAND"


class DryRun(NamedTuple):
    #: The command's process, and the children that it had before the script began, such as a shell's `tee`.
    pid: int
    spared: list[int]
    #: Where that process listens, on the loopback address, for what to print and when to exit.
    port: int
    key: str


class Command(NamedTuple):
    options: dict[str, Any]
    dry_run: DryRun | None

    def publish(self) -> None:
        os.environ[VARIABLE] = json.dumps(self)


def running_command() -> Command | None:
    if VARIABLE not in os.environ:
        return None
    options, dry_run = json.loads(os.environ[VARIABLE])
    return Command(options, dry_run and DryRun(*dry_run))


def dry_run() -> DryRun | None:
    return command.dry_run if (command := running_command()) else None
