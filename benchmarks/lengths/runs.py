"""One run of a task, in a process of its own."""

import statistics
import time
from typing import NamedTuple

from benchmarks.lengths.tasks import ROWS_PER_UPDATE, SCALES, collate, model_of


class Outcome(NamedTuple):
    #: From the first update to the last, and from the call of `train`.
    seconds: float
    with_search: float
    #: Of the weights that train.
    change: object


def _now(device):
    import torch

    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _trainer(task, rows, device, size, **arguments):
    import transformers

    settings = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "output_dir": "run"}
    settings |= {"optim": "sgd", "learning_rate": 0.01, "num_train_epochs": 1, "use_cpu": device == "cpu"}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": ROWS_PER_UPDATE // size}
    args = transformers.TrainingArguments(**settings | arguments)
    trainer = transformers.Trainer(model_of(task, SCALES[device]), args, collate, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _weights(model):
    import torch

    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters() if weight.requires_grad]).numpy()


def run(task, rows, device, is_capped, way, size):
    import torch
    import transformers

    from batchfit.transformers import attach
    from tools.rig.capping import cap_torch

    torch.set_num_threads(1)
    _trainer(task, rows[:2], device, 2).train()  # loads what is lazy
    sampling = way if way in ("group_by_length", "batch_rebalance") else "random"
    trainer = _trainer(
        task, rows, device, size, train_sampling_strategy=sampling, auto_find_batch_size=way == "auto_find_batch_size"
    )
    before, starts = _weights(trainer.model), []

    class Starts(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            starts.append(_now(device))

    trainer.add_callback(Starts())
    if is_capped:
        cap_torch(device, SCALES[device].cap_mebibytes)
    if way == "batchfit":
        attach(trainer, verbose=False)
    called = _now(device)
    trainer.train()
    ended = _now(device)
    return Outcome(ended - starts[-1], ended - called, _weights(trainer.model) - before)


def lost_on_one_length(task, rows, device, pairs=60):
    """The median over pairs of steps under `Guard`, with and without `by_length`, which take turns at going first."""
    import torch

    import batchfit

    torch.set_num_threads(1)
    model, long = model_of(task, SCALES[device]).to(device), [row for row in rows if len(row["input_ids"]) >= 32][:8]
    even = [{name: value[:32] if name == "input_ids" else value for name, value in row.items()} for row in long]
    even = even if task == "encoder" else [{**row, "labels": row["input_ids"]} for row in even]
    batch = {name: column.to(device) for name, column in collate(even).items()}
    guards = {on: batchfit.Guard(model, lambda model, batch: model(**batch).loss, by_length=on) for on in (True, False)}

    def seconds(is_on):
        started = _now(device)
        guards[is_on].backward(batch)
        return _now(device) - started

    timed = [{is_on: seconds(is_on) for is_on in (pair % 2 == 0, pair % 2 == 1)} for pair in range(pairs)]
    return statistics.median(pair[True] / pair[False] for pair in timed) - 1


def name_of_the_card():
    import torch

    return torch.cuda.get_device_name()
