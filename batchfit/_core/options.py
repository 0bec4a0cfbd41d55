"""Every option, declared once with its default and its meaning, and which of them each way into batchfit takes."""

import dataclasses
import difflib
import inspect
import numbers
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from batchfit._core.attributes import declared
from batchfit._core.errors import ArgumentError, InputError
from batchfit._core.units import parse_bytes

Mode = Literal["auto", "binsearch", "power"]
Objective = Literal["auto", "quality", "memory", "throughput"]
Scaling = Literal["auto", "linear", "sqrt"] | Callable[[float], float] | None
LossReduction = Literal["auto", "mean", "sum"] | Callable[[Any], Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def _option(default: object, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"meaning": meaning})


@dataclasses.dataclass(frozen=True)
class Options:
    mode: Mode = _option("auto", '"auto" goes by measured memory, "binsearch" doubles and bisects, "power" doubles.')
    min_batch_size: int = _option(1, "No trial and no answer is smaller.")
    max_batch_size: int | None = _option(
        None, 'No trial and no answer is larger. Under "keep", the most rows that go through the model at once.'
    )
    memory_limit: int | float | str | None = _option(None, 'What training may use: bytes, "24GiB", "16 gb" or "80%".')
    margin: float = _option(0.1, "The share that is taken off the largest size that fits in memory.")
    tolerance: float = _option(0.02, "How closely the largest size is found, as a share; 0 finds it exactly.")
    multiple_of: int = _option(1, "Round the answer down to a multiple of this.")
    steps_per_trial: int = _option(2, "The fewest steps that are run at the answer.")
    training: bool = _option(True, "False sizes inference.")
    objective: Objective = _option(
        "memory",
        '"memory" takes the largest size that fits, "quality" the largest that costs no accuracy, and "throughput" the '
        'smallest within 5% of the best speed. "auto" is "quality".',
    )
    min_steps_per_epoch: int = _option(16, "Never grow so far that an epoch has fewer updates (a callback's None: 16).")
    effective_batch_size: int | Literal["keep"] | None = _option(
        None, 'Reach exactly this many samples per update, in parts if need be. "keep": as many as your run has.'
    )
    val_batch_size: int | Literal["auto", "keep"] = _option(
        "auto", '"auto" is the training size, or less if need be. "keep" or a number is that size, checked.'
    )
    base_batch_size: int | None = _option(None, "The effective batch that the rate was tuned for, if not your run's.")
    lr_scaling: Scaling = _option("auto", '"auto" (by optimizer), "linear", "sqrt", None, or a function of the ratio.')
    max_lr_factor: float | None = _option(16.0, "A ceiling on the rate's factor, or None.")
    warmup_steps: int | Literal["auto"] = _option(
        "auto", 'Updates from the old rate to the new. "auto" is 5% of the run, unless your schedule warms up.'
    )
    recover: bool = _option(True, "Run a batch that runs out of memory in another way. False raises the error.")
    loss_reduction: LossReduction = _option(
        "auto",
        '"auto" uses parts only where they are seen to give the whole batch\'s gradient. "mean", "sum" or a function '
        "that gives a batch's count is your word that the loss adds up so, and parts are then used with no check.",
    )
    by_length: bool = _option(
        True,
        "Run padded rows of uneven length in sorted, trimmed parts, where that is faster and seen to give the same "
        "update. False runs a batch that fits whole.",
    )
    split_batch: Callable[[Any, int], Iterable[Any]] | None = _option(
        None, "split_batch(batch, rows) returns parts of at most that many rows, where batchfit cannot split a batch."
    )
    remember: bool = _option(True, "Store the answer, so that the same job later needs one trial. See BATCHFIT_CACHE.")
    state: Any = _option((), "Objects that a step changes, and that the model does not hold, to be put back.")
    verbose: bool = _option(True, "Show progress and a short summary.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", as_state(() if self.state is None else self.state))
        self._check_choice("mode", typing.get_args(Mode))
        self._check_choice("objective", typing.get_args(Objective))
        for name in ("training", "recover", "by_length", "remember"):
            self._check_choice(name, (True, False))
        if not callable(self.split_batch):
            self._check_choice("split_batch", (None,), " or a function split_batch(batch, rows)")
        if not callable(self.loss_reduction):
            self._check_choice("loss_reduction", ("auto", "mean", "sum"), " or a function that gives a batch's count")
        if not callable(self.lr_scaling):
            self._check_choice("lr_scaling", ("auto", "linear", "sqrt", None), " or a function of the ratio")
        for name in ("min_batch_size", "multiple_of", "steps_per_trial", "min_steps_per_epoch"):
            self._check_count(name)
        for name in ("max_batch_size", "base_batch_size"):
            self._check_count(name, words=(None,))
        self._check_count("effective_batch_size", words=("keep", None))
        self._check_count("val_batch_size", words=("auto", "keep"))
        self._check_count("warmup_steps", words=("auto",), least=0)
        for name in ("margin", "tolerance"):
            value = getattr(self, name)
            if not (_is_number(value) and 0 <= value < 1):
                raise InputError(f"{name}={value!r} is not a fraction. Give at least 0 and less than 1: 0.1 is 10%.")
        if self.max_lr_factor is not None and not (_is_number(self.max_lr_factor) and self.max_lr_factor >= 1):
            raise InputError(f"max_lr_factor={self.max_lr_factor!r} is no ceiling. Give 1 or more, or None.")
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit, total=1 << 40)
        for name in ("max_batch_size", "effective_batch_size"):
            if isinstance(value := getattr(self, name), int) and value < self.min_batch_size:
                raise InputError(f"{name}={value} is below min_batch_size={self.min_batch_size}. Change one.")

    @property
    def guards_quality(self) -> bool:
        """An effective batch that was asked for leaves quality nothing to decide."""
        return self.objective == "quality" and self.training and self.effective_batch_size is None

    @property
    def keeps_user_size(self) -> bool:
        """Whether the user's own size stands if it runs, with or without a margin."""
        return self.guards_quality or self.effective_batch_size == "keep"

    def _check_choice(self, name: str, choices: tuple[object, ...], also: str = "") -> None:
        if (value := getattr(self, name)) not in choices:
            raise InputError(f"{name}={value!r} is not known. Use one of {', '.join(map(repr, choices))}{also}.")

    def _check_count(self, name: str, words: tuple[object, ...] = (), least: int = 1) -> None:
        if (value := getattr(self, name)) not in words:
            object.__setattr__(self, name, as_count(name, value, least, words))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_state(state: object) -> list[Any]:
    """One object, or a dict of them, is as good as a list."""
    roots = list(state) if type(state) in (list, tuple) else [state]  # type: ignore[call-overload]
    for root in roots:
        if isinstance(root, Iterator | str | int | float):
            raise InputError(
                f"state= holds {root!r}, which cannot be put back. Pass the model, optimizer and the like."
            )
    named = [value for root in roots if isinstance(root, Mapping) for value in root.values()]
    objects = [value for value in named if not isinstance(value, dict) or declared(value, "state_dict")]
    return roots + [value for value in objects if hasattr(value, "state_dict") or hasattr(value, "variables")]


def as_count(name: str, value: Any, least: int = 1, words: tuple[object, ...] = ()) -> int:
    """`value` as a plain int, so that 1e3 and NumPy's integers work too."""
    if not (_is_number(value) and value >= least and float(value).is_integer()):
        others = "".join(f", or {word!r}" for word in words)
        raise InputError(f"{name}={value!r} is not a count. Give a whole number of {least} or more{others}.")
    return int(value)


_FIELDS = {field.name: field for field in dataclasses.fields(Options)}
#: How alike a misspelt name and an option must be, for the option to be suggested.
_NEAR = 0.7
_ELSEWHERE = {
    **dict.fromkeys(
        ("batch_size", "train_batch_size", "per_device_train_batch_size"),
        "batchfit finds it. max_batch_size caps it, and base_batch_size is the one that your rate suits",
    ),
    "training": "it belongs to find_max_batch(), since a fit always trains",
    "warmup_steps": "the call changes nothing, so it cannot warm up; the callbacks can",
    **dict.fromkeys(("loss_reduction", "by_length"), "it belongs to batchfit.Guard, the callbacks and attach()"),
    **dict.fromkeys(("recover", "split_batch"), "the call does not run your loop; batchfit.Guard and the callbacks do"),
}


def meaning_of(name: str) -> str:
    return _FIELDS[name].metadata["meaning"]


class OptionSet:
    """The options that one way in takes as `**options`, and the defaults that it has of its own."""

    def __init__(self, names: set[str], **overrides: object) -> None:
        self._defaults = {name: field.default for name, field in _FIELDS.items() if name in names} | overrides

    def read(self, given: Mapping[str, Any], function: Callable[..., Any]) -> Options:
        for name in given.keys() - self._defaults.keys():
            known = inspect.signature(function).parameters
            hint = ". help() lists those that it has."
            for near in difflib.get_close_matches(name, {*known, *_ELSEWHERE}, n=1, cutoff=_NEAR):
                hint = f". Did you mean {near!r}?" if near in known else f": {_ELSEWHERE[near]}."
            raise ArgumentError(f"{function.__qualname__.removesuffix('.__init__')}() has no option {name!r}{hint}")
        values: dict[str, Any] = {**self._defaults, **given}
        if values.get("objective") == "auto":
            values["objective"] = "quality"
        if values.get("min_steps_per_epoch") is None:
            values["min_steps_per_epoch"] = self._defaults.get("min_steps_per_epoch") or Options.min_steps_per_epoch
        return Options(**values)

    def shown_by(self, function: Function) -> Function:
        """Spell out `**options` in a function's signature, and at the end of its docstring's `Args`."""
        signature, docstring = inspect.signature(function), inspect.getdoc(function) or ""
        *parameters, _ = signature.parameters.values()
        for name, default in self._defaults.items():
            annotation: Any = _FIELDS[name].type
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            if name not in signature.parameters:
                parameters.append(keyword.replace(annotation=annotation | None) if default is None else keyword)
            meaning = f"{name}: {meaning_of(name)}"
            docstring += "\n" + textwrap.fill(meaning, 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = docstring
        return function


CALL_OPTIONS = OptionSet(
    set(_FIELDS) - {"warmup_steps", "recover", "split_batch", "loss_reduction", "by_length", "state"},
    min_steps_per_epoch=1,
)
EXPLAIN_OPTIONS = OptionSet({"memory_limit", "training"}, verbose=False)
TUNER_OPTIONS = OptionSet(set(_FIELDS) - {"training"})
CALLBACK_OPTIONS = OptionSet(set(_FIELDS) - {"training"}, objective="auto", min_steps_per_epoch=None)
TRAINER_OPTIONS = OptionSet(
    set(_FIELDS) - {"training"}, objective="auto", min_steps_per_epoch=None, effective_batch_size="keep"
)
