"""The assumptions of a what-if. They are numbers and keywords, so that none can name a file."""

from dataclasses import replace
from typing import Annotated, Literal

import pandas as pd
from pydantic import Field

from floodfan.domain.forecast_options import FlowPeriod, ForecastOptions, InflowPlan, RainPeriod, RainTotals
from floodfan.io.release_limits import build_release_reader
from floodfan.reports.formatting import describe_list
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text
from floodfan.workspace.models import Model, Name

_MAX_PERIOD_COUNT = 24
_MAX_PLAN_COUNT = 100

DurationH = Annotated[float, Field(gt=0, le=720)]
FlowM3s = Annotated[float, Field(ge=0, le=1e6)]


class RainTotal(Model):
    total_mm: float = Field(ge=0, le=5000)
    duration_h: DurationH


class FlowStep(Model):
    flow_m3s: FlowM3s
    duration_h: DurationH


class FlowSchedule(Model):
    """Consecutive `steps` from the issue time, and then `final_m3s`."""

    steps: list[FlowStep] = Field(default=[], max_length=_MAX_PERIOD_COUNT)
    final_m3s: FlowM3s

    def to_plan(self, inflow_name: str = "") -> InflowPlan:
        texts = [*(f"{step.flow_m3s:g}/{step.duration_h:g}h" for step in self.steps), f"{self.final_m3s:g}"]
        periods = tuple(FlowPeriod(step.flow_m3s, pd.Timedelta(hours=step.duration_h)) for step in self.steps)
        return InflowPlan(",".join(texts), normalize_text(inflow_name), periods, self.final_m3s)

    def describe(self) -> Message:
        steps = [Message("workspace.flow_step", flow_m3s=step.flow_m3s, hours=step.duration_h) for step in self.steps]
        final = Message("reports.exact_flow", flow_m3s=self.final_m3s)
        return Message("workspace.flow_schedule", steps=steps, final=final) if steps else final


class ReleaseChoice(Model):
    station: Name
    release: Literal["rules", "free", "recommended"] | FlowSchedule


class InflowChoice(Model):
    """A planned inflow from outside the basin."""

    station: Name
    inflow: str = Field(default="", max_length=60)  # may be empty if the station has one
    schedule: FlowSchedule


class Scenario(Model):
    """By default, rain is unknown, the soil is as simulated, and reservoirs follow their rules."""

    rain: Literal["unknown", "none"] | Annotated[list[RainTotal], Field(min_length=1, max_length=_MAX_PERIOD_COUNT)] = (
        "unknown"
    )
    rain_station: Name | None = None  # limits `rain` to its local area; elsewhere it stays unknown
    wetness_percent: float | None = Field(default=None, ge=2, le=100)  # from 2, since less may be meant as a fraction
    releases: list[ReleaseChoice] = Field(default=[], max_length=_MAX_PLAN_COUNT)
    inflows: list[InflowChoice] = Field(default=[], max_length=_MAX_PLAN_COUNT)

    def validate_stations(self, names: list[str]) -> None:
        """Raise InputError if it names a station that is not among `names`, or gives one plan twice."""
        release_names = [choice.station for choice in self.releases]
        inflow_keys = [(choice.station, choice.inflow) for choice in self.inflows]
        for name in filter(None, [self.rain_station, *release_names, *(station for station, _ in inflow_keys)]):
            if name not in names:
                raise InputError(Message("systems.station_unknown", name=name, names=names[:20]))
        if len(set(release_names)) < len(release_names) or len(set(inflow_keys)) < len(inflow_keys):
            raise InputError(Message("workspace.plan_repeated"))

    def apply(self, options: ForecastOptions, station: str) -> ForecastOptions:
        """Return `options` with the assumptions for `station`."""
        releases = [choice.release for choice in self.releases if choice.station == station]
        return replace(
            options,
            rains=(self._build_rain() if self.rain_station in (None, station) else "unknown",),
            relative_soil_moisture=None if self.wetness_percent is None else self.wetness_percent / 100,
            inflow_plans=tuple(
                choice.schedule.to_plan(choice.inflow) for choice in self.inflows if choice.station == station
            ),
            read_releases=build_release_reader(
                [release if isinstance(release, str) else release.to_plan() for release in releases]
            ),
        )

    def describe(self) -> Message:
        if isinstance(self.rain, str):
            rain = Message(f"workspace.rain_{self.rain}")
        else:
            totals = [
                Message("workspace.rain_total", rain_mm=part.total_mm, hours=part.duration_h) for part in self.rain
            ]
            rain = Message("workspace.rain_totals", totals=totals)
        if self.rain_station and self.rain != "unknown":
            rain = Message("workspace.local_rain", rain=rain, station=self.rain_station)
        parts = [rain]
        if self.wetness_percent is not None:
            parts.append(Message("workspace.wetness", percent=self.wetness_percent))
        for choice in self.releases:
            release = choice.release
            plan = Message(f"workspace.release_{release}") if isinstance(release, str) else release.describe()
            parts.append(Message("workspace.station_release", station=choice.station, plan=plan))
        parts += [
            Message("workspace.planned_inflow", name=choice.inflow or choice.station, plan=choice.schedule.describe())
            for choice in self.inflows
        ]
        return describe_list(parts, len(parts), are_clauses=True)

    def _build_rain(self) -> Literal["unknown", "none"] | RainTotals:
        if isinstance(self.rain, str):
            return self.rain
        label = ",".join(f"{part.total_mm:g}mm/{part.duration_h:g}h" for part in self.rain)
        return RainTotals(
            label, tuple(RainPeriod(part.total_mm, pd.Timedelta(hours=part.duration_h)) for part in self.rain)
        )
