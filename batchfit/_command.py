"""What the `batchfit` command was given. It is in the environment, which the ranks that Lightning starts inherit."""

import json
import os
from typing import Any, NamedTuple

_VARIABLE = "BATCHFIT_COMMAND"


class Command(NamedTuple):
    options: dict[str, Any]
    is_dry_run: bool

    def publish(self) -> None:
        os.environ[_VARIABLE] = json.dumps(self)


def running_command() -> Command | None:
    return Command(*json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None


def is_dry_run() -> bool:
    return (command := running_command()) is not None and command.is_dry_run
