"""Runs the Trainer's steps in parts when a batch runs out of memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchfit._backends.torch import wrappers
from batchfit._backends.torch.devices import device_for
from batchfit._backends.torch.in_parts import LOSS, GradientWork, TorchWork, Tracked
from batchfit._core.options import Options
from batchfit._core.recovery import Recovery
from batchfit._data.splitting import SEVERAL_ROWS_FOR_EACH, CannotSplitError
from batchfit._hosts.overrides import Override
from batchfit._hosts.transformers import internals
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice, splitter_for
from batchfit._recovery.rescue import Rescue
from batchfit._recovery.shortage import Splitting
from batchfit._recovery.work import CannotRecoverError, Work


def _examples_of(batch_size: int, batch: Any) -> Part:
    """No search has looked at the data of `evaluate` and `predict`, or at any where it was given a sample."""
    if (whole := Slice.of(batch)).rows > batch_size:
        raise CannotSplitError(SEVERAL_ROWS_FOR_EACH)
    return whole


class Net:
    """Under one of the trainer's steps, until `close`."""

    def __init__(self, trainer: Any, stage: str, options: Options, recoveries: list[Recovery], splitting: Splitting):
        self._trainer, self._steps = trainer, 0
        self._tracked: Tracked | None = None
        device, limit = device_for(trainer.args.device, list), None if trainer.is_in_train else options.memory_limit
        size = trainer.args.train_batch_size if stage == "training" else trainer.args.eval_batch_size
        splitter = splitter_for(options.split_batch) if options.split_batch else functools.partial(_examples_of, size)
        self._rescue = Rescue(recoveries, splitter, lambda: [device], stage, splitting, limit, options.verbose)
        name, step = ("training_step", self._train) if stage == "training" else ("prediction_step", self._evaluate)
        self._override = Override(trainer, name, step)

    def _tracking(self, model: Any) -> Tracked:
        """Only a step gets the model in DDP's wrapper."""
        if self._tracked is None:
            trainer = self._trainer
            self._tracked = Tracked(
                model, [*internals.data_and_observers(trainer), trainer.optimizer, trainer.lr_scheduler]
            )
            if torch.is_grad_enabled() and trainer.is_in_train:
                self._tracked.gradients.watch(model.parameters())
        return self._tracked

    def _train(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        work = _Update(self._trainer, self._tracking(model), lambda batch: step(model, batch, *args, **kwargs), inputs)
        return self._rescue.run(inputs, self._trainer.state.global_step, work)

    def _evaluate(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            tracked = self._tracking(model)
        work: Work = _Evaluation(self._trainer, tracked, lambda batch: step(model, batch, *args, **kwargs), inputs)
        self._steps += 1
        return self._rescue.run(inputs, self._steps - 1, work)

    def close(self) -> None:
        self._override.undo()
        if self._tracked:
            self._tracked.close()


class _Update(GradientWork):
    def __init__(self, trainer: Any, tracked: Tracked, step: Callable[[Any], Any], batch: Any) -> None:
        scaled = wrappers.of_accelerator(trainer.accelerator).scaled
        super().__init__(tracked, trainer, torch.Tensor.backward, scaled)
        self._trainer, self._step, self._batch = trainer, step, batch

    def whole(self) -> Any:
        def backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.has_run_forward = True
            original(*args, **kwargs)

        self.begin()
        with Override(self._trainer.accelerator, "backward", backward):
            return self._step(self._batch)

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        with super().without_trace(), internals.without_noise(self.tracked.model), internals.unobserved(self._trainer):
            yield

    def forward(self, batch: Any) -> dict[str, Any]:
        if (loss := internals.loss_without_backward(self._trainer, functools.partial(self._step, batch))) is None:
            raise CannotRecoverError("Its training_step does not call accelerator.backward() exactly once.")
        return {"output": {"loss": loss}}

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        loss = rules.merged(parts, [result["output"]["loss"] for result in results], LOSS)
        self.stand_in(loss).backward()
        return loss


class _Evaluation(TorchWork):
    def __init__(self, trainer: Any, tracked: Tracked, step: Callable[[Any], Any], batch: Any) -> None:
        super().__init__(tracked, trainer)
        self._step, self._batch = step, batch

    def whole(self) -> Any:
        self.begin()
        return self._step(self._batch)

    def forward(self, batch: Any) -> dict[str, Any]:
        return dict(zip(("loss", "logits", "labels"), self._step(batch), strict=True))

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        from transformers.trainer_pt_utils import nested_concat

        def joined(name: str) -> Any:  # as the trainer joins its batches, which it pads
            found = [result[name] for result in results]
            return None if found[0] is None else functools.reduce(nested_concat, found)

        return (
            rules.merged(parts, [result["loss"] for result in results], ("loss",)),
            joined("logits"),
            joined("labels"),
        )
