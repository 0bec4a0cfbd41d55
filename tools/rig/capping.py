import json
import os
import subprocess

import psutil

#: What a job may take of a card, so that it lasts no longer on a large one.
CARD_CAP = 3 << 30
#: In the "cliff" way, a step on more rows than this asks for more memory than any cap here allows.
CLIFF = 24


def options_for(way):
    """A job runs with the defaults ("auto"), with them against a "cliff", or in "power" mode."""
    return {"mode": "power"} if way == "power" else {}


def workspace_bytes(way, rows):
    """As when a library changes its algorithm at some size. No forecast sees it coming, so the allocator refuses."""
    return (rows > CLIFF) * (2 * CARD_CAP if way == "cliff" else 0)


def cap_process(mebibytes):
    """From now on the allocator really fails. Call it after one warm-up step, which loads what is lazy."""
    import resource  # Windows has none, and runs the jobs on a card only

    limit = psutil.Process().memory_info().data + (mebibytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def cap_torch(device, mebibytes):
    """So much more than is in use now."""
    if device == "cpu":
        return cap_process(mebibytes)
    import torch

    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (mebibytes << 20)
    return torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)


def lift_cap(device):
    if device == "cpu":
        import resource

        return resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    import torch

    return torch.cuda.set_per_process_memory_fraction(1.0)


def cap_card(framework):
    """Call it before the framework first uses the card."""
    if framework == "torch":
        import torch

        torch.cuda.set_per_process_memory_fraction(CARD_CAP / torch.cuda.get_device_properties(0).total_memory)
    elif framework == "tensorflow":
        import tensorflow as tf

        limit = tf.config.LogicalDeviceConfiguration(memory_limit=CARD_CAP >> 20)
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], [limit])
    else:
        question = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        mebibytes = int(subprocess.check_output(question).split()[0])
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str((CARD_CAP >> 20) / mebibytes)


def report(result, **more):
    errors = sum(trial.outcome == "out of memory" for trial in result.trials)
    facts = {"size": result.batch_size, "errors": errors, "limited_by": result.limited_by, "trials": len(result.trials)}
    print(f"RESULT {json.dumps(facts | {'device': result.device} | more)}\n", end="")  # in one write, for ranks
