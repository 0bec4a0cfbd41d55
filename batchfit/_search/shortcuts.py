"""Where measured memory lets the search go straight to its answer, without running at the boundary."""

import math

from batchfit._core.options import Options
from batchfit._data.batches import LARGEST_BATCH
from batchfit._plan.space import Space
from batchfit._trial.forecast import SURVEY_SIZES, Forecast

#: A forecast is trusted up to this many times a size that has run, whatever it leaves unexplained.
_TRUSTED = 2


def towards_the_expected(low: int, forecast: Forecast, space: Space) -> int | None:
    """The second or third size, where the user's own or the quality size looks as if it fits. The third is that size.

    Two sizes cannot show a parabola, or growth that fixed memory hides, so that size may fail. It is not tried so early
    where a failure would be fatal.
    """
    top = space.at_most(space.maximum) or 0
    if low >= top or not (top == space.user_size or space.capped_by == "quality"):
        return None
    if forecast.evidence == 1:
        # The larger the second size, the further it vouches for.
        sure_to_fit = int(low * math.sqrt(max(1.0, forecast.headroom)))
        return sure_to_fit // 2 if top > sure_to_fit > 4 * low else None
    is_in_sight = top <= min(forecast.limit, forecast.safe_as_a_parabola)
    return top if forecast.evidence == SURVEY_SIZES - 1 and is_in_sight else None


def just_under(limit: int, tolerance: float) -> int:
    return math.ceil(limit * (1 - tolerance / 2))


def with_margin(forecast: Forecast, options: Options) -> float:
    """The largest size that is predicted to leave the margin free."""
    return min(just_under(forecast.limit, options.tolerance) * (1 - options.margin), forecast.roomy)


def may_be_foreseen(forecast: Forecast, options: Options) -> bool:
    """Whether a forecast may replace a search. Without a margin or a tolerance, the boundary was asked for."""
    wants_the_boundary = options.mode != "auto" or not (options.margin and options.tolerance)
    return not wants_the_boundary and forecast.evidence > 1 and forecast.limit < LARGEST_BATCH


def is_supported(low: int, forecast: Forecast, options: Options) -> bool:
    """Whether the sizes up to `low` vouch for the answer, whatever the memory that they leave unexplained does."""
    return with_margin(forecast, options) <= max(forecast.reach, _TRUSTED * low)


def is_off_target(size: int, forecast: Forecast, space: Space, options: Options, outlives_errors: bool) -> bool:
    """Whether a foreseen answer, now that it has been measured, has too little margin or leaves too much unused."""
    # Where an error costs only a second try of its batch, half of the margin is not worth another full-size trial.
    least_margin = options.margin / 2 if outlives_errors else options.margin
    most = min(forecast.brim * (1 - least_margin), forecast.roomy * (1 + options.tolerance))
    least = with_margin(forecast, options) / (1 + max(options.tolerance, forecast.blur))
    return size > max(most, 2) or size < (space.at_most(least) or 0)
