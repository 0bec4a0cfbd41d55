"""A `Trainer` that is about to train, as a workload."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import transformers

from batchfit._backends import private_names, registry
from batchfit._backends.torch import averages, observing, optimizers, sharding, wrappers
from batchfit._backends.torch.anatomy import anatomy_of, has_batch_norm, settings_of
from batchfit._backends.torch.devices import device_for
from batchfit._backends.torch.module import in_eval_mode
from batchfit._backends.torch.ranks import TorchRanks
from batchfit._core.errors import BatchFitError, InputError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.text import in_one_line
from batchfit._data.batches import CannotSplitError, rows_of
from batchfit._data.data import Mismatch
from batchfit._data.nodes import Batch
from batchfit._data.scan import READ_FROM_A_STREAM
from batchfit._plan.run import Run, Sizes
from batchfit._recovery.execution import Execution
from batchfit._recovery.intact import fresh
from batchfit._trainers import user_code
from batchfit._trainers.transformers import data, internals, last_batch
from batchfit._trainers.transformers.recovery import StepRecovery
from batchfit._trial.device import Step
from batchfit._trial.observation import Call, StepSeen
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Anatomy, Workload

_DEALT_OUT = "accelerate gives each rank as many batches of a stream"
_NOT_SIZED = "evaluation was not sized"


class TrainerWorkload(Workload):
    can_accumulate = can_recompute = has_executor = promises_accumulation = True
    #: More than one where an example is a pair of answers.
    rows_per_example = 1.0
    #: Read during the trials, since a pretrained model is in eval mode before and after them.
    has_batch_norm = False
    #: The trainer turns prompts into batches, as TRL's do that learn from rewards. All trials share one such batch.
    generates = False
    _generated: Any = None
    _skips_validation = False

    def __init__(self, trainer: transformers.Trainer, options: Options, progress: Progress, sample: Any) -> None:
        self._trainer, self._keeps_the_recipe = trainer, options.effective_batch_size == "keep"
        self._options = options
        self._buckets: list[Any] = []
        self.is_sharded = sharding.is_sharded(trainer.model)
        self.keeps_whole_gradients = self.is_sharded and internals.defers_reducing(trainer)
        self.ranks = TorchRanks([trainer.model_wrapped], trainer.args.world_size)
        self.device = device_for(trainer.args.device, lambda: [trainer.model, trainer.optimizer, self._buckets])
        self.can_split = options.recover and not self.is_sharded
        self.outlives_errors = self.can_split and self.ranks.data_parallel == 1
        self.model = trainer.model
        self.model_settings = [*settings_of(trainer.model), trainer.compute_loss_func, type(trainer)]
        with self.ranks.together():
            self.run = self._read_data(progress, sample)

    def _read_data(self, progress: Progress, sample: Any) -> Run:
        trainer, (size, accumulation) = self._trainer, internals.sizes_of(self._trainer)
        if prompts := data.prompts_of(trainer):
            self.generates, self._prompts = True, prompts[0]
            train = data.generated_data(trainer, prompts[1], lambda: self._generated)
        else:
            train = data.training_data(trainer, progress, sample, self._keeps_the_recipe)

        def check(size: int, exact: bool) -> Mismatch | None:
            return train.check(size, exact) or self._lone_row(size)

        run = Run(dataclasses.replace(train, check=check), None, trainer.args.world_size, accumulation)
        try:
            if not self.generates:
                run = dataclasses.replace(run, validation=data.validation_data(trainer, progress))
        except Exception as error:  # the run may never read it, or read it in a way of its own
            run = run.with_note(f"{_NOT_SIZED} ({type(error).__name__}: {in_one_line(error):.100})")
        self.user_sizes = run.sizes_at(run.batch_size or size, accumulation)
        length = data.length_of(trainer, run.updates_per_epoch(self.user_sizes))
        step = user_code.facts_from(trainer.callback_handler.callbacks)
        return dataclasses.replace(run, step=step, length=length, val_size_is_chosen=True)

    def batches_per_epoch(self, sizes: Sizes) -> Hashable:
        return super().batches_per_epoch(sizes) or _DEALT_OUT

    def val_batches(self, size: int) -> Hashable:
        return super().val_batches(size) or _DEALT_OUT

    def prepare_further(self) -> bool:
        self._skips_validation = self.run.validation is not None
        return self._skips_validation

    def _lone_row(self, size: int) -> Mismatch | None:
        is_left_over = (self.run.rows or 0) % size == 1 and not self.run.data.drop_last and self.run.devices == 1
        if is_left_over and self.has_batch_norm:
            return Mismatch(f"at {size:,} BatchNorm would get a batch of one row")
        return None

    def regrouped_rows(self, size: int) -> tuple[Any, Sequence[Any]] | None:
        return data.regrouped_rows(self._trainer, self.run.data, size)

    def why_not_regrouped(self, recipe: Sizes, size: int) -> str | None:
        if self.generates:
            return data.GENERATES
        try:
            self.rows_per_example = rows_of(self.run.data.batch(size)) / size
        except CannotSplitError as reason:
            return str(reason)
        return None

    def regroups_exactly(self, recipe: Sizes, size: int) -> bool:
        if self.run.devices == 1 or (self.run.rows and not self.run.rows % recipe.effective_batch_size):
            return True
        return size <= recipe.batch_size and last_batch.can_be_kept(self._trainer)

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        trainer = self._trainer
        if self._skips_validation:
            self.run = dataclasses.replace(self.run, validation=None).with_note(f"{_NOT_SIZED}, since its step failed")
        # DDP will hold a second copy of the gradients, and has not wrapped the model yet.
        if trainer.args.world_size > 1 and trainer.model_wrapped is trainer.model and not self.is_sharded:
            self._buckets += [torch.zeros_like(weight) for weight in trainer.model.parameters() if weight.requires_grad]
        try:
            steps = data.pace_of(trainer, self.run, self.user_sizes, self.user_sizes).user_steps
            with internals.unobserved(trainer), internals.as_at_the_start(trainer, steps):
                yield
        finally:
            self._buckets.clear()

    def save(self) -> Snapshot:
        trainer, snapshot = self._trainer, Snapshot(registry.savers(), for_trials=True)
        for skipped in internals.data_and_observers(trainer):
            snapshot.skip(skipped)
        for root in (trainer.model, trainer.optimizer, trainer.accelerator.scaler, trainer.compute_loss_func, trainer):
            snapshot.add(root, is_root=True)
        return snapshot

    def ready(self) -> None:
        trainer = self._trainer
        internals.checkpoint_activations_as_the_loop_will(trainer)
        trainer.create_optimizer()
        self._model, self._optimizer = internals.model_for_trials(trainer), wrappers.bare(trainer.optimizer)
        if trainer.accelerator.scaler:
            optimizers.reset_loss_scale(trainer.accelerator.scaler)
        if self.run.validation:
            internals.prepare_evaluation(trainer)
        trainer.model.train().zero_grad()
        if self.generates and self._generated is None:
            self._generate()
        self.has_batch_norm = has_batch_norm(trainer.model)
        found = averages.moving_averages(trainer.model, trainer.callback_handler.callbacks)
        self.run = dataclasses.replace(self.run, optimizer=optimizers.facts(self._optimizer), averages=found)

    def _generate(self) -> None:
        if self._prompts is None:
            raise BatchFitError("its prompts are a stream, which might not start over")
        with registry.random_state_kept():
            self._generated = internals.prepared(self._trainer, self._model, self._prompts)

    def train_step(self, size: int, draw: int) -> Step:
        trainer, batch = self._trainer, self.run.data.batch(size, draw)
        scaler = trainer.accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)

        def step() -> None:
            with self.ranks.alone(), torch.enable_grad(), optimizers.ensuring_state([self._optimizer]):
                self._add_gradients(batch)
                if trainer.args.max_grad_norm:
                    scaler.unscale_(self._optimizer)
                    whole = [weight for weight in trainer.model.parameters() if not sharding.is_dtensor(weight)]
                    torch.nn.utils.clip_grad_norm_(whole, trainer.args.max_grad_norm)
                scaler.step(self._optimizer)
                scaler.update()
                trainer.model.zero_grad(set_to_none=not self.accumulates)

        return step

    def _add_gradients(self, batch: Batch) -> None:
        trainer = self._trainer
        (inputs,), tokens = internals.as_one_update(trainer, [batch])
        with contextlib.ExitStack() as stack:
            if self.under_step:
                recovery = StepRecovery(
                    trainer, "training", self._options, [], Execution(), self.under_step, self.generates
                )
                stack.callback(recovery.close)
            step = trainer.training_step
            if self.generates and not self.under_step:
                step = internals.on_prepared_inputs(trainer, step)
            if self.accumulates and self.keeps_whole_gradients:
                with internals.reducing_deferred(trainer):
                    step(self._model, fresh(inputs), tokens)
            step(self._model, inputs, tokens)

    def note_calls(self, size: int, calls: list[Call]) -> None:
        observing.note_calls(self.train_step(size, 0), self.anatomy().layers, calls)

    def scaled_optimizers(self) -> Sequence[Any]:
        return [self._optimizer]

    def step_seen(self, size: int, draw: int) -> StepSeen:
        return observing.step_seen(self.train_step(size, draw), [self._optimizer])

    def val_step(self, size: int, draw: int) -> Step:
        assert self.run.validation
        trainer, batch = self._trainer, self.run.validation.batch(size, draw)

        def step() -> None:
            loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
            with self.ranks.alone(), in_eval_mode(trainer.model):
                _, logits, labels = trainer.prediction_step(self._model, batch, loss_only)
                if logits is not None and trainer.preprocess_logits_for_metrics:
                    trainer.preprocess_logits_for_metrics(logits, labels)

        return step

    def memory_settings(self) -> object:
        trainer, args = self._trainer, self._trainer.args
        has_logits = trainer.compute_metrics is not None and not args.prediction_loss_only
        precision = trainer.accelerator.mixed_precision
        return type(trainer).__name__, precision, args.gradient_checkpointing, args.torch_compile, has_logits

    def anatomy(self) -> Anatomy:
        return anatomy_of([self._trainer.model, self._trainer.optimizer])


def for_call(trainer: transformers.Trainer, options: Options, progress: Progress, sample: Any) -> Workload:
    private_names.require(*internals.LIBRARIES)
    internals.refuse_unsupported(trainer)
    if not options.training:
        raise InputError("A Trainer is sized for training, with its evaluation. For inference alone, pass its model.")
    if trainer.is_fsdp_enabled:
        raise InputError("FSDP would shard the model for good, and a call changes nothing. Use attach(trainer).")
    workload = TrainerWorkload(trainer, options, progress, sample)
    if progress.streams_drawn_from:
        workload.run = workload.run.with_note(READ_FROM_A_STREAM)
    workload.can_split = workload.has_executor = workload.outlives_errors = False
    return workload
