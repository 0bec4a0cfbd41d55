"""Puts the executor under the Trainer's steps."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from batchfit._backends.torch import loss_graph, sharding, wrappers
from batchfit._backends.torch.devices import device_for
from batchfit._backends.torch.in_parts import GradientWork
from batchfit._backends.torch.work import TorchWork, Tracked
from batchfit._core.options import Options
from batchfit._core.recovery import Recovery
from batchfit._data.batches import SEVERAL_ROWS_FOR_EACH, CannotSplitError, rows_of
from batchfit._data.nodes import Batch
from batchfit._recovery.attempt import Policy
from batchfit._recovery.by_length.cutter import cutter_for
from batchfit._recovery.execution import Execution
from batchfit._recovery.executor import Executor
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.work import Context, DoesNotAddUpError, Work
from batchfit._trainers.overrides import Override
from batchfit._trainers.transformers import internals, logs


class StepRecovery:
    """Puts the executor under one of the trainer's steps until `close`. In a trial, `under_step` takes its place."""

    def __init__(
        self,
        trainer: transformers.Trainer,
        stage: str,
        options: Options,
        recoveries: list[Recovery],
        execution: Execution,
        under_step: Callable[[Any, Work], Any] | None = None,
        generates: bool = False,
    ) -> None:
        """Where the trainer `generates` its batches, the executor gets each once it has been generated."""
        self._generates = generates
        self._trainer, self._options, self._under_step, self._steps = trainer, options, under_step, 0
        self._tracked: Tracked | None = None
        #: For each batch that is still to come in a regrouped update: the rows of the recipe's batch, and their number.
        self._to_come: list[tuple[int | None, int]] = []
        device, limit = device_for(trainer.args.device, list), None if trainer.is_in_train else options.memory_limit
        policy = Policy.RECOVERS if options.recover and not sharding.is_sharded(trainer.model) else Policy.RAISES
        cutter = cutter_for(options, stage, execution.longest)
        self._executor = Executor(
            recoveries, options.split_batch, lambda: [device], stage, execution, limit, options.verbose, policy, cutter
        )
        #: The batches of the update that is about to start.
        self._drawn: list[Any] = []
        #: Once those have been run as one: how many steps the loop still makes for them, and the weights they reached.
        self._steps_done_ahead, self._reached = 0, set[Any]()
        name, step = ("training_step", self._train) if stage == "training" else ("prediction_step", self._evaluate)
        self._override = Override(trainer, name, step)

    def note_update(self, batches: list[Batch]) -> None:
        is_alike = all(isinstance(batch, Mapping) and batch.keys() == batches[0].keys() for batch in batches)
        are_tensors = is_alike and all(torch.is_tensor(one) and one.ndim for batch in batches for one in batch.values())
        has_rows = are_tensors and all(len({len(one) for one in batch.values()}) == 1 for batch in batches)
        # TRL logs the mean of its batches' means, which parts that mix those batches cannot give.
        may_join = has_rows and not (self._generates or logs.are_noted_by(self._trainer))
        self._drawn = list(batches) if len(batches) > 1 and may_join else []
        self._steps_done_ahead = 0

    def regrouping(self, recipe_rows: int) -> Context:
        """Weighs the trainer's batches as parts of the recipe's, which have `recipe_rows` rows."""

        def draw(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            batches, items = original(*args, **kwargs)
            rows = list(map(rows_of, batches))
            self._to_come = []
            for start, count in zip(itertools.accumulate(rows, initial=0), rows, strict=False):
                around = min(recipe_rows, sum(rows) - start // recipe_rows * recipe_rows)
                self._to_come.append((None if around == count else around, math.ceil(sum(rows) / recipe_rows)))
            return batches, items

        return Override(self._trainer, "get_batch_samples", draw)

    def _tracking(self, model: torch.nn.Module) -> Tracked:
        """Starts tracking at the first step, since only a step gets the model in DDP's wrapper."""
        if self._tracked is None:
            trainer = self._trainer
            unchanging = [*internals.data_and_observers(trainer), trainer.optimizer, trainer.lr_scheduler, self]
            self._tracked = Tracked(model, unchanging, self._options.loss_reduction)
            if torch.is_grad_enabled() and trainer.is_in_train:
                self._tracked.gradients.watch(model.parameters())
        return self._tracked

    def _train(self, step: Callable[..., Any], model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not model.training:  # as the step will
            model.train()
        if self._generates:
            inputs = inputs if self._under_step else internals.prepared(self._trainer, model, inputs)
            step = internals.on_prepared_inputs(self._trainer, step)
        items = args[0] if args else kwargs.get("num_items_in_batch")
        trainer, tracked = self._trainer, self._tracking(model)

        def update() -> _Update:
            return _Update(trainer, tracked, lambda batch: step(model, batch, *args, **kwargs), inputs, items)

        work = update()
        if self._under_step:
            work.most_rows = math.inf
            return self._under_step(inputs, work)
        if self._to_come:
            work.recipe_rows, batches = self._to_come.pop(0)
            internals.set_batches_of_update(trainer, batches)
        if self._steps_done_ahead:
            self._steps_done_ahead -= 1
            return work.without_rows(self._reached)
        drawn, self._drawn = self._drawn, []
        if drawn and drawn[0] is inputs:
            together = update()
            together.recipe_rows = work.recipe_rows or rows_of(inputs)
            if (loss := self._executor.run_together(drawn, trainer.state.global_step, together)) is not None:
                self._steps_done_ahead, self._reached = len(drawn) - 1, together.reached
                return loss
        return self._executor.run(inputs, trainer.state.global_step, work)

    def _evaluate(
        self, step: Callable[..., Any], model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with torch.no_grad():
            tracked = self._tracking(model)
        work = _Evaluation(self._trainer, tracked, lambda batch: step(model, batch, *args, **kwargs), inputs)
        self._steps += 1
        return self._executor.run(inputs, self._steps - 1, work)

    def close(self) -> None:
        self._override.undo()
        if self._tracked:
            self._tracked.close()


def _examples_of(batch: Batch, most_rows: float) -> Part:
    """No search has looked at the data of `evaluate` and `predict`, or at any where it was given a sample."""
    if (whole := Slice.of(batch)).rows > most_rows:
        raise CannotSplitError(SEVERAL_ROWS_FOR_EACH)
    return whole


class _Update(GradientWork):
    def __init__(
        self, trainer: transformers.Trainer, tracked: Tracked, step: Callable[[Any], Any], batch: Batch, items: Any
    ) -> None:
        scaled = wrappers.of_accelerator(trainer.accelerator).scaled
        super().__init__(tracked, torch.Tensor.backward, scaled, trainer, [trainer.compute_loss_func])
        self._trainer, self._step, self._batch, self._items = trainer, step, batch, items
        self.most_rows: float = trainer.args.train_batch_size
        self.is_given_a_count = items is not None

    def as_part(self, batch: Batch) -> Part:
        return _examples_of(batch, self.most_rows)

    def whole(self) -> Any:
        self.begin()
        if self.recipe_rows is None:
            return self._step(self._batch)
        rows, shares = rows_of(self._batch), []

        def backward(original: Callable[..., None], loss: Any, **kwargs: Any) -> None:
            shares.append(self.weighed(loss, self._batch, rows))
            original(loss * shares[-1], **kwargs)

        with Override(self._trainer.accelerator, "backward", backward), self.noting_lines():
            return self._step(self._batch) * shares[-1]

    def unobserved(self) -> Context:
        return internals.unobserved(self._trainer)

    def is_promised(self, loss: Any) -> bool:
        return self._items is not None and loss_graph.ends_in_division_by(loss, self._items)

    def rehearse(self, batch: Batch) -> None:
        with contextlib.suppress(DoesNotAddUpError):
            self.forward(batch)

    def forward(self, batch: Batch) -> dict[str, Any]:
        with logs.held_back(self._trainer) if self.is_cut else contextlib.nullcontext() as noted:
            loss = internals.loss_without_backward(self._trainer, functools.partial(self._step, batch))
        if loss is None:
            raise DoesNotAddUpError("training_step does not call accelerator.backward() exactly once")
        return {"output": {"loss": loss}, "logs": noted}

    def code_of_the_step(self) -> list[Any]:
        return [*super().code_of_the_step(), type(self._trainer).compute_loss, type(self._trainer).training_step]

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        if parts and parts[0].places:
            logs.write(self._trainer, rules.merged(parts, [one["logs"] for one in results], ("logs",)))
        self.stand_in().backward()
        return self.total_loss

    def without_rows(self, reached: set[Any]) -> Any:
        """Ends a batch that was run with an earlier one. The other ranks may be running theirs only now."""
        self.reached, self.total_loss = reached, torch.zeros((), device=self._trainer.args.device)
        with self.in_parts():
            pass
        return self.finish([], [], Rules())


class _Evaluation(TorchWork):
    def __init__(
        self, trainer: transformers.Trainer, tracked: Tracked, step: Callable[[Any], Any], batch: Batch
    ) -> None:
        super().__init__(tracked, trainer)
        self._trainer, self._step, self._batch, self._most_rows = trainer, step, batch, trainer.args.eval_batch_size

    def as_part(self, batch: Batch) -> Part:
        return _examples_of(batch, self._most_rows)

    def code_of_the_step(self) -> list[Any]:
        return [*super().code_of_the_step(), type(self._trainer).compute_loss, type(self._trainer).prediction_step]

    def whole(self) -> Any:
        self.begin()
        return self._step(self._batch)

    def forward(self, batch: Batch) -> dict[str, Any]:
        return dict(zip(("loss", "logits", "labels"), self._step(batch), strict=True))

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        from transformers.trainer_pt_utils import nested_concat

        def joined(name: str) -> Any:  # as the trainer joins its batches, which it pads
            found = [result[name] for result in results]
            if parts[0].places:
                return rules.merged(parts, found, (name,))
            return None if found[0] is None else functools.reduce(nested_concat, found)

        return (
            rules.merged(parts, [result["loss"] for result in results], ("loss",)),
            joined("logits"),
            joined("labels"),
        )
