"""Lightning, in either of its namespaces."""

from batchfit._trainers.lightning import base  # noqa: F401 - first, so that a missing Lightning is named before torch
