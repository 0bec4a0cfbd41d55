"""Runs jobs that need a process of their own: a memory cap, several ranks, or another Keras backend."""

import atexit
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_module(module, *arguments, check=True, **environment):
    job = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"} | environment,
        capture_output=True,
        text=True,
        timeout=420,
    )
    assert not (check and job.returncode), f"exit {job.returncode}\n{job.stdout[-3000:]}\n{job.stderr[-5000:]}"
    return job


def let_gloo_finish_at_exit():
    """For each rank. A gloo thread that frees its last tensors while Python shuts down aborts the process.

    That is torch's own race, which a busy machine loses, and torch offers no way to wait for those threads.
    """
    atexit.register(time.sleep, 1)


def freeze_imports():
    """Each trial collects garbage, and would walk through the frameworks' modules for it. Call it before any model."""
    gc.collect()
    gc.freeze()


def torchrun(module, *arguments, ranks=2, check=True):
    launch = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks, "-m", module)
    return run_module("torch.distributed.run", *launch, *arguments, check=check, OMP_NUM_THREADS="1")
