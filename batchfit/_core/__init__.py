"""What users pass in and get back: options, results, reports and errors."""

import contextlib
import random

# Importing rich draws a random number, and this package loads on first use: after the user has set a seed.
with contextlib.ExitStack() as _after_import:
    _after_import.callback(random.setstate, random.getstate())
    import rich.console  # noqa: F401
