"""A dry run ends at the first fit, in whichever of the script's processes that is."""

import atexit
import contextlib
import json
import os
import secrets
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Client, Listener
from typing import NoReturn

import psutil

from batchfit._command import VARIABLE, DryRun, dry_run

_LOOPBACK = "127.0.0.1"
_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")


def begin() -> DryRun:
    """Starts a dry run. It is called in the command's process, which listens for the script's others."""
    key = secrets.token_hex()
    listener = Listener((_LOOPBACK, 0), authkey=key.encode())
    threading.Thread(target=_serve, args=[listener], daemon=True).start()
    run = DryRun(os.getpid(), [child.pid for child in psutil.Process().children(True)], int(listener.address[1]), key)
    atexit.register(lambda: _kill(_started_by(run)))  # the script may not wait for the process that trains
    return run


def passed_on(environment: Mapping[str, str]) -> dict[str, str]:
    """A Python that starts with this environment takes part in the dry run."""
    path = os.pathsep.join(filter(None, (_STARTUP, environment.get("PYTHONPATH"))))
    return {**environment, VARIABLE: os.environ[VARIABLE], "PYTHONPATH": path}


def say(text: str, stream: str = "stdout") -> None:
    """Prints from the command's process, since the script may capture what its processes print."""
    if (run := dry_run()) and run.pid != os.getpid():
        _tell(run, [text, stream])
    else:
        print(text, file=getattr(sys, stream), flush=True)


def end(status: int) -> NoReturn:
    """Exits without unwinding: a `finally` block or a hook would save an untrained model over a trained one."""
    run = dry_run()
    assert run
    is_the_command = run.pid == os.getpid()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        others = _started_by(run)
        if not is_the_command:
            _tell(run, status)  # it raises if another process has ended the command, and is killing the rest
        _kill(others)
    finally:
        os._exit(status if is_the_command else 1)  # no launcher is to go on as after a finished fit


def _tell(run: DryRun, message: object) -> None:
    """Returns once the command has acted on it."""
    with Client((_LOOPBACK, run.port), authkey=run.key.encode()) as connection:
        connection.send_bytes(json.dumps(message).encode())
        connection.poll(None)


def _serve(listener: Listener) -> None:
    while True:
        with contextlib.suppress(Exception), listener.accept() as connection:
            message = json.loads(connection.recv_bytes())
            if isinstance(message, int):
                os._exit(message)
            say(*message)


def _started_by(run: DryRun) -> list[psutil.Process]:
    """Parents come before their children, so that none goes on as if its child had finished."""
    return [child for child in psutil.Process(run.pid).children(True) if child.pid not in (*run.spared, os.getpid())]


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "resource_tracker" not in " ".join(process.cmdline()):  # it frees what the others leave, and ends
                process.kill()
