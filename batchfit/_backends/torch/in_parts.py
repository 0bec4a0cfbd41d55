"""Adds up the gradients of a batch's parts, each with its share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from batchfit._backends.torch import loss_graph, tensors
from batchfit._backends.torch.anatomy import batch_norms_of
from batchfit._backends.torch.checked_work import CheckedWork, loss_in
from batchfit._backends.torch.reduction import CountsVaryError, Reduction, Shares, correction, weighted
from batchfit._backends.torch.restore_point import RestorePoint
from batchfit._backends.torch.work import Tracked
from batchfit._data.nodes import Batch
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part
from batchfit._recovery.way import Recomputed
from batchfit._recovery.work import Context, DoesNotAddUpError, NewPathError
from batchfit._trial.oom import drop_tracebacks

#: A batch is started again at most so often, before its parts are given up.
_MOST_RESTARTS = 2


class _Done(NamedTuple):
    part: Part
    start: RestorePoint
    recomputed: tuple[Recomputed, ...]
    share: Any
    loss: Any


class GradientWork(CheckedWork):
    """Adds a batch's gradients to those that the weights have.

    Subclasses pass each forward pass of `whole` through `weighed`.
    """

    def __init__(
        self,
        tracked: Tracked,
        backward: Callable[[Any], None],
        scaled: Callable[[Any], Any],
        holder: Any = None,
        functions: Sequence[Any] = (),
    ) -> None:
        """`scaled` gives what `backward` is to be called on, for the loss of a whole batch."""
        super().__init__(tracked, holder, functions)
        self._backward, self._scaled = backward, scaled
        #: The weights that have been given a gradient.
        self.reached: set[Any] = set()
        self._restarts, self._is_in_backward = 0, False
        #: The loss of all that `run` has done so far.
        self.total_loss: Any = None

    def weighed(self, loss: Any, batch: Batch, rows: int) -> float:
        """What the loss of a batch that runs whole counts for."""
        if self.recipe_rows is None:
            return 1
        checks = self._checks
        try:
            reduction = self._reduction_for(loss)
        except NewPathError:
            checks.look_again()
            raise DoesNotAddUpError("its step has taken a new path") from None
        if not reduction.is_sum and rows > self.recipe_rows and rows % self.recipe_rows:
            raise DoesNotAddUpError("the rows of a short batch count for more than the others")
        return self._regrouped_share(reduction, loss, batch, rows)

    def _regrouped_share(self, reduction: Reduction, loss: Any, batch: Batch, rows: int) -> float:
        checks = self._checks
        assert checks.evidence
        assert self.recipe_rows
        if not checks.evidence.may_regroup:
            raise DoesNotAddUpError("the loss depends on which rows share a batch")
        if checks.is_trusted and not checks.is_declared:
            outline = loss_graph.outline_of(loss)
            terms = outline.terms, outline.coefficients.count(None)
            checks.trusted_terms = checks.trusted_terms or terms
            if terms != checks.trusted_terms:
                raise DoesNotAddUpError("a term has joined the loss")
        return reduction.regrouped_share(loss, batch, rows, self.recipe_rows)

    @contextlib.contextmanager
    def adding_up(self, batch: Part) -> Iterator[None]:
        self._done: list[_Done] = []
        self._shares: Shares | None = None
        self._counted: list[Any] = []
        reached, gradients = set(self.reached), self.tracked.gradients
        had_gradient = {weight for weight in gradients.weights if weight.grad is not None}
        evidence = self._checks.evidence
        self._active: Reduction | None = evidence.reduction if evidence else None
        self._drawback = evidence.drawback if evidence else None
        with contextlib.ExitStack() as self._until_added_up:
            self._earlier: dict[Any, Any] | None = None
            try:
                yield
            except DoesNotAddUpError as error:
                if self._is_in_backward and had_gradient and self._earlier is None and error.__cause__:
                    raise error.__cause__ from None  # what it has added cannot be told from the earlier gradients
                drop_tracebacks(error)
                self._take_back(had_gradient)
                self.reached = reached
                if not self.is_cut or isinstance(error, CountsVaryError):
                    self._before_restart(error)
                raise
            self._add_up()

    def _taking_parts_back(self, batch: Part) -> Context:
        return self.adding_up(batch)

    def _before_restart(self, error: DoesNotAddUpError) -> None:
        checks, self._restarts = self._checks, self._restarts + 1
        if isinstance(error, CountsVaryError):
            checks.defer()
        elif self._restarts > _MOST_RESTARTS or not isinstance(error, _OtherEvidenceError):
            checks.refuse(str(error))

    def _take_back(self, had_gradient: set[Any]) -> None:
        """Gradients that are mixed with those of earlier batches are subtracted again."""
        start = self._done[0].start if self._done else self.start
        if had_gradient and self._earlier is None:
            for done in self._done:
                done.start.rewind(keeps_notes=True)
                with self.tracked.recomputing(done.recomputed):
                    self.tracked.gradients.begin()
                    self._add_gradients(self.loss_of(done.part.batch), -done.share)
        for weight in set(self.tracked.gradients.weights) - had_gradient:
            weight.grad = None
        if start:
            start.rewind(keeps_notes=True)

    def _add_up(self) -> None:
        factor = 1
        if self._earlier is not None:
            factor = correction([done.share for done in self._done])
            for weight, earlier in self._earlier.items():
                if weight.grad is not None:
                    scaled = weight.grad.mul_(factor.to(weight.device) if torch.is_tensor(factor) else factor)
                    self._earlier[weight] = scaled if earlier is None else earlier.add_(scaled)
        for done in self._done:
            loss = (weighted(done.loss, done.share) * factor).to(done.loss.dtype)
            self.total_loss = loss if self.total_loss is None else self.total_loss + loss

    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        self.begin()
        self._is_in_backward = False
        self.tracked.peers.begin_part()
        with self._moving_state_once(is_first=not self._done or part is batch):
            results = self._results_of(part)
        if (loss := loss_in(results)) is not None and loss.requires_grad:
            share = self._share(loss, part, batch)
            self._is_in_backward = True
            self._add_gradients(loss, share)
            self._is_in_backward = False
            assert self.start
            self._done.append(_Done(part, self.start, self.recomputed, share, loss.detach()))
        elif part is not batch and not self._checks.is_trusted:
            raise DoesNotAddUpError("the step gives no loss for some of its rows")
        return tensors.detached(results)

    @contextlib.contextmanager
    def _moving_state_once(self, is_first: bool) -> Iterator[None]:
        """Counters and BatchNorm's statistics move with the first part alone, as on the first of several GPUs."""
        counters = self._checks.counters
        if is_first:
            self._counted = [vars(module)[name] for module, name in counters]
        else:
            for (module, name), value in zip(counters, self._counted, strict=False):
                setattr(module, name, value)
        layers = [] if is_first else [layer for layer in self._batch_norms if layer.track_running_stats]
        self._batch_norms: list[Any] = batch_norms_of(self.tracked.model) if is_first else self._batch_norms
        for layer in layers:
            layer.track_running_stats = False
        try:
            yield
        finally:
            for layer in layers:
                layer.track_running_stats = True

    def _share(self, loss: Any, part: Part, batch: Part) -> Any:
        if self.recipe_rows and part.places:
            return self._regrouped_share(self._reduction_for(loss), loss, part.batch, part.rows)
        if batch.rows < (self.recipe_rows or 0) and self._checks.is_trusted:
            return self.weighed(loss, part.batch, part.rows)
        if part is batch:
            return 1
        reduction, terms = self._reduction_for(loss), loss_graph.outline_of(loss).terms
        assert self._checks.evidence
        assert self._active
        if reduction.kind != self._active.kind or self._checks.evidence.drawback != self._drawback:
            raise _OtherEvidenceError("the parts of a batch take different paths through the step")
        if self._shares is None:
            self._shares, self._terms = Shares(reduction, batch), terms
        if terms != self._terms and not self._checks.is_declared:
            raise DoesNotAddUpError("the parts of a batch take different paths through the step")
        if reduction.is_deferred and self._earlier is None:
            self._earlier = self._until_added_up.enter_context(self.tracked.gradients.set_aside())
            self.tracked.gradients.begin()
        return self._shares.of(loss, part)

    def _add_gradients(self, loss: Any, share: Any) -> None:
        gradients = self.tracked.gradients
        backward = gradients.add_unseen if self.tracked.peers.must_not_see_gradients else self._backward
        try:
            if torch.is_tensor(share) or share:
                backward(self._scaled(loss * share))
        finally:
            self.reached |= gradients.added.keys()

    def stand_in(self) -> Any:
        """A loss to hand on in place of the whole batch's, once its gradients are there."""
        self.tracked.gradients.watch(self.tracked.model.parameters())
        return self.tracked.peers.stand_in(self.total_loss, self.reached)


class _OtherEvidenceError(DoesNotAddUpError):
    """The loss adds up, but not in the way that the batch was begun with."""
