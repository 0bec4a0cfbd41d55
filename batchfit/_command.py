"""What the `batchfit` command was given. It is in the environment, which the ranks that Lightning starts inherit."""

import json
import os
import sys
from typing import Any, NamedTuple, NoReturn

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


def end_dry_run(status: int) -> NoReturn:
    """Without unwinding: a `finally` block or a trainer's hook would save an untrained model over a trained one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
