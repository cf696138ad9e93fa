"""The check of a record."""

from __future__ import annotations  # so that inspect.signature does not evaluate SystemCheck

from pathlib import Path
from typing import TYPE_CHECKING

from floodfan.api.display import NotebookDisplay
from floodfan.calibration.data_requirements import CheckedRecord, check_record
from floodfan.io.records import read_record
from floodfan.io.river_system import is_system_config
from floodfan.io.tables.parsing import TableSource
from floodfan.reports.summaries.scheme import summarize_check
from floodfan.reports.summaries.verdict import Verdict
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

if TYPE_CHECKING:
    from floodfan.api.systems import SystemCheck


class Check(CheckedRecord, NotebookDisplay):
    """What was read, assumed and repaired.

    Attributes:
        basin: The record as it was read.
        columns, weights: How each column was interpreted, and the weight of each rain gauge.
        runoff_ratio: Runoff divided by rain. An implausible value suggests a wrong area or unit.
        refusal: Why `fit` would refuse the record, if it would.
        faults, notes: The suspected faults, and what was assumed or repaired.
    """

    @property
    def verdict(self) -> Verdict:
        return summarize_check(self)

    def export(self, path: str | Path) -> None:
        """Write the clean table as CSV."""
        from floodfan.reports.export import export_clean_table  # it imports the forecaster

        export_clean_table(self, Path(path))

    def save(self, folder: str | Path) -> None:
        """Write check.json, gaps.csv, tables.xlsx and report.html."""
        from floodfan.reports.export import save_check  # it imports the forecaster

        save_check(self, Path(folder))


def check(data: TableSource, *, area_km2: float | None = None, name: str | None = None) -> Check | SystemCheck:
    """Read `data` as every command does, and run a fit's checks on it, or on each station of a system.toml."""
    if isinstance(data, str | Path) and is_system_config(data):
        from floodfan.api.systems import check_system  # it imports the forecaster, which is slow

        if area_km2 is not None or name is not None:
            raise InputError(Message("systems.option_not_for_system", option="area" if name is None else "name"))
        return check_system(Path(data))
    return Check(**vars(check_record(read_record(data, area_km2=area_km2, name=name))))
