"""Readable rules for a level or a flow."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from floodfan.api.arguments import parse_list, validate_standalone
from floodfan.api.display import NotebookDisplay
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import DEFAULT_PERCENTS
from floodfan.domain.timeline import count_steps
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.io.records import read_level_record, read_recent_level_record
from floodfan.io.settings import validate_not_system_directory
from floodfan.io.tables.parsing import TableSource
from floodfan.io.what_if import RulingSource, parse_percents, parse_rain_option, parse_rulings
from floodfan.level_rules.config import DEFAULT_MAX_READABLE_RULE_COUNT, DEFAULT_MAX_TREE_RULE_COUNT, RuleConfig
from floodfan.level_rules.fitted_rules import FittedRules
from floodfan.level_rules.forecast import RuleForecast, RuleForecastRequest, issue_rule_forecast
from floodfan.reports.level_rules.export import build_rules_table, save_rule_forecast, save_rules
from floodfan.reports.level_rules.sentences import RuleFormatter
from floodfan.reports.level_rules.summaries import summarize_rule_forecast, summarize_rules
from floodfan.reports.summaries.verdict import Verdict
from floodfan.storage.migration import read_scheme
from floodfan.storage.rules import read_rules
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress
from floodfan.utils.time_parsing import Duration, Time, parse_optional_time, parse_time_or_date


class LevelForecast(RuleForecast, NotebookDisplay):
    """The level one lead ahead: see `probabilities`, `members`, `rule_shares`, `suspect_values` and `table`."""

    def __repr__(self) -> str:
        return f"<{self.verdict.headline}>"

    @property
    def verdict(self) -> Verdict:
        return summarize_rule_forecast(self)

    def save(self, folder: str | Path) -> None:
        """Write forecast.csv, members.csv, forecast.json, tables.xlsx and report.html."""
        save_rule_forecast(self, Path(folder))


class LevelRules(FittedRules, NotebookDisplay):
    """Rules that print as sentences. See also `table`, `validation` and `candidates`."""

    def __repr__(self) -> str:
        return "\n".join(
            f"{number}. {sentence}" for number, sentence in enumerate(RuleFormatter(self).format_sentences(), 1)
        )

    @property
    def table(self) -> pd.DataFrame:
        """A row for each rule: its sentence in both languages, its size, its support and its hit rates."""
        return build_rules_table(self)

    @property
    def verdict(self) -> Verdict:
        return summarize_rules(self)

    def save(self, folder: str | Path) -> None:
        """Write the rules, with report.html, rules.csv, hindcast.csv and their other tables."""
        save_rules(self, Path(folder))

    def forecast(
        self,
        data: TableSource,
        *,
        at: Time | None = None,
        horizon: Duration | None = None,
        rain: TableSource = "unknown",
        quantiles: Sequence[float] | str = DEFAULT_PERCENTS,
        thresholds: Sequence[float] | None = None,
        accept: RulingSource | Sequence[RulingSource] = (),
        reject: RulingSource | Sequence[RulingSource] = (),
        now: Time | None = None,
    ) -> LevelForecast:
        """Issue a forecast `at` a row of `data`, by default the last that has a level.

        Rules fitted with observed rain take `rain`: "none", "observed", a total like "80mm/2d" or a table.
        `accept` and `reject` overrule quality control, as in "level@2020-07-01".
        """
        if horizon is not None and count_steps(horizon, self.record.step_h) != self.config.lead_steps:
            raise InputError(Message("level_rules.horizon_differs", lead_h=self.lead_h))
        observations = read_recent_level_record(data, self.record)
        request = RuleForecastRequest(
            at=parse_optional_time(at),
            now=parse_optional_time(now),
            rain=parse_rain_option(rain, observations.config),
            percents=tuple(parse_percents(parse_list(quantiles))),
            thresholds=() if thresholds is None else _parse_numbers(parse_list(thresholds), "thresholds"),
            rulings=(*parse_rulings("accept", accept), *parse_rulings("reject", reject)),
        )
        return LevelForecast(**vars(issue_rule_forecast(self, observations, request)))


def rules(
    data: TableSource | BasinConfig,
    *,
    lead: Duration,
    classes: Sequence[float] | str,
    names: Sequence[str] | str | None = None,
    until: Time | None = None,
    target: str | None = None,
    tree: str | None = None,
    criterion: str = "gain_ratio",
    max_rules: int | None = None,
    rain: str = "unknown",
    scheme: FittedScheme | str | Path | None = None,
    earlier: FittedRules | str | Path | None = None,
    language: str | None = None,
    name: str | None = None,
    progress: TextProgress = ignore_progress,
) -> LevelRules:
    """Fit rules on `data` up to `until`, and validate them on what is later. `classes` are the limits between them.

    `tree` is by default "readable": at most 12 rules, each with at most 3 conditions and 2 terms, in round numbers.
    With another `criterion`, it is "best". Every other kind has at most 20 rules by default. With `earlier` rules, the
    verdict says what has changed.
    """
    from floodfan.level_rules.pipeline import fit_rules

    record = read_level_record(data, target=target, name=name)
    class_names = () if names is None else tuple(str(class_name).strip() for class_name in parse_list(names))
    has_chinese_names = any("一" <= character <= "鿿" for character in "".join(class_names))
    criterion = str(criterion).lower()
    tree = str(tree or ("readable" if criterion == "gain_ratio" else "best")).lower()
    if max_rules is None:
        max_rules = DEFAULT_MAX_READABLE_RULE_COUNT if tree == "readable" else DEFAULT_MAX_TREE_RULE_COUNT
    config = RuleConfig(
        lead_steps=count_steps(lead, record.step_h),
        class_limits=_parse_numbers(parse_list(classes), "classes"),
        class_names=class_names,
        future_rain=str(rain).lower(),
        tree=tree,
        max_rules=max_rules,
        criterion=criterion,
        language=str(language or ("zh" if has_chinese_names else "en")).lower(),
    )
    if tree in ("readable", "model") and criterion != "gain_ratio":
        raise InputError(Message("level_rules.criterion_unused", criterion=criterion, tree=tree))
    fitted_rules = fit_rules(
        record,
        config,
        until=None if until is None else parse_time_or_date(until),
        scheme=None if scheme is None else _load_standalone_scheme(scheme, progress),
        earlier=read_rules(Path(earlier), render_progress(progress)) if isinstance(earlier, str | Path) else earlier,
        progress=render_progress(progress),
    )
    return LevelRules(**vars(fitted_rules))


def _load_standalone_scheme(source: FittedScheme | str | Path, progress: TextProgress) -> FittedScheme:
    """The rules' record has no system inflow, so a scheme that needs one would run without it."""
    if isinstance(source, str | Path):
        validate_not_system_directory(Path(source))
        source = read_scheme(Path(source), progress=render_progress(progress))
    if isinstance(source, FittedSystem):
        raise InputError(Message("exchange.basin_scheme_required", type_name=type(source).__name__))
    validate_standalone(source.record)
    return source


def _parse_numbers(values: Sequence[float | str], name: str) -> tuple[float, ...]:
    """Return the `values` of the argument called `name` as finite numbers."""
    numbers = pd.to_numeric(pd.Series(list(values), dtype=object), errors="coerce").astype(float)
    if not np.isfinite(numbers).all():
        raise InputError(Message("level_rules.numbers_invalid", name=name, values=",".join(map(str, values))))
    return tuple(numbers.tolist())
