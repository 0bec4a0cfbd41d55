"""One call of `Trainer.train`: its arguments, its scheduler, and the plan in its checkpoints.

The scheduler is built for the user's own number of updates and steps on that clock, so its warm-up and decay keep their
shares of the run, however they were given.
"""

import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from batchfit._backends.torch import schedules, steering, wrappers
from batchfit._core import stored
from batchfit._core.errors import NotAsPlannedError, check_format
from batchfit._plan.curve import TOLERANCE
from batchfit._plan.history import History
from batchfit._plan.pace import Pace
from batchfit._plan.plan import FoundRate, Plan
from batchfit._plan.rates import report_other_rate
from batchfit._trainers import driver, records
from batchfit._trainers.overrides import Override
from batchfit._trainers.transformers import data, internals
from batchfit._trainers.transformers.workload import TrainerWorkload

FILE_NAME = "batchfit.json"
_VERSION = 1
#: A plain Trainer would resume at the wrong row and rate. It refuses a state with this field, and names the field.
_MARK = "batchfit changed this run's batch, so resume it after batchfit.transformers.attach(trainer)"


def history_in(checkpoint: str | None) -> History:
    if checkpoint is None:
        return History()
    path, plan = Path(checkpoint, FILE_NAME), None
    if path.exists():
        with stored.reading(str(path), "Resume from another checkpoint, or delete it and pass the sizes that it had."):
            record = stored.as_fields(json.loads(path.read_text()))
            check_format(record["format_version"], str(path), _VERSION)
            plan = records.plan_in(record)
    return History(plan, resumes=True, restores_rate=True)


def _mark_next_saved(state: Any) -> None:
    def save_to_json(original: Callable[[str], None], path: str) -> None:
        override.undo()
        original(path)
        Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | {_MARK: _VERSION}, indent=2) + "\n")

    override = Override(state, "save_to_json", save_to_json)


def reading_marked_states() -> contextlib.AbstractContextManager[object]:
    build = transformers.TrainerState.__init__

    def without_mark(state: Any, *args: Any, **fields: Any) -> None:
        fields.pop(_MARK, None)
        build(state, *args, **fields)

    return mock.patch.object(transformers.TrainerState, "__init__", without_mark)


class _UserClock(steering.Clock):
    def __init__(self, trainer: transformers.Trainer, stretch: float) -> None:
        self._trainer, self._stretch = trainer, stretch

    def steps_due(self) -> int:
        done = self._trainer.state.global_step
        before, after = (math.floor(updates / self._stretch + 1e-9) for updates in (done, done + 1))
        return after - before


class TransformersAdapter(driver.TrainerAdapter):
    _steered: Any = None
    _has_warned = False

    def __init__(
        self, trainer: transformers.Trainer, workload: TrainerWorkload, history: History, run: contextlib.ExitStack
    ) -> None:
        """`run` is closed when training ends."""
        self._trainer, self._workload, self._history, self._run = trainer, workload, history, run

    def recall(self) -> History:
        return self._history

    def resize(self, plan: Plan, val_batch_size: int | None) -> None:
        trainer, args, stretch = self._trainer, self._trainer.args, self.pace(plan).stretch
        # The arguments may serve another call or another trainer, and stay the user's recipe.
        self._run.callback(internals.set_sizes, trainer, *internals.sizes_of(trainer))
        self._run.callback(internals.set_evaluation_size, trainer, args.per_device_eval_batch_size)
        self._user_size = args.per_device_train_batch_size  # the loader's batches may have another
        size = self._user_size if plan.batch_size == self._workload.user_sizes.batch_size else plan.batch_size
        internals.set_sizes(trainer, size, plan.accumulation_steps)
        if val_batch_size:
            internals.set_evaluation_size(trainer, val_batch_size)
        # Intervals keep their share of the run, and each checkpoint still follows an evaluation if it did.
        names = (
            "eval_steps",
            "save_steps",
            "logging_steps",
            *(["eval_delay"] if args.eval_strategy == "steps" else []),
        )
        intervals = {name: getattr(args, name) or 0 for name in names}
        new = {name: max(1, round(steps * stretch)) for name, steps in intervals.items() if steps >= 1 and stretch != 1}
        if {"eval_steps", "save_steps"} <= new.keys() and intervals["save_steps"] % intervals["eval_steps"] == 0:
            new["save_steps"] = new["eval_steps"] * int(intervals["save_steps"] // intervals["eval_steps"])
        for name, steps in new.items():
            setattr(args, name, steps)
            self._run.callback(setattr, args, name, intervals[name])

    def rate_was_set_by_user(self, plan: Plan) -> bool:
        return False

    def pace(self, plan: Plan) -> Pace:
        return data.pace_of(self._trainer, self._workload.run, self._workload.user_sizes, plan)

    def scale_rate(self, plan: Plan) -> FoundRate:
        trainer, pace, optimizer = self._trainer, self.pace(plan), self._workload.run.optimizer
        self._rate = (optimizer and optimizer.rate) or 0

        def create_scheduler(original: Callable[..., Any], num_training_steps: int, **arguments: Any) -> Any:
            scheduler = original(num_training_steps=math.ceil(pace.user_steps), **arguments)
            bare, clock = wrappers.bare(trainer.optimizer), _UserClock(trainer, pace.stretch)
            steering.steer(bare, [trainer.lr_scheduler], plan.lr_factor, lambda _: clock)
            self._run.callback(steering.steer, bare, [trainer.lr_scheduler], 1 / plan.lr_factor)
            self._steered = trainer.lr_scheduler
            return scheduler

        if (plan.lr_factor, pace.stretch) != (1, 1):
            self._run.enter_context(Override(trainer, "create_scheduler", create_scheduler))
            self._run.enter_context(
                register_optimizer_step_pre_hook(lambda stepping, *_: self._check_rate(stepping, plan))
            )
        if trainer.lr_scheduler is not None and trainer.optimizer is not None:
            return FoundRate(schedules.live_rate(trainer.optimizer), self._rate)
        return FoundRate(0 if trainer.args.get_warmup_steps(1000) else self._rate, self._rate)

    def _check_rate(self, optimizer: torch.optim.Optimizer, plan: Plan) -> None:
        """Checks the scaled learning rate, before the warm-up lowers it."""
        trainer = self._trainer
        if self._has_warned or optimizer is not wrappers.bare(trainer.optimizer):
            return
        if self._steered is None:
            raise NotAsPlannedError("The trainer did not call create_scheduler(), so its rate has not been scaled.")
        if hasattr(self._steered, "get_last_lr") and trainer.args.lr_scheduler_type != "reduce_lr_on_plateau":
            live, promised = schedules.live_rate(optimizer), float(self._steered.get_last_lr()[0])
            if not math.isclose(live, promised, rel_tol=TOLERANCE):
                self._has_warned = True
                report_other_rate(live, promised, plan.lr_factor, trainer.state.global_step, plan.rule.is_assigned)

    def start(self, plan: Plan) -> float | None:
        trainer, user_sizes = self._trainer, self._workload.user_sizes

        def save_model(original: Callable[..., None], output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
            original(output_dir, *args, **kwargs)
            if output_dir and Path(output_dir).name.startswith("checkpoint-") and trainer.args.should_save:
                # Older releases resume at the size in the state, and with the accumulation in the user's arguments.
                if plan.effective_batch_size == user_sizes.effective_batch_size:
                    trainer.state.train_batch_size = self._user_size
                elif not trainer.args.save_only_model:
                    _mark_next_saved(trainer.state)
                record = {"format_version": _VERSION, **records.fields_of(plan)}
                Path(output_dir, FILE_NAME).write_text(json.dumps(record, indent=2))

        def create_scheduler(original: Callable[..., Any], **arguments: Any) -> Any:
            ramp, optimizer = schedules.Ramp(spans_user_code=False), wrappers.bare(trainer.optimizer)

            def lower(*_: object) -> None:
                ramp.lower(optimizer, plan.warm_up.share(trainer.state.global_step))

            self._run.enter_context(optimizer.register_step_pre_hook(lower))
            self._run.enter_context(optimizer.register_step_post_hook(lambda *_: ramp.lift(optimizer)))
            return original(**arguments)

        self._run.enter_context(Override(trainer, "save_model", save_model))
        if plan.warm_up.updates:
            self._run.enter_context(Override(trainer, "create_scheduler", create_scheduler))
        return self._rate * plan.lr_factor or None
