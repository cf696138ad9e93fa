import pickle
from datetime import date

import pandas as pd
import pytest
from assertions import raises_input_error

from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import (
    FlowPeriod,
    ForecastOptions,
    HindcastOptions,
    InflowPlan,
    RainPeriod,
    RainTotals,
)
from floodfan.io.what_if import parse_forecast_options, parse_hindcast_options, parse_rulings

SIX_HOURS = pd.Timedelta(hours=6)


def test_text_is_parsed_into_values():
    options = parse_forecast_options(
        BasinConfig(),
        at="2020-07-01 08:00",
        horizon="2d",
        rains=["Unknown", "30mm/6h, 50 毫米/1天"],
        inflows=["dam=800/6h,200", 50],
        wetness_percent=90,
        quantiles=["95", 5],
        thresholds_m3s=[800],
    )
    totals = RainTotals("30mm/6h, 50 毫米/1天", (RainPeriod(30, SIX_HOURS), RainPeriod(50, 4 * SIX_HOURS)))
    plans = InflowPlan("dam=800/6h,200", "dam", (FlowPeriod(800, SIX_HOURS),), 200), InflowPlan("50", "", (), 50)
    assert options == ForecastOptions(
        at=pd.Timestamp("2020-07-01 08:00"),
        horizon=8 * SIX_HOURS,
        rains=("unknown", totals),
        inflow_plans=plans,
        relative_soil_moisture=0.9,
        percents=(5, 95),
        thresholds_m3s=(800,),
    )


def test_hindcast_text_is_parsed_into_values():
    options = parse_hindcast_options(leads=["6h", "1d"], start="2020-07-01", rain="observed")
    assert options == HindcastOptions(
        leads=(SIX_HOURS, 4 * SIX_HOURS), start=pd.Timestamp("2020-07-01"), rain="observed"
    )


@pytest.mark.parametrize(
    ("until", "expected"),
    [("2004-09-01", pd.Timestamp("2004-09-01 18:00")), ("2004-09-01 00:00", pd.Timestamp("2004-09-01 00:00"))],
)
def test_until_distinguishes_date_from_midnight(basin, until, expected):
    options = parse_forecast_options(BasinConfig(), until=until)
    assert basin.select_completed_steps(options.until).times[-1] == expected


def test_options_with_table_are_picklable_and_independent_of_file(tmp_path):
    path = tmp_path / "storm.csv"
    path.write_text("time,rain_mm\n2020-07-01 09:00,3\n2020-07-01 10:00,7\n", "utf-8")
    options = parse_forecast_options(BasinConfig(), rains=[str(path)])
    path.unlink()
    [table] = pickle.loads(pickle.dumps(options)).rains
    assert table.label == "storm.csv"
    assert table.member_rain["rain_mm"].values.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"rains": ["80mm"]}, "rain_duration_missing"),
        ({"rains": ["heavy"]}, "rain_invalid"),
        ({"rains": []}, "rain_count_invalid"),
        ({"rains": ["none"] * 13}, "rain_count_invalid"),
        ({"inflows": ["800/6h"]}, "inflow_plan_invalid"),
        ({"inflows": ["800,200"]}, "inflow_plan_invalid"),
        ({"inflows": [-5]}, "inflow_plan_invalid"),
        ({"horizon": "999999999d"}, "duration_too_long"),
        ({"wetness_percent": 0.9}, "wetness_invalid"),
        ({"wetness_percent": "90"}, "wetness_invalid"),
        ({"thresholds_m3s": [100, 0]}, "threshold_invalid"),
        ({"quantiles": [0.05, 0.5]}, "quantiles_invalid"),
        ({"quantiles": []}, "quantiles_missing"),
    ],
)
def test_invalid_forecast_option_is_rejected(arguments, code):
    with raises_input_error(f"forecasting.{code}"):
        parse_forecast_options(BasinConfig(), **arguments)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [({"leads": []}, "leads_missing"), ({"leads": ["1d"], "rain": "none"}, "hindcast_rain_invalid")],
)
def test_invalid_hindcast_option_is_rejected(arguments, code):
    with raises_input_error(f"forecasting.{code}"):
        parse_hindcast_options(**arguments)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("flow@2020-07-01 08:00", ("flow_m3s", pd.Timestamp("2020-07-01 08:00"), pd.Timestamp("2020-07-01 08:00"))),
        ("Q @ 2020-07-01 .. 2020-07-03", ("flow_m3s", date(2020, 7, 1), date(2020, 7, 3))),
        (
            "水位\uff202020年7月1日8时\uff5e2020年7月2日",
            ("level_m", pd.Timestamp("2020-07-01 08:00"), date(2020, 7, 2)),
        ),
        ("面雨量@2020年7月1日至2020年7月2日", ("rain_mm", date(2020, 7, 1), date(2020, 7, 2))),
        ("呈村雨量@2020-07-01", ("rain_呈村_mm", date(2020, 7, 1), date(2020, 7, 1))),
        ("GB_rain@2020-07-01 to 2020-07-02", ("rain_GB_mm", date(2020, 7, 1), date(2020, 7, 2))),
        (("rain", date(2020, 7, 1)), ("rain_mm", date(2020, 7, 1), date(2020, 7, 1))),
        (("rain", "2020-07-01", "2020-07-02"), ("rain_mm", date(2020, 7, 1), date(2020, 7, 2))),
    ],
)
def test_ruling_is_parsed(source, expected):
    [option] = parse_rulings("reject", source)
    assert (option.series, option.first, option.last) == expected


def test_rulings_of_both_actions_are_collected():
    options = parse_forecast_options(
        BasinConfig(), accept=("flow@2020-07-01", "A@2020-07-01"), reject=[("level", "2020-07-01")]
    )
    assert [ruling[:2] for ruling in options.rulings] == [("accept", "flow"), ("accept", "A"), ("reject", "level")]


@pytest.mark.parametrize("source", ["flow", "2020-07-01", "flow@", "@2020-07-01", "flow@1..2..3", 5, None, ("flow",)])
def test_incomplete_ruling_is_refused(source):
    with raises_input_error("suspects.ruling_invalid"):
        parse_rulings("accept", source)
