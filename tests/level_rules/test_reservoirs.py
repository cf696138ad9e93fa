import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error

import floodfan
from floodfan.io.records import read_level_record

from .printed_rules import RuleInterpreter

RESERVOIR_TOML = """files = ["pool.csv"]
[reservoir]
name = "synthetic"
storages_m3 = { normal = 8e8 }
seasons = [{ start = "06-01", end = "08-31", flood_limit_m3 = 6e8 }]
"""


def test_record_without_rain_or_level_gives_skilful_rules_for_storage(reservoir_rules):
    scores = reservoir_rules.validation.scores.iloc[-1]
    assert reservoir_rules.record.target == "storage_m3"
    assert scores.rps < 0.7 * scores.past_changes_rps


def test_saved_rules_forecast_from_recent_rows(reservoir_rules, reservoir, tmp_path):
    reservoir_rules.save(tmp_path / "rules")
    forecast = floodfan.load(tmp_path / "rules").forecast(reservoir["2006-01-01":"2006-01-02"])
    forecast.save(tmp_path / "forecast")
    assert forecast.table.q95[0] == reservoir_rules.validation.hindcast.q95[1]


def test_norms_come_from_training_years_only(reservoir_rules, reservoir):
    (feature,) = [feature for feature in reservoir_rules.predictor.features if feature.kind == "above_norm"]
    training_m3 = reservoir.storage_m3[:"2005"]
    expected = training_m3.groupby(training_m3.index.month).median()
    np.testing.assert_allclose(
        [value for _, value in feature.reference],
        expected,
        atol=0.03 * (training_m3.quantile(0.75) - training_m3.quantile(0.25)),
    )
    changed = reservoir[:"2006"].copy()
    changed.loc["2006", "storage_m3"] *= 1.05
    rules = floodfan.rules(changed, lead="3d", classes=[8e8, 9e8], until="2005-12-31")
    assert list(rules.table.english) == list(reservoir_rules.table.english)
    assert rules.predictor.features == reservoir_rules.predictor.features


def test_operating_level_of_configuration_is_used_as_printed(reservoir, tmp_path):
    table = reservoir.drop(columns="outflow_m3s")
    table.to_csv(tmp_path / "pool.csv")
    (tmp_path / "basin.toml").write_text(RESERVOIR_TOML, "utf-8")
    rules = floodfan.rules(tmp_path / "basin.toml", lead="7d", classes=[8e8, 9e8], until="2005-12-31")
    (feature,) = [feature for feature in rules.predictor.features if feature.kind == "above_limit"]
    assert feature.reference == ((101, 8e8), (601, 6e8), (901, 8e8))
    assert rules.table.english.str.contains("(storage − limit)", regex=False).any()
    expected = RuleInterpreter(table, "storage_m3", rules.verdict.notes).evaluate_rules(rules.table.english)
    np.testing.assert_allclose(rules.validation.hindcast.q95, expected.q95["2006":])


@pytest.mark.parametrize(
    ("headers", "expected_target", "expected_roles"),
    [
        (["入库流量", "出库流量", "蓄水量(亿m³)"], "蓄水量(亿m3)", {"inflow", "release", "storage"}),
        (["inflow_m3s", "outflow_m3s", "level_m"], "level_m", {"inflow", "release"}),
        (["flow_m3s", "release_m3s", "storage_m3"], "storage_m3", {"inflow", "release", "storage"}),
        (["flow_m3s", "release_m3s", "level_m"], "level_m", set()),
    ],
)
def test_pool_columns_are_found_by_header(headers, expected_target, expected_roles):
    table = pd.DataFrame(np.arange(1.0, 31).reshape(10, 3), pd.date_range("2020", periods=10), headers)
    record = read_level_record(table, target=None, name=None)
    assert record.target == expected_target
    assert set(record.pool_columns) == expected_roles
    assert set(record.pool_columns.values()) <= set(record.series)


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [({"classes": [800, 900]}, "level_rules.limits_below_storage"), ({"rain": "observed"}, "level_rules.column_empty")],
)
def test_option_that_does_not_fit_record_is_rejected(reservoir, options, expected_code):
    with raises_input_error(expected_code):
        floodfan.rules(reservoir, **{"lead": "3d", "classes": [8e8]} | options)


@pytest.mark.parametrize("column", ["level_m", "storage_m3"])
@pytest.mark.parametrize("step_h", [6, 24])
def test_record_without_rain_has_its_own_step(column, step_h):
    times = pd.date_range("2020-01-01 08:00", periods=40, freq=f"{step_h}h")
    record = read_level_record(pd.DataFrame({column: 100 + np.arange(40.0)}, times), target=None, name=None)
    assert record.step_h == step_h
    assert list(record.level[~np.isnan(record.level)]) == list(range(100, 140))
