"""The pages and files that rules and their forecasts are saved as."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from floodfan import __version__
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION
from floodfan.level_rules.fitted_rules import FittedRules
from floodfan.level_rules.forecast import RuleForecast
from floodfan.reports.export import FORECAST_DIRECTORY, convert_to_records
from floodfan.reports.formatting import get_basin_name
from floodfan.reports.level_rules.colors import get_class_colors
from floodfan.reports.level_rules.sentences import RuleFormatter, build_outline, describe_form
from floodfan.reports.level_rules.summaries import assess_rule_forecast, summarize_rule_forecast, summarize_rules
from floodfan.reports.summaries.verdict import MIN_COVERAGE_90, ForecastStatus
from floodfan.reports.tables import write_csv, write_tables, write_workbook
from floodfan.storage.container import write_json
from floodfan.storage.migration import back_up_older_format
from floodfan.storage.rules import EMBEDDED_SCHEME_CONTAINER, RULES_CONTAINER, write_rules
from floodfan.utils.atomic_write import DirectoryKind
from floodfan.utils.messages import Message

_TABLE_NAMES = "rules", "scores", "confusion", "candidates"
RULES_DIRECTORY = DirectoryKind(
    Message("level_rules.directory_kind"),
    (
        *RULES_CONTAINER.file_names,
        *EMBEDDED_SCHEME_CONTAINER.file_names,
        *(f"{name}.csv" for name in _TABLE_NAMES),
        "hindcast.csv",
        "tables.xlsx",
        "report.html",
    ),
    b'"floodfan"',
)


def build_rules_table(fitted: FittedRules) -> pd.DataFrame:
    """Return the rows of rules.csv: each rule's sentence in English and in Chinese, its support, size and hit rates."""
    formatter = RuleFormatter(fitted)
    rules = fitted.predictor.rules
    sentences = [formatter.describe_rule(rule, with_support=rules.form != "readable") for rule in range(len(rules))]
    table = fitted.rule_support.assign(condition_count=rules.condition_counts, term_count=rules.term_counts)
    table = table.join(formatter.hit_rates)
    table.insert(1, "english", [sentence.render("en") for sentence in sentences])
    table.insert(2, "chinese", [sentence.render("zh") for sentence in sentences])
    return table


def save_rules(fitted: FittedRules, output_directory: Path) -> None:
    """Write the files of `RULES_DIRECTORY`, atomically."""
    validation = fitted.validation
    step_h = fitted.record.step_h
    tables = build_rules_table(fitted), validation.scores, validation.confusion, fitted.candidates
    if fitted.scheme_model_version not in (None, FORECAST_MODEL_VERSION):
        back_up_older_format(output_directory, RULES_DIRECTORY, RULES_CONTAINER)
    with RULES_DIRECTORY.write_atomically(output_directory) as directory:
        write_rules(fitted, directory)
        write_tables(dict(zip(_TABLE_NAMES, tables, strict=True)), directory, step_h)
        write_csv(validation.hindcast, directory / "hindcast.csv", step_h)
        (directory / "report.html").write_text(render_rules_page(fitted), encoding="utf-8")


def save_rule_forecast(forecast: RuleForecast, output_directory: Path) -> None:
    """Write forecast.json, forecast.csv, members.csv, tables.xlsx, report.html and any suspect_values.csv."""
    step_h = forecast.history.step_h
    status = assess_rule_forecast(forecast)
    members = pd.DataFrame([forecast.members], pd.Index(forecast.table.valid)).add_prefix("member_")
    with FORECAST_DIRECTORY.write_atomically(output_directory) as directory:
        write_json(_build_forecast_summary(forecast, status), directory / "forecast.json")
        write_csv(forecast.table, directory / "forecast.csv", step_h)
        tables = {"forecast": forecast.table}
        if forecast.suspects or forecast.rulings:
            tables["suspect_values"] = forecast.suspect_values
            write_csv(tables["suspect_values"], directory / "suspect_values.csv", step_h)
        write_workbook(tables, directory / "tables.xlsx", status)
        write_csv(members.reset_index(), directory / "members.csv", step_h)
        (directory / "report.html").write_text(render_rule_forecast_page(forecast), encoding="utf-8")


def _build_forecast_summary(forecast: RuleForecast, status: ForecastStatus) -> dict[str, Any]:
    """Return the content of forecast.json. Programs read the names of classes and features, so they are in English."""
    fitted = forecast.rules
    formatter = RuleFormatter(fitted)
    row = forecast.table.iloc[0]
    out_of_range_indices = np.flatnonzero(fitted.predictor.build_out_of_range_mask(forecast.feature_values[None]))
    return {
        "floodfan": __version__,
        "basin": get_basin_name(fitted.record, forecast.history),
        "target": fitted.record.target,
        "issued": row.issued.isoformat(),
        "valid": row.valid.isoformat(),
        **status.to_dict(),
        "rain": forecast.rain_assumption,
        "stale_h": forecast.stale_h,
        "mean": row["mean"],
        "median": np.median(forecast.members),
        "classes": [
            {"class": formatter.describe_class(index).render("en"), "chance": probability}
            for index, probability in enumerate(forecast.probabilities)
        ],
        "chances": [
            {"at_or_above": threshold, "chance": forecast.chance_of_reaching(threshold)}
            for threshold in forecast.thresholds
        ],
        "rules": [{"rule": rule_number, "share": weight} for rule_number, weight in forecast.rule_shares.items()],
        "beyond_range": [formatter.describe_feature(index).render("en") for index in out_of_range_indices.tolist()],
        "suspect_values": convert_to_records(forecast.suspect_values),
        "verdict": summarize_rule_forecast(forecast).to_dict(),
    }


def render_rules_page(fitted: FittedRules) -> str:
    """Return the HTML report of `fitted`."""
    from floodfan.reports.pages import render_template  # matplotlib is slow to import

    return render_template(
        "rules.html",
        fitted.record.step_h,
        fitted=fitted,
        verdict=summarize_rules(fitted),
        formatter=RuleFormatter(fitted),
        min_hit_rate=MIN_COVERAGE_90,
        outline=build_outline(fitted),
        class_colors=get_class_colors(fitted),
        form_names={form: describe_form(form) for form in fitted.candidates.tree},
    )


def render_rule_forecast_page(forecast: RuleForecast) -> str:
    """Return the HTML report of `forecast`."""
    from floodfan.reports.pages import render_template  # matplotlib is slow to import

    return render_template(
        "rules_forecast.html",
        forecast.history.step_h,
        forecast=forecast,
        verdict=summarize_rule_forecast(forecast),
        formatter=RuleFormatter(forecast.rules),
        out_of_range_mask=forecast.rules.predictor.build_out_of_range_mask(forecast.feature_values[None])[0],
    )
