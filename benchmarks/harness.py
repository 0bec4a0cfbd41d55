"""What the benchmarks share: fresh processes, caps that batchfit's meter has no part in, and tables."""

import concurrent.futures
import logging
import multiprocessing
import os
import platform
import resource
import tempfile
import warnings

import psutil

from tools.rig import tensorflow_pool

# Without it glibc keeps freed tensors, and a limit moves with the sizes that were tried before.
os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# No folder can be made there, so every search is a first one.
os.environ["BATCHFIT_CACHE"] = os.devnull
#: The first seed of the generated jobs. None from here on was used to build or mend anything.
FIRST_SEED = 5000
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "lightning.pytorch", "batchfit.lightning"])


def _quietly(environment, function, *arguments):
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if "TF_CPU_BFC_MEM_LIMIT_IN_MB" in environment:
        tensorflow_pool.take_in_one_piece()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        return function(*arguments)


def isolated(function, *arguments, **environment):
    """`function(*arguments)` in a process of its own."""
    with concurrent.futures.ProcessPoolExecutor(1, _SERVER) as pool:
        return pool.submit(_quietly, environment, function, *arguments).result()


def ran_out_of_memory(error):
    """Whether that is why an isolated process raised `error`."""
    import batchfit

    aborted = isinstance(error, concurrent.futures.BrokenExecutor)  # libraries that cannot allocate sometimes do
    return aborted or batchfit.is_oom(error) or "could not create a primitive" in str(error)


def completes(function, *arguments, **environment):
    """Whether it runs to its end. Only running out of memory counts as no."""
    try:
        isolated(function, *arguments, **environment)
    except Exception as error:
        if not ran_out_of_memory(error):
            raise
        return False
    return True


def true_limit(fits, tolerance=0.02):
    """The largest size for which `fits(size)`, by doubling from 64 and then bisecting. No finder has a part in it."""
    low, high, size = 0, None, 64
    while high is None or high - low > max(1, tolerance * low):
        low, high = (size, high) if fits(size) else (low, size)
        size = (low + high) // 2 if high else 2 * size
    return low


def cap_process(mebibytes):
    limit = psutil.Process().memory_info().data + (mebibytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def tensorflow_cap(mebibytes):
    return {"KERAS_BACKEND": "tensorflow", **tensorflow_pool.settings(mebibytes)}


def quiet_trainer(*callbacks, **arguments):
    import lightning.pytorch as pl

    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(
        callbacks=list(callbacks), **{"devices": 1, "max_epochs": 1, "accelerator": "cpu"} | off | arguments
    )


def print_machine(device=None):
    print(f"{device or f'{os.cpu_count()} {platform.machine()} CPU cores'}, Python {platform.python_version()}\n")


def print_header(*names):
    print_row(*names)
    print("|" + "---|" * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
