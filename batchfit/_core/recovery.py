"""The record of an error that a run survived."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Recovery:
    """A batch that ran out of memory, and was run in another way.

    Attributes:
        step: How many batches came before it: in the fit, or in the call that evaluates or predicts.
        rows: The rows of the batch.
        parts: How many parts it took.
        stage: "training", or for inference "validation", "test" or "prediction".
        way: "parts", or "recomputed" if modules were recomputed, with or without parts.
    """

    __module__ = "batchfit"

    step: int
    rows: int
    parts: int
    stage: str = "training"
    way: str = "parts"
