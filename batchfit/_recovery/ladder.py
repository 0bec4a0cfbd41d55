"""The order of the ways: each is tried when the one before it does not fit."""

import dataclasses
import math

from batchfit._recovery.parts import Part, Uncut
from batchfit._recovery.way import ACCEPTING_PARTS, NO_ROW_FITS, Evidence, Way
from batchfit._recovery.work import Work


def evidence_for(batch: Part, rows: int, work: Work) -> Evidence:
    """What is known of whether parts of that many rows add up."""
    return Evidence(batch.reason) if isinstance(batch, Uncut) else work.evidence(batch, rows)


def _halving(failed: Part, batch: Part, work: Work) -> Evidence | None:
    """None if `failed` must not be halved."""
    if failed.rows < 2:
        return None
    evidence = evidence_for(batch, math.ceil(failed.rows / 2), work)
    return None if evidence.refusal or failed.rows // 2 < evidence.least_rows else evidence


def is_last(way: Way, failed: Part, batch: Part, work: Work) -> bool:
    """It runs nothing, so it can be asked while the error still holds its memory."""
    return not (way.spares(failed) or (work.can_recompute and way.share)) and not _halving(failed, batch, work)


def next_way(way: Way, failed: Part, batch: Part, work: Work, ratio: float = 0.5) -> Way:
    """`failed` is `batch` or a part of it. Recomputing aims at `ratio` times the activations that `way` kept."""
    if way.spares(failed):
        return dataclasses.replace(way, kept=way.kept / 2)
    evidence = _halving(failed, batch, work)
    if evidence and not evidence.rules_out(way):
        return dataclasses.replace(way, weight=max(half.weight for half in failed.split(2)))
    while way.share:
        share = way.share * ratio
        recomputed, kept = work.modules_to_recompute(failed, share)
        weight = min(way.weight, failed.weight) if failed.places else way.weight
        way = dataclasses.replace(way, weight=weight, kept=min(kept, 0.99) if recomputed else way.kept)
        recomputed = recomputed or way.recomputed  # the survey may have had no room
        is_new = recomputed != way.recomputed
        way = dataclasses.replace(way, recomputed=recomputed, share=0 if kept > share else share)
        if is_new:
            return way
    return next_way(way, failed, batch, work) if evidence else way


def on_recomputing(way: Way, work: Work) -> str:
    if not work.can_recompute:
        return ""
    if way.recomputed:
        return f" Recomputing {way.modules_in_words} does not save enough."
    if work.survey_failure:
        return f" Nothing could be recomputed: the step failed while its modules were measured ({work.survey_failure})."
    return " There is no module that it would help to recompute."


def why_none_fits(way: Way, failed: Part, batch: Part, work: Work) -> str | None:
    """Explains why the last way failed. None if that was a single row, which no cut could have helped."""
    if failed.rows == 1 and not isinstance(batch, Uncut):
        return None
    recomputing = on_recomputing(way, work)
    if isinstance(batch, Uncut):
        return f"batchfit cannot split this batch, since {batch.reason}.{recomputing} Pass split_batch=."
    if (evidence := work.evidence(batch, failed.rows)) is NO_ROW_FITS:
        return None
    smaller = f"Parts of fewer than {evidence.least_rows} rows" if evidence.drawback else "Parts"
    advice = ACCEPTING_PARTS if work.makes_one_update else "Use a smaller batch."
    return (
        f"batchfit has no exact way to make this batch of {batch.rows:,} rows fit. {smaller} would make another "
        f"update, since {evidence.refusal or evidence.drawback}.{recomputing} {advice}"
    )
