"""A dry run ends at the first fit, in whichever of the script's processes that is."""

import contextlib
import os
import sys
import threading
from multiprocessing.connection import Client, Listener
from typing import NoReturn

import psutil

from batchfit._command import DryRun, dry_run


def begin() -> DryRun:
    """In the command's process."""
    startup = os.path.join(os.path.dirname(__file__), "_startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.getenv("PYTHONPATH"))))
    listener = Listener()

    def exit_when_told() -> None:
        connection = listener.accept()
        end(connection.recv_bytes()[0])

    threading.Thread(target=exit_when_told, daemon=True).start()
    return DryRun(os.getpid(), str(listener.address))


def end(status: int) -> NoReturn:
    """Without unwinding: a `finally` block or a trainer's hook would save an untrained model over a trained one."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        if (run := dry_run()) and run.pid != os.getpid():
            _end_the_others(run, status)
    finally:
        os._exit(status)


def _end_the_others(run: DryRun, status: int) -> None:
    """Parents go before their children, so that none goes on as if its child had finished."""
    others = psutil.Process(run.pid).children(recursive=True)
    with contextlib.suppress(OSError), Client(run.address) as connection:  # another may have ended the command
        connection.send_bytes(bytes([status]))
        connection.poll(None)
    for process in others:
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
