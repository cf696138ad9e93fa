"""A reservoir's curve, levels and seasons from SL 323's ST_ZVARL_B, ST_RSVRFCCH_B and ST_RSVRFSR_B.

An unknown value is often entered as 0 or as a negative code. A value that is invalid is left out with a note, since
the inflow forecast does not depend on it.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.reservoir import CALENDAR_DAYS, ReservoirConfig
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import validate_model

STORAGE_UNIT_M3 = 1e6
LEVEL_COLUMNS = {"dead": "DDZ", "design": "DSFLZ", "check": "CKFLZ", "crest": "DAMEL"}
STORAGE_COLUMNS = {"dead": "DDCP", "check": "TTCP"}
_MONTH_DAY = re.compile(r"(\d\d?)[-/]?(\d\d)(?:\.0)?")

type _Settings = dict[str, Any]  # keys and values as in reservoir.toml


def build_reservoir(
    name: str, points: pd.DataFrame, features: pd.Series, seasons: pd.DataFrame, notes: list[Message]
) -> ReservoirConfig | None:
    """Return the reservoir that the tables describe, or None if they have nothing usable.

    Args:
        points: the rows of ST_ZVARL_B, with MSTM as a time, RZ and W.
        features: the columns of ST_RSVRFCCH_B in `LEVEL_COLUMNS` and `STORAGE_COLUMNS`, with NORMZ and ACTZ.
        seasons: the rows of ST_RSVRFSR_B, with BGMD, EDMD, FSLTDZ, FSLTDW and ACTYR.
    """
    settings: _Settings = {"name": name}

    def add_setting(key: str, value: Any, origin: str) -> None:
        try:
            validate_model(ReservoirConfig, settings | {key: value}, origin)
            settings[key] = value
        except InputError as error:
            notes.append(Message("pool.database_value_unused", cause=error.message))

    if curve := _select_survey(points, notes):
        add_setting("curve", curve, "ST_ZVARL_B")
    has_curve = "curve" in settings
    features = features[features > 0]
    if has_curve:
        columns = LEVEL_COLUMNS | _select_normal_column(features, notes)
    else:  # a level cannot be compared with a storage
        columns = STORAGE_COLUMNS
        features = features * STORAGE_UNIT_M3
    key = "levels_m" if has_curve else "storages_m3"
    for limit, column in columns.items():
        if column in features:
            add_setting(key, settings.get(key, {}) | {limit: float(features[column])}, f"ST_RSVRFCCH_B.{column}")
    for season in _list_seasons(seasons, has_curve, notes):
        add_setting("seasons", [*settings.get("seasons", []), season], "ST_RSVRFSR_B")
    return ReservoirConfig.model_validate(settings) if len(settings) > 1 else None


def _select_survey(points: pd.DataFrame, notes: list[Message]) -> _Settings | None:
    """Return the curve of the latest survey that has storages. One with only surface areas cannot serve."""
    surveys = [
        rows for _, rows in points.sort_values("MSTM", na_position="first").groupby("MSTM", dropna=False, sort=False)
    ]
    for age, rows in enumerate(reversed(surveys)):
        known = rows.loc[rows.RZ.notna() & (rows.W >= 0), ["RZ", "W"]].drop_duplicates().sort_values("RZ")
        known = known[(known.W > 0) | (known.W.cummax() == 0)]  # a 0 above the bottom is an empty cell
        if known.W.nunique() > 1:
            if age:
                notes.append(Message("pool.earlier_survey_used", year=surveys[-1].MSTM.iloc[0].year))
            return {"level_m": known.RZ.tolist(), "storage_m3": (known.W * STORAGE_UNIT_M3).round(3).tolist()}
    return None


def _select_normal_column(features: pd.Series, notes: list[Message]) -> dict[str, str]:
    """ACTZ is the normal pool. NORMZ is that in some databases, and the flood-control high level in others."""
    if "ACTZ" in features or "NORMZ" not in features:
        return {"normal": "ACTZ"}
    notes.append(Message("pool.normal_level_assumed", level_m=float(features.NORMZ)))
    return {"normal": "NORMZ"}


def _list_seasons(rows: pd.DataFrame, has_curve: bool, notes: list[Message]) -> Iterator[_Settings]:
    """A season ends before the next starts. Without EDMD it lasts until then, or else to the end of the year."""
    if rows.ACTYR.notna().any():
        rows = rows[rows.ACTYR.max() == rows.ACTYR]
    rows = rows.assign(first=rows.BGMD.map(_parse_calendar_day), last=rows.EDMD.map(_parse_calendar_day))
    for text in rows.BGMD[rows["first"].isna()]:
        notes.append(Message("pool.season_start_invalid", text=str(text)))
    rows = rows.dropna(subset="first").sort_values(["first", "FSLTDZ", "FSLTDW"]).drop_duplicates("first")
    day_count = len(CALENDAR_DAYS)
    for row, next_first in zip(rows.itertuples(), np.roll(rows["first"], -1), strict=True):
        max_length = (next_first - row.first - 1) % day_count
        last = day_count - 1 if np.isnan(row.last) else row.last
        last = (row.first + min((last - row.first) % day_count, max_length)) % day_count
        dates = {"start": f"{CALENDAR_DAYS[int(row.first)]:%m-%d}", "end": f"{CALENDAR_DAYS[int(last)]:%m-%d}"}
        if has_curve and row.FSLTDZ > 0:
            yield dates | {"flood_limit_m": float(row.FSLTDZ)}
        elif row.FSLTDW > 0:
            yield dates | {"flood_limit_m3": float(row.FSLTDW * STORAGE_UNIT_M3)}


def _parse_calendar_day(cell: object) -> float:
    """Return the index in `CALENDAR_DAYS` of a cell such as 0601 or 601, or NaN. 0931 is the end of September."""
    match = _MONTH_DAY.fullmatch(str(cell).strip())
    if not match or not (1 <= int(match[1]) <= 12 and 1 <= int(match[2]) <= 31):
        return np.nan
    month_days = np.flatnonzero(CALENDAR_DAYS.month == int(match[1]))
    return float(month_days[min(int(match[2]), len(month_days)) - 1])
