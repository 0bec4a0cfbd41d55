"""Finds the layer, and the line of the user's own code, behind a tensor or an error."""

import functools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType

#: Name and class name, by the id of the layer.
Layers = Mapping[int, tuple[str, str]]
#: A step is called from one of these, and the frames beyond are those of the search, not of the step.
_STEP_CALLERS = tuple(str(Path(__file__).parents[1] / room) + os.sep for room in ("_trial", "_explain"))
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep, "<frozen")


@functools.cache
def is_users_file(filename: str) -> bool:
    return not (filename.startswith(_LIBRARY_FOLDERS) or "site-packages" in filename or "dist-packages" in filename)


def is_users_class(kind: type) -> bool:
    if kind.__module__ == "__main__" or kind.__module__ not in sys.modules:
        return True
    filename = getattr(sys.modules[kind.__module__], "__file__", None)
    return filename is not None and is_users_file(filename)


def is_raised_by_users_code(error: BaseException) -> bool:
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return is_users_file(innermost.f_code.co_filename)


def describe(layer: tuple[str, str] | None, line: str | None) -> str:
    return " at ".join(filter(None, (layer and f"{layer[0]} ({layer[1]})", line)))


def _innermost(frames: Iterable[tuple[FrameType, int]], layers: Layers) -> tuple[tuple[str, str] | None, str | None]:
    layer = line = None
    for frame, number in frames:
        code = frame.f_code
        if code.co_filename.startswith(_STEP_CALLERS) or (layer and line):
            break
        if layer is None and code.co_varnames[:1] == ("self",):
            layer = layers.get(id(frame.f_locals.get("self")))
        if line is None and is_users_file(code.co_filename):
            line = f"{os.path.basename(code.co_filename)}:{number}"
    return layer, line


def place_of_caller(layers: Layers) -> str:
    """Where the running step is now; empty if it is in no layer and in none of the user's code."""
    return describe(*_innermost(traceback.walk_stack(sys._getframe(1)), layers))


def place_of_error(error: BaseException, layers: Layers) -> str:
    layer, line = _innermost(reversed(list(traceback.walk_tb(error.__traceback__))), layers)
    # Keras cuts its own frames out of tracebacks, and names the layer in the message.
    named = (known for known in layers.values() if re.search(rf"""['"]{re.escape(known[0])}['"]""", str(error)))
    by_class = (known for known in layers.values() if f"{known[1]}.call()" in str(error))
    return describe(layer or next(named, None) or next(by_class, None), line)
