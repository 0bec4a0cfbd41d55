"""A torch step as the executor's work: what is noted of it in case it fails, and how it is rehearsed and recomputed."""

import abc
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from batchfit._backends.torch import branches, compiling, sharding
from batchfit._backends.torch.anatomy import batch_norms_of, has_batch_norm
from batchfit._backends.torch.checking import Checks
from batchfit._backends.torch.effects import Watch
from batchfit._backends.torch.gradients import Gradients, drop_failed_graph
from batchfit._backends.torch.peers import peers_of
from batchfit._backends.torch.probe import StepProbe
from batchfit._backends.torch.recompute import Recomputing
from batchfit._backends.torch.reduction import Reduction
from batchfit._backends.torch.rehearsal import WeightsKept, without_cached_casts
from batchfit._backends.torch.restore_point import RestorePoint
from batchfit._backends.torch.state import TorchSaver
from batchfit._backends.torch.survey import Survey
from batchfit._core.errors import BatchFitError
from batchfit._core.options import LossReduction
from batchfit._core.text import in_one_line
from batchfit._data.nodes import Batch
from batchfit._recovery import activations
from batchfit._recovery.intact import fresh
from batchfit._recovery.merging import Path, Rules, numbers_in
from batchfit._recovery.parts import Part
from batchfit._recovery.probe import Probe, Seen
from batchfit._recovery.way import Recomputed, Way
from batchfit._recovery.work import CannotRecoverError, Context, DoesNotAddUpError, Work
from batchfit._trial.oom import Verdict, classify, drop_tracebacks, poisons_the_device
from batchfit._trial.snapshot import Snapshot

_IS_LAZY = "A lazy module has no weights yet. Call the model once on a small batch first."
_WROTE_STATE = "The step changes weights or large buffers in its forward pass, and the attempt that failed may have."


class Tracked:
    """A model, with what is known of its steps."""

    def __init__(
        self, model: torch.nn.Module, unchanging: Iterable[Any] = (), loss_reduction: LossReduction = "auto"
    ) -> None:
        """`unchanging` is what a step can reach, and is too large to save for nothing."""
        self.unchanging = list(unchanging)
        self.model, self.gradients, self.peers = model, Gradients(), peers_of(model)
        # On the meta device there are no values to compare, and none that parts could change.
        has_no_values = loss_reduction == "auto" and {weight.is_meta for weight in model.parameters()} == {True}
        self.checks = Checks(Reduction.declared("mean" if has_no_values else loss_reduction))
        self.step_writes_weights = False
        # Modules are named as they are without DDP's wrapper, which a search does not have.
        self.named = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        self._recomputing: Recomputing | None = None

    def recomputing(self, modules: Sequence[Recomputed]) -> Context:
        if not modules:
            return contextlib.nullcontext()
        if self._recomputing is None or self._recomputing.modules != modules:
            self._recomputing = Recomputing(self.named, modules)
        return self._recomputing.applied()

    def close(self) -> None:
        self.gradients.close()
        self.peers.close()


class TorchWork(Work):
    """Subclasses call `begin` before `whole` runs the step."""

    #: Where the latest pass began.
    start: RestorePoint | None = None
    #: Set while the parts of a cut are run or checked.
    is_cut = False
    _watch: Watch | None = None
    _is_saved = False

    def __init__(self, tracked: Tracked, holder: Any = None, functions: Sequence[Any] = ()) -> None:
        """Beside the model, the step may change `holder`, such as a trainer, and the variables of `functions`."""
        self.tracked, self._functions = tracked, list(filter(None, functions))
        self.roots = [tracked.named, *filter(None, [holder])]
        tracked.peers.begin_batch()

    @abc.abstractmethod
    def forward(self, batch: Batch) -> dict[str, Any]:
        """All that the step gives for a part. What it returns is under "output"."""

    def outputs_in(self, results: dict[str, Any]) -> Any:
        """What `Rules` will have to merge of the results of `forward`."""
        return results

    def code_of_the_step(self) -> list[Any]:
        """The functions whose variables it may change."""
        return [*self._functions, type(self.tracked.named).forward]

    def wider_restore_point(self) -> RestorePoint:
        return RestorePoint(self.roots, self.code_of_the_step(), skipped=self.tracked.unchanging)

    def probe(self) -> Probe | None:
        return StepProbe(self)

    @contextlib.contextmanager
    def adding_up_a_cut(self, batch: Part, seen: Seen) -> Iterator[None]:
        watch = Watch(seen, self.wider_restore_point())
        self._watch, self.is_cut = watch, True
        try:
            with self._taking_parts_back(batch):
                yield
                watch.require_known_effects()
        except DoesNotAddUpError:
            watch.start.rewind()
            raise
        finally:
            self._watch, self.is_cut = None, False

    def _taking_parts_back(self, batch: Part) -> Context:
        """What a restore point does not undo."""
        return contextlib.nullcontext()

    def noting_lines(self) -> Context:
        """Surrounds a part's forward pass."""
        return branches.lines_run(self._watch.seen.lines) if self._watch else contextlib.nullcontext()

    def _results_of(self, part: Part) -> dict[str, Any]:
        with self.noting_lines():
            results = self.forward(part.batch)
        if self._watch:
            self._watch.require_known_outputs(results, part.rows)
        return results

    def has_batch_norm(self) -> bool:
        return has_batch_norm(self.tracked.model)

    def restore_point(self) -> RestorePoint:
        return RestorePoint(self.roots, self._functions, skipped=self.tracked.unchanging)

    def begin(self) -> None:
        self.start = None  # in case there is no room even for that
        self.start = self.restore_point()

    def in_parts(self) -> Context:
        return self.tracked.peers.alone()

    def can_rerun_whole(self) -> bool:
        return not self.tracked.peers.are_waiting

    @contextlib.contextmanager
    def left_as_it_is(self) -> Iterator[None]:
        """Restores all but weights and gradients after the block. Only the outermost takes the slow snapshot."""
        tracked, snapshot, start = self.tracked, Snapshot([TorchSaver()]), self.restore_point()
        for skipped in (*tracked.model.parameters(), *tracked.gradients.weights, *tracked.unchanging):
            snapshot.skip(skipped)
        with tracked.peers.uncounted(), snapshot, compiling.compiled_apart(eagerly=True), without_cached_casts():
            was_saved, self._is_saved = self._is_saved, True
            try:
                for root in () if was_saved else self.roots:
                    snapshot.add(root, is_root=True)
                yield
            finally:
                self._is_saved = was_saved
                start.rewind()

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        with self.left_as_it_is():
            # They would blur the comparison of some rows with their pieces.
            dropouts = (layer for layer in self.tracked.model.modules() if "Dropout" in type(layer).__name__)
            for layer in (*dropouts, *batch_norms_of(self.tracked.model)):
                layer.training = False
            yield

    def numbers(self, part: Part) -> Mapping[Path, float]:
        try:
            return self._numbers(part, with_gradients=False)
        except RuntimeError as error:
            if classify(error) is not Verdict.UNRELATED or not torch.is_grad_enabled():
                raise
        return self._numbers(part, with_gradients=True)  # as a gradient penalty needs

    def numbers_in(self, result: Any) -> Mapping[Path, float]:
        return dict(numbers_in(result))

    def _numbers(self, part: Part, with_gradients: bool) -> Mapping[Path, float]:
        with torch.set_grad_enabled(with_gradients):
            return dict(numbers_in(self.forward(fresh(part.batch))))

    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        self.begin()
        self.tracked.peers.begin_part()
        return self._results_of(part)

    def after_error(self, error: Exception) -> Context:
        if self.start:
            self.start.rewind(keeps_notes=True)
        return contextlib.nullcontext()


class TrainingWork(TorchWork):
    """A step with a backward pass, which can always be recomputed. Only some can be run in parts."""

    can_recompute = True
    #: The step clears the gradients itself, and will do so again if it is run again.
    clears_gradients = False
    _has_failed = False

    def probe(self) -> Probe | None:
        return None

    def unobserved(self) -> Context:
        """Surrounds passes that the trainer must not learn of."""
        return contextlib.nullcontext()

    def rehearse(self, batch: Batch) -> None:
        """The step, without its backward passes and updates."""
        self.forward(batch)

    def notes(self) -> list[Any]:
        """Containers that show an effect of a rehearsed pass, such as logging."""
        return []

    def begin(self) -> None:
        self.tracked.gradients.begin()
        super().begin()

    def recomputing(self, way: Way) -> Context:
        self.recomputed = way.recomputed
        return self.tracked.recomputing(way.recomputed)

    def _require_weights(self) -> None:
        self.tracked.gradients.watch_new_weights()
        if self.tracked.gradients.lazy:
            raise CannotRecoverError(_IS_LAZY)

    def survives_errors(self) -> bool:
        return not self.tracked.step_writes_weights

    def after_error(self, error: Exception) -> Context:
        tracked, gradients = self.tracked, self.tracked.gradients
        if gradients.lazy:  # what the attempt has added to them was not seen
            raise CannotRecoverError(_IS_LAZY)
        if self.start and not self.start.is_complete:
            raise CannotRecoverError(_WROTE_STATE)
        if gradients.added and gradients.have_update_hooks():
            raise CannotRecoverError("Hooks had already updated some weights, inside the backward pass.")
        super().after_error(error)
        drop_failed_graph()
        self._has_failed = True
        is_sent = tracked.peers.has_sent_gradients()
        return gradients.muted(dict(gradients.added) if is_sent else gradients.take_back(self.clears_gradients))

    @contextlib.contextmanager
    def rehearsal(self, watches_weights: bool = True) -> Iterator[WeightsKept]:
        """Surrounds passes that leave no trace: not in the weights, their gradients, DDP or the trainer.

        Watching slows each op, and can be left out for a step that has been seen to write to no weight.
        """
        tracked, gradients = self.tracked, self.tracked.gradients
        self._require_weights()
        with tracked.peers.kept_out(), gradients.set_aside(), gradients.unmuted(), self.left_as_it_is():
            # FSDP moves its weights at every pass, and the snapshot has its record of them.
            weights = WeightsKept(() if sharding.is_sharded(tracked.model) else tracked.model.parameters())
            try:
                with self.unobserved(), weights if watches_weights else contextlib.nullcontext():
                    yield weights
            finally:
                drop_failed_graph()
                tracked.step_writes_weights |= weights.were_written
                have_moved = weights.put_back()
        if have_moved and self._has_failed:
            raise CannotRecoverError(_WROTE_STATE)

    def _surveys(self, part: Part) -> Iterator[activations.Activations]:
        """First without the modules whose children have hooks of the user's, and then with them."""
        self._require_weights()
        for through_hooks in (False, True):
            survey = Survey(self.tracked.named, through_hooks, True, self.notes())
            if not (has_run := self._has_run(survey, part)) and survey.has_dropped_outputs:
                has_run = self._has_run(survey := Survey(self.tracked.named, through_hooks, False, self.notes()), part)
            if has_run:
                yield survey.step
            if not survey.has_met_hooks:
                return

    def _has_run(self, survey: Survey, part: Part) -> bool:
        callers_error, self.survey_failure = sys.exception(), ""
        try:
            with self.rehearsal() as weights, survey.measuring(weights):
                self.rehearse(fresh(part.batch))
        except Exception as error:
            if poisons_the_device(error) or isinstance(error, BatchFitError):
                raise
            drop_tracebacks(error, ignoring=callers_error)
            self.survey_failure = "it ran out of memory, though it kept no activations"
            if classify(error, ignoring=callers_error) is Verdict.UNRELATED:
                self.survey_failure = f"{type(error).__name__}: {in_one_line(error):.160}"
        return not self.survey_failure

    def modules_to_recompute(self, part: Part, share: float) -> tuple[tuple[Recomputed, ...], float]:
        best: tuple[tuple[Recomputed, ...], float] = ((), 1)
        for step in self._surveys(part):
            best = min(best, activations.within_share(step, share), key=lambda plan: plan[1])
            if best[1] <= share:
                break
        return best

    def modules_within(self, batch: Part, rows: int) -> tuple[Recomputed, ...] | None:
        return next(filter(None, (activations.within_rows(step, rows) for step in self._surveys(batch))), None)
