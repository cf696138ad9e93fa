"""One forecast by fitted rules, from recent observations and a typed request."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from floodfan.assimilation.level_screening import screen_levels
from floodfan.domain.forecast_options import DEFAULT_PERCENTS, RainOption, RainTotals
from floodfan.domain.observations import ScenarioTable
from floodfan.domain.staleness import compute_stale_h, find_last_finished_row
from floodfan.domain.suspect_values import (
    MIN_NAMED_PROBABILITY,
    REJECTION_PROBABILITY,
    Ruling,
    RulingAction,
    RulingOption,
    SuspectValue,
    build_suspect_table,
)
from floodfan.domain.timeline import LevelRecord
from floodfan.forecasting.request import expand_rain_totals
from floodfan.forecasting.rulings import resolve_rulings
from floodfan.level_rules.fitted_rules import FittedRules
from floodfan.level_rules.predictor import build_forecast_table
from floodfan.preprocessing.scenarios import resample_scenarios
from floodfan.utils.errors import InputError, warn_of_unused_input
from floodfan.utils.messages import Message

_SUSPECT_WINDOW = pd.Timedelta(days=30)  # the longest over which a feature reads the target


@dataclass(frozen=True, kw_only=True)
class RuleForecastRequest:
    """What a user requests of one forecast by rules. A time without a zone is on the record's clock."""

    at: pd.Timestamp | None = None  # the issue time; by default, the last row with a level
    now: pd.Timestamp | None = None  # the present; by default, the system clock's time
    rain: RainOption = "unknown"
    percents: tuple[float, ...] = DEFAULT_PERCENTS  # of the quantiles, ascending
    thresholds: tuple[float, ...] = ()  # in the target's unit
    rulings: tuple[RulingOption, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class RuleForecast:
    rules: FittedRules
    history: LevelRecord  # up to the issue time, without rejected values
    later_observations: LevelRecord  # the rows after the last accepted level, up to any requested issue time
    rain_assumption: str  # unknown, none, observed or scenario
    table: pd.DataFrame  # the row of forecast.csv
    members: np.ndarray  # equally likely levels, sorted
    rule_shares: pd.Series  # weights by rule number, descending; there are several only if a feature is missing
    feature_values: np.ndarray  # (feature,)
    thresholds: tuple[float, ...]
    stale_h: float  # the age of the last level at the time of the request if it was stale, and otherwise 0
    suspects: tuple[SuspectValue, ...]  # the recent values of the target that may be wrong, ascending in time
    rulings: tuple[Ruling, ...]
    alternative: RuleForecast | None = (
        None  # with the opposite decision on `latest_suspect`, unless it is a rejected fall
    )

    @property
    def latest_suspect(self) -> SuspectValue | None:
        """The last observation that is rejected or in doubt, unless the forecast starts from a later one."""
        named = [suspect for suspect in self.suspects if suspect.probability >= MIN_NAMED_PROBABILITY]
        return named[-1] if named and named[-1].time >= self.issued else None

    @property
    def suspect_values(self) -> pd.DataFrame:
        """A row for each recent value of the target that may be wrong, and for each ruling."""
        return build_suspect_table(self.suspects, self.rulings)

    @property
    def issued(self) -> pd.Timestamp:
        return self.history.times[-1]

    @property
    def probabilities(self) -> np.ndarray:
        """The probability of each class, the lowest class first."""
        return self.rules.config.compute_class_probabilities(self.members[None])[0]

    def chance_of_reaching(self, level: float) -> float:
        """Return the probability of `level` or more at the end of the lead time. It may be exceeded in between."""
        return float((self.members >= level).mean())


def issue_rule_forecast(rules: FittedRules, observations: LevelRecord, request: RuleForecastRequest) -> RuleForecast:
    """Forecast the target one lead time ahead. `observations` need only the rows since the rules' record ended."""
    forecast = _compute_forecast(rules, observations, request)
    suspect = forecast.latest_suspect
    if suspect is None:
        return forecast
    action: RulingAction = "accept" if suspect.probability > REJECTION_PROBABILITY else "reject"
    if action == "accept" and suspect.value < forecast.history.level[-1]:
        return forecast
    ruling = RulingOption(action, suspect.series, suspect.series, suspect.time, suspect.time)
    alternative = None
    with suppress(InputError):  # there may be no earlier level, or no observed rain for the other lead time
        alternative = _compute_forecast(rules, observations, replace(request, rulings=(*request.rulings, ruling)))
    return replace(forecast, alternative=alternative)


def _compute_forecast(rules: FittedRules, observations: LevelRecord, request: RuleForecastRequest) -> RuleForecast:
    if request.rain != "unknown" and rules.config.future_rain == "unknown":
        raise InputError(Message("level_rules.future_rain_not_used"))
    last_finished_row = find_last_finished_row(observations, len(observations) - 1, request.now)
    latest_time = observations.times[_find_issue_row(observations, request.at, last_finished_row)]
    recorded = observations.prepend_history(rules.record)
    latest_row = recorded.times.get_loc(latest_time)
    known = recorded if request.at is None else recorded.head(latest_row + 1)
    rulings = resolve_rulings(request.rulings, known)
    screened, suspects, _ = screen_levels(known, rules.record, rulings)
    suspects = tuple(suspect for suspect in suspects if suspect.time >= latest_time - _SUSPECT_WINDOW)
    row = _find_last_accepted_row(screened, recorded, latest_row)
    issued = recorded.times[row]
    later_observations = screened.select_rows(slice(row + 1, None))

    # Only rules that take the observed future rain read the rows after `known`.
    record = replace(recorded, series=pd.concat([screened.series, recorded.series[len(known) :]]))
    step_count = row + 1 + rules.config.lead_steps
    record = record.reindex_times(pd.date_range(record.times[0], periods=step_count, freq=record.step, unit="s"))
    future_times = record.times[row + 1 :]
    if request.rain != "observed":
        assumed_mm = pd.Series(_resolve_rain(request.rain, record, issued, len(future_times)), future_times)
        # Rain observed since the last level replaces the assumption. In an unfinished step, it is a lower bound.
        observed_mm = later_observations.series.rain_mm.reindex(future_times)
        is_unfinished = future_times > observations.times[max(last_finished_row, 0)]
        rain_mm = observed_mm.mask(is_unfinished, assumed_mm.clip(lower=observed_mm)).fillna(assumed_mm)
        record.series.loc[future_times, "rain_mm"] = rain_mm
    elif record.series.rain_mm[future_times].isna().any():
        raise InputError(Message("level_rules.observed_rain_incomplete", source=observations.name))

    predictor = rules.predictor
    feature_values = predictor.compute_feature_values(record, range(row, row + 1))
    fired_rules, members = predictor.predict_members(feature_values, record.level[[row]])
    return RuleForecast(
        rules=rules,
        history=record.head(row + 1),
        later_observations=later_observations,
        rain_assumption=request.rain if isinstance(request.rain, str) else "scenario",
        table=build_forecast_table(predictor, record, np.array([row]), feature_values, request.percents),
        members=members[0],
        rule_shares=pd.Series(fired_rules[0] + 1).value_counts(normalize=True),
        feature_values=feature_values[0],
        thresholds=request.thresholds,
        stale_h=compute_stale_h(record, row, at=request.at, now=request.now),
        suspects=suspects,
        rulings=rulings,
    )


def _find_last_accepted_row(screened: LevelRecord, recorded: LevelRecord, latest_row: int) -> int:
    accepted_rows = np.flatnonzero(~np.isnan(screened.level[: latest_row + 1]))
    if len(accepted_rows) == 0:
        time = recorded.get_label(latest_row)
        value = recorded.level[latest_row]
        raise InputError(Message("level_rules.every_level_rejected", column=recorded.target, value=value, time=time))
    return int(accepted_rows[-1])


def _find_issue_row(observations: LevelRecord, at: pd.Timestamp | None, last_finished_row: int) -> int:
    """Return the row at `at`, or else the last with a level. A row whose rain is only partial is not used."""
    row = len(observations) - 1 if at is None else observations.find_row(at)
    issue_row = _find_last_level_row(observations, row)
    if at is not None and issue_row != row:
        raise InputError(
            Message(
                "level_rules.no_level_at_issue",
                source=observations.name,
                column=observations.target,
                time=observations.get_label(row),
                last_time=observations.get_label(issue_row),
            )
        )
    series = observations.series
    has_partial_rain = "rain_mm" in series and series.rain_mm[last_finished_row + 1 :].notna().any()
    if issue_row <= last_finished_row or not has_partial_rain:
        return issue_row
    if last_finished_row < 0:
        raise InputError(Message("level_rules.only_unfinished_step", source=observations.name))
    return _find_last_level_row(observations, last_finished_row)


def _find_last_level_row(observations: LevelRecord, last_row: int) -> int:
    level_rows = np.flatnonzero(~np.isnan(observations.level[: last_row + 1]))
    if len(level_rows) == 0:
        raise InputError(
            Message(
                "level_rules.no_level_before_issue",
                source=observations.name,
                column=observations.target,
                time=observations.get_label(last_row),
            )
        )
    return int(level_rows[-1])


def _resolve_rain(rain: RainOption, record: LevelRecord, issued: pd.Timestamp, lead_steps: int) -> np.ndarray:
    """Return the assumed rain in mm of each step of the lead time, with NaN if it is unknown."""
    if isinstance(rain, RainTotals):
        if sum(rain.count_steps(record.step_h)) > lead_steps:
            raise InputError(Message("level_rules.rain_exceeds_lead_time", lead_h=lead_steps * record.step_h))
        return expand_rain_totals(rain, record.step_h, lead_steps)
    if isinstance(rain, ScenarioTable):
        scenarios = resample_scenarios(rain, record, issued, lead_steps)
        if scenarios.temp_c is not None:
            warn_of_unused_input(Message("level_rules.scenario_temperature_unused"))
        if len(scenarios.rain_mm) > 1:
            raise InputError(Message("level_rules.scenario_is_ensemble"))
        return scenarios.rain_mm[0]
    return np.full(lead_steps, 0.0 if rain == "none" else np.nan)
