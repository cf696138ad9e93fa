"""What the console shows of a scheme. It is stored with each version, so that no page loads or summarizes a scheme."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal, Self

import numpy as np

from floodfan.forecasting.scheme import FittedScheme
from floodfan.hydrology.basin_model import PARAMETERS
from floodfan.reports.document.permitted_use import assess_permitted_use
from floodfan.reports.overview import build_scheme_row
from floodfan.reports.summaries import scheme as summaries
from floodfan.reports.summaries.grading import build_grade_table
from floodfan.verification.grades import get_lowest_grade
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.station_forecasts import TextTable
from floodfan.workspace.store import Workspace

type TestOutcome = Literal["failed", "untested", "passed"]

_SCORE_NAMES = "nse", "crps_over_persistence", "coverage_90"
_OUTCOMES_BY_SEVERITY = "failed", "untested", "passed"


class VersionRating(Model):
    """For a river system, the worst of its stations'."""

    outcome: TestOutcome  # "failed" if the fit did not converge, or its holdout showed a weakness
    grade: str | None  # of GB/T 22482: A, B, C or "none", the lower of both periods'. None without unseen floods
    is_provisional: bool

    @property
    def is_qualified(self) -> bool:
        """Whether it can be published without a caution."""
        return self.outcome == "passed" and self.grade not in (None, "none")

    @classmethod
    def combine(cls, ratings: list[Self]) -> Self:
        grades = [rating.grade for rating in ratings if rating.grade]
        lowest_grade = get_lowest_grade(*grades) if grades else None
        return cls(
            outcome=min((rating.outcome for rating in ratings), key=_OUTCOMES_BY_SEVERITY.index),
            grade=lowest_grade if len(grades) == len(ratings) or lowest_grade == "none" else None,
            is_provisional=any(rating.is_provisional for rating in ratings),
        )


class Period(Model):
    first: datetime
    last: datetime


class ParameterEstimate(Model):
    value: float  # the median, or the given value
    q05: float | None  # None unless it was sampled
    q95: float | None


class StationSummary(Model):
    name: str
    rating: VersionRating
    headline: LocalizedText
    permitted_use: LocalizedText
    cautions: list[LocalizedText]
    area_km2: float
    step_h: float
    period: Period
    test_period: Period | None
    test_flood_count: int
    scores: dict[str, float | None]  # on the test period: the columns of a batch's summary.csv
    grades: TextTable | None
    parameters: dict[str, ParameterEstimate]


class VersionSummary(Model):
    rating: VersionRating
    stations: list[StationSummary]  # from upstream to downstream


def get_version_summary(workspace: Workspace, version_id: int) -> VersionSummary:
    row = workspace.fetch_one("SELECT content FROM version_summaries WHERE version_id = ?", version_id)
    return VersionSummary.model_validate_json(row[0])


def build_version_summary(schemes: Mapping[str, FittedScheme]) -> VersionSummary:
    stations = [_build_station_summary(name, scheme) for name, scheme in schemes.items()]
    return VersionSummary(rating=VersionRating.combine([station.rating for station in stations]), stations=stations)


def _build_station_summary(name: str, scheme: FittedScheme) -> StationSummary:
    record = scheme.record
    trial = scheme.trial
    row = build_scheme_row(scheme)
    use = assess_permitted_use(scheme)
    cautions = [*summaries.find_convergence_cautions(scheme), *summaries.find_scheme_weaknesses(scheme)]
    has_floods = trial is not None and not trial.floods.table.empty
    last_time = record.times[-1].to_pydatetime()
    return StationSummary(
        name=name,
        rating=_rate_scheme(scheme),
        headline=LocalizedText.render(summaries.describe_scheme_headline(scheme)),
        permitted_use=LocalizedText.render(use.conclusion),
        cautions=list(map(LocalizedText.render, dict.fromkeys([*cautions, *use.reservations]))),
        area_km2=record.area_km2,
        step_h=record.step_h,
        period=Period(first=record.times[0].to_pydatetime(), last=last_time),
        test_period=Period(first=record.times[trial.first_row].to_pydatetime(), last=last_time) if trial else None,
        test_flood_count=row["test_floods"],
        scores={name: float(row[name]) if np.isfinite(row[name]) else None for name in _SCORE_NAMES},
        grades=TextTable.render(build_grade_table(trial.floods)) if trial and has_floods else None,
        parameters=_estimate_parameters(scheme),
    )


def _rate_scheme(scheme: FittedScheme) -> VersionRating:
    trial = scheme.trial
    if not scheme.posterior.converged:
        return VersionRating(outcome="failed", grade=None, is_provisional=False)
    if trial is None or summaries.is_holdout_leaked(scheme, trial):
        return VersionRating(outcome="untested", grade=None, is_provisional=False)
    outcome: TestOutcome = "failed" if summaries.find_scheme_weaknesses(scheme) else "passed"
    if outcome == "passed" and (trial.is_outdated or trial.floods.may_be_tuned or scheme.forecaster.is_short):
        outcome = "untested"
    grades = trial.floods.grades
    if "test" not in grades.index or scheme.forecaster.is_short:
        return VersionRating(outcome=outcome, grade=None, is_provisional=False)
    is_provisional = bool(grades.provisional["test"])
    return VersionRating(outcome=outcome, grade=get_lowest_grade(*grades.grade), is_provisional=is_provisional)


def _estimate_parameters(scheme: FittedScheme) -> dict[str, ParameterEstimate]:
    posterior = scheme.posterior
    estimates = {name: ParameterEstimate(value=value, q05=None, q95=None) for name, value in posterior.fixed.items()}
    for name, draws in zip(posterior.names, posterior.pooled_draws.T, strict=True):
        q05, median, q95 = np.quantile(draws, [0.05, 0.5, 0.95]).tolist()
        estimates[name] = ParameterEstimate(value=median, q05=q05, q95=q95)
    return {name: estimates[name] for name in PARAMETERS if name in estimates}
