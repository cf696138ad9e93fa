"""Whether a record has a holdout, and the row at which that starts."""

import math
from collections.abc import Sequence

import numpy as np

from floodfan.calibration.data_requirements import build_scored_mask, count_days, count_segments, is_short_record
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import Settings
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_MIN_HOLDOUT_DAYS = 30
_MIN_SHORT_HOLDOUT_DAYS = 60
_MIN_HOLDOUT_RECORD_FLOOD_COUNT = 4


def can_hold_out(basin: Basin, floods: Sequence[Flood], settings: Settings) -> bool:
    """Return whether the record has enough flow that a part of it makes a test. `settings` are resolved."""
    if not is_short_record(basin, settings):
        return True
    scored_mask = build_scored_mask(basin, settings)
    if basin.is_segmented:
        return min(len(floods), count_segments(basin, scored_mask)) >= _MIN_HOLDOUT_RECORD_FLOOD_COUNT
    return count_days(basin, scored_mask) * settings.held_back_share >= _MIN_SHORT_HOLDOUT_DAYS


def find_first_holdout_row(basin: Basin, floods: Sequence[Flood], settings: Settings) -> int:
    """Return the row at which the holdout starts, which splits no flood.

    The holdout is a fraction of the `floods` if the fit or the record is per flood, and else of the usable steps.
    """
    usable_mask = ~np.isnan(basin.flow_m3s) & ~basin.gap_affected_mask
    usable_rows = np.flatnonzero(usable_mask)
    if settings.is_per_flood and len(floods) < 2:
        raise InputError(Message("forecasting.too_few_floods", name=basin.name, flood_count=len(floods)))
    if settings.is_per_flood or (basin.is_segmented and basin.events and len(floods) > 1):
        holdout_flood_count = math.ceil(round(len(floods) * settings.held_back_share, 6))
        row = floods[-holdout_flood_count].first_row
    else:
        row = int(usable_rows[int(len(usable_rows) * (1 - settings.held_back_share))])
        row = next((flood.first_row for flood in floods if flood.first_row < row < flood.end_row), row)
    day_count = count_days(basin, usable_mask & (np.arange(len(basin)) >= row))
    if not basin.is_segmented and day_count < _MIN_HOLDOUT_DAYS:
        raise InputError(Message("forecasting.holdout_too_short", day_count=day_count, min_days=_MIN_HOLDOUT_DAYS))
    return row
