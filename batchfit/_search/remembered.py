"""Stands in for the trials of a search that the same job has been through before.

Only what was measured of memory is remembered. What depends on the user's code and data, such as whether the loss adds
up, is checked again each time. One real trial then confirms the answer; if it does not, the search starts afresh.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from batchfit._core.options import Options
from batchfit._core.trial import Outcome
from batchfit._plan.run import Sizes
from batchfit._plan.space import Space
from batchfit._recovery.way import Recomputed, Way
from batchfit._search import store
from batchfit._search.bracket import Found
from batchfit._search.job_key import digest, job_key
from batchfit._search.settings import stamp_of
from batchfit._trial import host_memory
from batchfit._trial.forecast import Forecast
from batchfit._trial.oom import poisons_the_device
from batchfit._trial.reading import TENSOR, MeasuredTrial, Reading
from batchfit._trial.runner import Runner

#: A trial that fills less of the memory than this share of what it did shows that a much larger size would fit.
_MUCH_EMPTIER = 2 / 3
#: A trial may fill this much more than it did, as a factor, before its margin is in question.
_SAME_FULLNESS = 1.03
#: An error with less than this share of the memory in use may have had a passing cause, such as another process.
_NEAR_THE_LIMIT = 1 / 2
_MOST_RECORDS = 12
#: By question: what was found, and its trials, as JSON holds them.
Records = dict[str, dict[str, Any]]
#: The job's key with the model's settings, and its records, for each model that has been sized in this process.
_sized_models: weakref.WeakKeyDictionary[Any, tuple[str, Records]] = weakref.WeakKeyDictionary()


class OutdatedError(Exception):
    """The remembered answer holds no more."""


def _has_unforeseen_error(trials: Sequence[MeasuredTrial], found: Found | None) -> bool:
    """One trial at the answer could not show that its cause has gone, so such a search is not stored."""
    failed = [trial.batch_size for trial in trials if trial.outcome == Outcome.OUT_OF_MEMORY]
    return bool(found and failed and min(failed) < _NEAR_THE_LIMIT * Forecast(trials, found.max_fit).limit)


def _is_safe_to_run(trials: Sequence[MeasuredTrial]) -> bool:
    """Whether the host still has the room that these trials took. With less, the process would be killed."""
    pools = (one for trial in trials if trial.fits for pool, one in trial.readings.items() if pool != TENSOR)
    return max((one.peak - one.resident for one in pools if one.fatal), default=0) <= host_memory.room().nbytes


def _fullness(trial: MeasuredTrial) -> float:
    """The step's share of the room that it had, in the pool where that is largest."""
    pools = [reading for reading in trial.readings.values() if reading.budget]
    return max(((one.peak - one.resident) / max(1, (one.budget or 0) - one.resident) for one in pools), default=0)


def _telling_ops(readings: Sequence[Reading]) -> list[Any]:
    """The few ops of thousands that set a peak or grow fastest. They give nearly the same forecast."""
    peaks = [reading.peak_by_op for reading in readings if reading.peak_by_op]
    growth = [{op: peak - peaks[0][op] for op, peak in later.items() if op in peaks[0]} for later in peaks[1:]]
    return list(dict.fromkeys(max(by_op, key=by_op.__getitem__) for by_op in (*peaks, *growth) if by_op))


def _trials_as_json(trials: Sequence[MeasuredTrial]) -> list[dict[str, Any]]:
    def reading_as_json(pool: str, reading: Reading) -> dict[str, Any]:
        ops = _telling_ops([trial.readings[pool] for trial in trials if pool in trial.readings])
        peaks = {str(place): int(reading.peak_by_op[op]) for place, op in enumerate(ops) if op in reading.peak_by_op}
        return vars(reading) | {"peak_by_op": peaks, "tensors": {}}

    return [
        vars(trial) | {"readings": {pool: reading_as_json(pool, one) for pool, one in trial.readings.items()}}
        for trial in trials
    ]


def _trials_in(record: dict[str, Any]) -> list[MeasuredTrial]:
    def trial(fields: dict[str, Any]) -> MeasuredTrial:
        readings = {pool: Reading(**reading) for pool, reading in fields["readings"].items()}
        return dataclasses.replace(MeasuredTrial(**fields), readings=readings, is_remembered=True)

    return list(map(trial, record["trials"]))


def _found_in(record: dict[str, Any]) -> Found | None:
    return record["found"] and Found(**record["found"] | {"notes": tuple(record["found"]["notes"])})


def _way_as_json(way: Way) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(way).items() if value != math.inf}


def _way_in(record: dict[str, Any]) -> Way:
    modules = (one | {"layers": one["layers"] and tuple(one["layers"])} for one in record["way"]["recomputed"])
    return Way(**record["way"] | {"recomputed": tuple(Recomputed(**module) for module in modules)})


class Remembered:
    """Recalls and stores the measurements of one search, which calls `open` as its trials begin."""

    def __init__(self, may_recall: bool) -> None:
        self._may_recall = may_recall
        self._key: str | None = None
        self._earlier: Records = {}
        self._asked: set[str] = set()
        self._new: Records = {}
        self._latest_size: dict[str, Any] = {}
        self._was_sized_here = False
        #: Some rank has earlier records, so all must search again together if the search fails.
        self.is_at_hand = False

    def open(self, runner: Runner, options: Options, smallest_size: int) -> None:
        self._runner, self._options, workload = runner, options, runner.workload
        try:
            self._key = job_key(runner, options, smallest_size) if options.remember else None
        except Exception as error:  # the data makes no batch of that size, which the trials will find too
            if poisons_the_device(error):
                raise
        if self._key and self._may_recall:
            # Something else may have taken memory since the last fit, which without a trial only recovery would meet.
            key, records = _sized_models.get(workload.model, ("", {})) if workload.model is not None else ("", {})
            self._was_sized_here = workload.has_executor and options.recover and key == self._key_in_this_process()
            self._earlier = records if self._was_sized_here else store.read(self._key) or {}
        self.is_at_hand = any(workload.ranks.gather(bool(self._earlier)))

    def _key_in_this_process(self) -> str:
        return digest(self._key, stamp_of(self._runner.workload.model_settings))

    def _recall(self, question: str) -> dict[str, Any] | None:
        """A search that asks the same again has learned something since."""
        is_repeated = question in self._asked
        self._asked.add(question)
        record = None if is_repeated else self._earlier.get(question)
        return record if record and _is_safe_to_run(_trials_in(record)) else None

    def training_size(self, space: Space, continues: bool, search: Callable[[], Found | None]) -> Found | None:
        """`continues` means that the space ends at the size of an earlier fit."""
        runner, workload, run = self._runner, self._runner.workload, self._runner.workload.run
        question = digest("training", space, continues, bool(run.data.fixed))
        record = self._recall(question)
        if record is None and continues:
            record = self._recall(digest("fit", space.maximum, space.divides))
        if record is None or workload.accumulates > record["accumulates"]:
            found = search()
            record = {"found": found and vars(found), "draws": runner.draws, "accumulates": workload.accumulates}
            record["trials"] = _trials_as_json(runner.training)
            has_met_the_steps_error = workload.run.data.fixed != run.data.fixed
            if not (has_met_the_steps_error or _has_unforeseen_error(runner.training, found)):
                self._new[question] = self._latest_size = record
            return found
        runner.training, runner.draws, self._latest_size = _trials_in(record), tuple(record["draws"]), record
        if record["accumulates"] > workload.accumulates:
            workload.accumulates = True
            runner.roll_back()
        found = _found_in(record)
        if found and continues and found.size >= space.maximum and space.capped_by:
            return dataclasses.replace(found, size=space.maximum, limited_by=space.capped_by)
        return found

    def way(self, situation: object, trials: list[MeasuredTrial], search: Callable[[], Way | None]) -> Way | None:
        """`search` adds to `trials`, of which the last is that of its way."""
        question = digest("way", situation, list(self._runner.workload.anatomy().layers.values()))
        if record := self._recall(question):
            trials += _trials_in(record)
            return _way_in(record)
        way = search()
        if way and (_fullness(trials[-1]) >= _NEAR_THE_LIMIT / 2 or all(trial.readings for trial in trials)):
            self._new[question] = {"way": _way_as_json(way), "trials": _trials_as_json(trials[-1:])}
        return way

    def validation_size(self, space: Space, rules: Options, search: Callable[[], Found | None]) -> Found | None:
        runner, question = self._runner, digest("validation", space, rules.margin)
        if (record := self._recall(question)) and (found := _found_in(record)):
            trials = _trials_in(record)
            earlier = next(trial for trial in reversed(trials) if trial.batch_size == found.size)
            if self._was_sized_here:
                runner.validation += trials
                return found
            if self._is_alike(earlier, runner.validate(found.size, earlier.steps), found.size < space.maximum):
                return found
            runner.validation.clear()
        if (found := search()) and not _has_unforeseen_error(runner.validation, found):
            self._new[question] = {"found": vars(found), "trials": _trials_as_json(runner.validation)}
        return found

    def _is_alike(self, earlier: MeasuredTrial, trial: MeasuredTrial, is_short_of_memory: bool) -> bool:
        then, now = _fullness(earlier), _fullness(trial)
        has_lost_its_margin = now > max(_SAME_FULLNESS * then, 1 - self._options.margin)
        is_far_too_small = is_short_of_memory and now < _MUCH_EMPTIER * then
        return trial.fits and not (has_lost_its_margin or is_far_too_small)

    def confirm(self, found: Found) -> None:
        """Runs the answer if only its remembered trial vouches for it. On all ranks together, with the way in place."""
        runner, holds = self._runner, True
        earlier = next((trial for trial in reversed(runner.training) if trial.batch_size == found.size), None)
        if earlier and earlier.is_remembered and not self._was_sized_here:
            trial = runner.train(found.size, self._options.steps_per_trial, confirming=True)
            holds = self._is_alike(earlier, trial, runner.way is not None or found.limited_by == "memory")
        if not all(runner.workload.ranks.gather(holds)):
            raise OutdatedError

    def save(self, sizes: Sizes, has_way: bool) -> None:
        if not self._key:
            return
        runner, model = self._runner, self._runner.workload.model
        if self._latest_size and self._new:
            if not has_way:  # the trial of the answer may have come later
                self._latest_size["trials"] = _trials_as_json(runner.training)
            self._new[digest("fit", sizes.batch_size, sizes.batch_size * sizes.accumulation_steps)] = self._latest_size
        others = [(name, record) for name, record in self._earlier.items() if name not in self._new]
        records = dict([*others, *self._new.items()][-_MOST_RECORDS:])
        if self._new:
            store.write(self._key, records)
        if model is not None:
            _sized_models[model] = self._key_in_this_process(), records

    @property
    def note(self) -> list[str]:
        trials = (*self._runner.set_aside, *self._runner.training)
        if not any(trial.is_remembered for trial in trials):
            return []
        if all(trial.is_remembered for trial in trials):
            return ["the size is remembered from this model's last fit"]
        return ["the size is remembered from an earlier search, and was run again (remember=False searches afresh)"]
