"""Notes which lines a pass runs. A branch that only changes the inputs leaves no other sign."""

import contextlib
import functools
import gc
import re
import sys
from collections.abc import Container, Hashable, Iterator
from types import FrameType
from typing import Any

from batchfit._recovery.work import DoesNotAddUpError
from batchfit._trial.frames import is_users_file

#: Most lines of a pass are theirs, and they have no schedule of their own. A recipe may be installed as a package too.
_FRAMEWORKS = re.compile(
    r"-packages.(batchfit|torch|numpy|transformers|accelerate|(pytorch_)?lightning\w*|torchmetrics)\b"
)
_GENERATED = re.compile(r"^<(eval_with_key|string)|torchinductor")


@functools.cache
def _is_traced(filename: str) -> bool:
    return is_users_file(filename) or ("-packages" in filename and not _FRAMEWORKS.search(filename))


def _is_in_the_users_step(frame: FrameType) -> bool:
    """Whether the frame is the user's, and not one that a compiler has generated or calls as it compiles."""
    if not is_users_file(frame.f_code.co_filename) or _GENERATED.search(frame.f_code.co_filename):
        return False
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") != "torch._dynamo.convert_frame":
        caller = caller.f_back
    return caller is None


class _NewLineError(BaseException):
    """No handler of the step's is to catch it."""


class _Lines:
    def __init__(self, allowed: Container[Hashable] | None) -> None:
        self.seen: set[tuple[str, int]] = set()
        self._allowed = allowed
        self._is_collecting = False

    def before_collection(self, *_: object) -> None:
        """The garbage collector may run finalisers and other libraries' callbacks in the middle of a pass."""
        self._is_collecting = True

    def after_collection(self, phase: str, _: object) -> None:
        self._is_collecting = phase == "start"

    def on_call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        is_the_steps = not self._is_collecting and code.co_name != "__torch_dispatch__"
        return self.on_line if is_the_steps and _is_traced(code.co_filename) else None

    def on_line(self, frame: FrameType, *_: object) -> Any:
        line = frame.f_code.co_filename, frame.f_lineno
        if self._allowed is not None and line not in self._allowed and _is_in_the_users_step(frame):
            raise _NewLineError(f"{line[0]}:{line[1]}")
        self.seen.add(line)
        return self.on_line


@functools.cache
def _hide_from_dynamo(dynamo: Any) -> None:
    """It would compile the tracer. Each graph that it makes has a file of its own, so a new one is a new path."""
    hooks = _Lines.on_call, _Lines.on_line, _Lines.before_collection, _Lines.after_collection
    for function in (*hooks, _is_traced.__wrapped__, _is_in_the_users_step, is_users_file.__wrapped__):
        dynamo.eval_frame.skip_code(function.__code__)


def can_be_seen() -> bool:
    """Whether lines can be traced. Under a debugger they cannot, since it holds the hook."""
    return sys.gettrace() is None


@contextlib.contextmanager
def lines_run(allowed: Container[Hashable] | None = None) -> Iterator[set[tuple[str, int]]]:
    """Raises `DoesNotAddUpError` before any of the user's lines runs that is not `allowed`."""
    if dynamo := sys.modules.get("torch._dynamo"):
        _hide_from_dynamo(dynamo)
    lines, earlier = _Lines(allowed), sys.gettrace()
    gc.callbacks[:] = lines.before_collection, *gc.callbacks, lines.after_collection
    sys.settrace(earlier or lines.on_call)
    try:
        yield lines.seen
    except _NewLineError as line:
        raise DoesNotAddUpError(f"the step reaches {line}, which was not checked") from None
    finally:
        sys.settrace(earlier)
        gc.callbacks.remove(lines.before_collection)
        gc.callbacks.remove(lines.after_collection)
