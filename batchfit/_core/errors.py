"""What batchfit raises and warns with."""

import contextlib
import itertools
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator

from batchfit._core.text import printable


class BatchFitError(Exception):
    """Base class of every error that batchfit raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(BatchFitError, ValueError):
    """An option or an input that cannot be used. Nothing has been changed."""


class ArgumentError(BatchFitError, TypeError):
    """A keyword that does not exist."""


class NotRestoredError(BatchFitError):
    """Trials have left the model or the process changed, so training must not begin."""


class NotAsPlannedError(BatchFitError):
    """Other code has undone a part of the plan. The message gets the way out."""

    def __str__(self) -> str:
        return f'{super().__str__()} To leave your sizes and rate as they are, pass effective_batch_size="keep".'


class BatchFitWarning(UserWarning):
    """batchfit went on, but not quite as asked."""


class MemoryLeakWarning(BatchFitWarning):
    """Memory grows from step to step."""


def warn(message: str, kind: type[BatchFitWarning] = BatchFitWarning) -> None:
    """It points at the code that called batchfit."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = sum(1 for _ in itertools.takewhile(lambda name: name.startswith("batchfit."), names))
    warnings.warn(printable(message), kind, stacklevel=ours + 1)


def check_format(version: object, what: str, newest: int) -> None:
    if not (isinstance(version, int) and 1 <= version <= newest):
        raise InputError(f"{what} has format version {version!r}, and this batchfit reads up to {newest}. Upgrade it.")


@contextlib.contextmanager
def needs_extra(feature: str, package: str, extra: str) -> Iterator[None]:
    """Turn a failed import of `package` into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != package.replace("-", "_"):
            raise
        raise ModuleNotFoundError(
            f"{feature} needs {package}: run `pip install {package}`, or install batchfit's [{extra}] extra",
            name=error.name,
        ) from None


@contextlib.contextmanager
def needs_temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchFitError(
            f"batchfit could not write to the temporary folder {tempfile.tempdir or ''}: {error.strerror}. "
            "Set TMPDIR to a folder on a disk with room for the weights and the optimizer's state."
        ) from error
