"""A forecast as an archive stored it, which needs no forecast model."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

_OUTLOOK_KEYS = "peak_m3s", "volume_m3", "rain_mm", "peak_time", "peak_level_m"


@dataclass(frozen=True, eq=False, repr=False)
class StoredForecast:
    """The results of one cycle, as they were issued."""

    number: int  # of the cycle
    model_version: int  # of the forecast model that issued it
    summary: dict[str, Any]  # the content of forecast.json; formats 1 and 2 stored only some of its keys
    table: pd.DataFrame  # a row for each lead
    level_table: pd.DataFrame | None  # like `table`, in m; None without a rating, and in format 1
    members: pd.DataFrame | None  # (valid time, member), in m³/s; None in formats 1 and 2

    def __repr__(self) -> str:
        return f"<Forecast {self.number} for {self.summary['basin']}, as stored at {self.issued}, rain {self.rain}>"

    @property
    def issued(self) -> pd.Timestamp:
        return pd.Timestamp(self.summary["issued"])

    @property
    def step_h(self) -> float:
        return self.summary["step_h"]

    @property
    def rain(self) -> str:
        return self.summary["rain"]

    @property
    def status(self) -> str:
        """Whether it was "ok", "doubtful" or "stale" when it was issued."""
        return self.summary["status"]

    def outlook(self) -> pd.DataFrame:
        """Return the 5, 50 and 95% quantiles of peak, volume, rain and peak time. One that was not stored is NaN."""
        table = pd.DataFrame({key: self.summary[key] for key in _OUTLOOK_KEYS if key in self.summary})
        return table.assign(peak_time=pd.to_datetime(table.peak_time))
