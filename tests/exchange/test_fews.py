"""The General Adapter command, on the stored daily scheme of a synthetic river."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import fewsxml
import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from pi_texts import MISSING, format_member, format_opening, format_series, format_time, format_zone, write_series

import floodfan
from floodfan.api.fews import run_for_fews
from floodfan.domain import staleness
from floodfan.exchange.fews_inputs import read_inputs, read_run_file
from floodfan.exchange.fews_scenario import build_scenario
from floodfan.forecasting.request import expand_inflow_plans
from floodfan.io.records import read_observations
from floodfan.utils.messages import Message

STORED = Path(__file__).parents[1] / "stored" / "format_1"
FATAL, ERROR, WARNING, INFO = range(4)  # the levels of diagnostics
HOUR = pd.Timedelta(hours=1)
DAY = 24 * HOUR
LAST_DAY = pd.Timestamp("2003-06-15")
TIME0 = LAST_DAY + DAY
FUTURE_MM = [60, 20, 0, 0, 5]
RIVER = pd.read_csv(STORED / "river.csv", index_col="time", parse_dates=True)["2003-03-01":]
PARAMETERS = {
    "rain_mm": ("P.obs", "mm"),
    "pet_mm": ("E.obs", "mm"),
    "flow_m3s": ("Q.obs", "m3/s"),
    "temp_c": ("T", "C"),
}


def format_observations(table=RIVER[:LAST_DAY], **columns):
    """Each day is stamped at its end. `columns` have values to append."""
    return [
        format_series(
            "A", parameter, [*table[name], *columns.get(name, [])], unit, start=table.index[0] + DAY, step_h=24
        )
        for name, (parameter, unit) in PARAMETERS.items()
    ]


def format_forecast(values=FUTURE_MM, parameter="P.forecast", location="basin", unit="mm", **options):
    return format_series(location, parameter, values, unit, **{"start": TIME0 + DAY, "step_h": 24} | options)


def compute_median(scheme, *members_mm, last_day=LAST_DAY, **columns):
    """Return the median that the same data give as tables."""
    times = pd.date_range(last_day + DAY, TIME0 + 4 * DAY, name="time")
    names = ["rain_mm"] if len(members_mm) == 1 else [f"member_{index}" for index in range(len(members_mm))]
    rain = pd.DataFrame(dict(zip(names, members_mm, strict=True)) | columns, times) if members_mm else "unknown"
    forecast = scheme.forecast(RIVER[:last_day], at=last_day, horizon=f"{len(times)}d", rain=rain)
    return pytest.approx(list(forecast.table.q50), rel=1e-6)


class Adapter:
    def __init__(self, directory):
        self.directory = directory
        self.run_path = directory / "run_info.xml"
        self.messages = []

    def write_run(self, *files, time0=TIME0, end=TIME0 + 5 * DAY, zone=0, file_zone=0, elements="", **properties):
        """Each of `files` is a list of series, and is written as in_0.xml, in_1.xml and so on."""
        paths = [
            write_series(self.directory / f"in_{index}.xml", *all_series, zone=file_zone)
            for index, all_series in enumerate(files or [format_observations()])
        ]
        properties = {"scheme": STORED / "scheme"} | properties
        self.run_path.write_text(
            f"""{format_opening("Run")}{format_zone(zone)}<endDateTime {format_time(end)}/><time0 {format_time(time0)}/>
            <workDir>{self.directory}</workDir>
            {"".join(f"<inputTimeSeriesFile>{path.name}</inputTimeSeriesFile>" for path in paths)}{elements}
            <outputDiagnosticFile>diag.xml</outputDiagnosticFile><outputTimeSeriesFile>out.xml</outputTimeSeriesFile>
            <properties>{"".join(f'<string key="{key}" value="{value}"/>' for key, value in properties.items())}
            </properties></Run>""",
            "utf-8",
        )

    def run(self, *files, **options):
        """Return the median flow."""
        self.write_run(*files, **options)
        self.messages = run_for_fews(self.run_path)
        return [event.value for event in self.read_median().event]

    def read_median(self):
        all_series = fewsxml.read(str(self.directory / "out.xml")).series
        return next(series for series in all_series if series.header.qualifierId == ["q50"])

    def read_status(self):
        return self.read_median().properties[0].value

    def read_diagnostics(self, level, name="diag.xml"):
        lines = ElementTree.parse(self.directory / name).getroot()
        return " ".join(line.get("description") for line in lines if line.get("level") == str(level))


@pytest.fixture
def adapter(tmp_path, stored_scheme, monkeypatch):
    """The system clock is an hour after TIME0."""
    monkeypatch.setattr(staleness, "get_clock_time", lambda: (TIME0 + HOUR).tz_localize("UTC"))
    return Adapter(tmp_path)


def test_daily_instantaneous_flow_at_time0_is_used(adapter, stored_scheme):
    assert adapter.run(station="007") == compute_median(stored_scheme)
    median = adapter.read_median()
    assert (median.header.locationId, median.header.forecastDate.date) == ("007", f"{TIME0:%Y-%m-%d}")
    assert adapter.read_status() == "ok"
    assert adapter.read_diagnostics(FATAL) == adapter.read_diagnostics(ERROR) == ""


def test_command_writes_diagnostics_and_report_in_its_language(adapter, run_command):
    adapter.write_run(out="report", quantiles="10,50")
    exit_code, output, _ = run_command("fews", adapter.run_path, "--language", "zh")
    status = Message("exchange.status", status="ok").render("zh")
    assert exit_code == 0
    assert status in output
    assert status in adapter.read_diagnostics(INFO)
    saved_table = pd.read_csv(adapter.directory / "report" / "forecast.csv")
    assert list(saved_table.filter(like="q")) == ["q10", "q50"]
    assert list(saved_table.q50) == [event.value for event in adapter.read_median().event]


def test_observations_after_time0_are_not_used(adapter, stored_scheme):
    assert adapter.run(format_observations(flow_m3s=[200, 300])) == compute_median(stored_scheme)
    assert "flow_m3s" in adapter.read_diagnostics(INFO)


def test_gmt_series_are_converted_to_the_zone_of_the_scheme(adapter, tmp_path, stored_scheme, stub_learner):
    """The scheme's days start at 08:00 in UTC+8, which is 00:00 GMT."""
    directory = shutil.copytree(STORED / "scheme", tmp_path / "scheme")
    summary = json.loads((directory / "scheme.json").read_bytes())
    summary["record"]["utc_offset_h"] = 8
    summary["record"]["description"] |= {"zone": "+08:00", "day_starts_h": 8}
    (directory / "scheme.json").write_text(json.dumps(summary), "utf-8")
    median = adapter.run([*format_observations(), format_forecast()], scheme=directory)
    assert median == compute_median(stored_scheme, FUTURE_MM)
    assert format_time(TIME0 + DAY) == 'date="{0.date}" time="{0.time}"'.format(adapter.read_median().event[0])


@pytest.mark.parametrize(
    ("files", "properties"),
    [
        ([format_observations(), [format_forecast()]], {}),
        ([[*format_observations(), format_forecast()]], {}),
        ([[*format_observations(), format_forecast()]], {"rain": "in_0.xml"}),
        ([[*format_observations(), format_forecast()]], {"rain": ""}),
        ([[*format_observations(), format_forecast(parameter="P")]], {}),
        ([[*format_observations(), format_forecast([99, *FUTURE_MM], start=TIME0)]], {}),
        ([[*format_observations(rain_mm=[1, 1]), format_forecast(location="A")]], {}),
        ([format_observations(rain_mm=FUTURE_MM)], {}),
        ([format_observations(), [format_forecast([99, *FUTURE_MM], "P.obs", start=TIME0)]], {"rain": "in_1.xml"}),
        ([[*format_observations(), format_forecast([9] * 5), format_forecast(parameter="FMAP")]], {"rain": "FMAP"}),
        (
            [[*format_observations(), format_forecast(np.repeat(FUTURE_MM, 4) / 4, start=TIME0 + 6 * HOUR, step_h=6)]],
            {},
        ),
        (
            [
                [
                    *format_observations(),
                    format_forecast([0] * 5),
                    format_forecast(np.multiply(FUTURE_MM, 2), location="B"),
                ]
            ],
            {},
        ),
    ],
    ids=[
        "own file",
        "shared file",
        "shared file named",
        "empty property",
        "observed id",
        "starts before time0",
        "overlaps observed rain",
        "in the observed series",
        "named file",
        "named id",
        "shorter step",
        "two locations",
    ],
)
def test_rain_after_time0_is_used(adapter, stored_scheme, files, properties):
    assert adapter.run(*files, **properties) == compute_median(stored_scheme, FUTURE_MM)
    assert adapter.read_status() == "ok"


@pytest.mark.parametrize(("parameter", "location"), [("P.forecast", "basin"), ("P.obs", "A")])
def test_rain_ensemble_is_used(adapter, stored_scheme, parameter, location):
    members_mm = FUTURE_MM, [0] * 5, [10] * 5
    ensemble = [
        format_forecast(member_mm, parameter, location, header=format_member(index))
        for index, member_mm in enumerate(members_mm)
    ]
    assert adapter.run([*format_observations(), *ensemble]) == compute_median(stored_scheme, *members_mm)


def test_ensemble_that_continues_the_observed_rain_is_used(adapter, stored_scheme):
    def format_ensemble(*members_mm, last_observed_mm=()):
        observed = [RIVER[:LAST_DAY].copy() for _ in members_mm]
        for table, value_mm in zip(observed, last_observed_mm, strict=False):
            table.loc[LAST_DAY, "rain_mm"] = value_mm
        return [
            format_observations(table, rain_mm=member_mm)[0].replace("<timeStep", f"{format_member(index)}<timeStep")
            for index, (table, member_mm) in enumerate(zip(observed, members_mm, strict=True))
        ]

    members_mm = FUTURE_MM, [60, 0, 0, 30, 0]
    others = format_observations()[1:]
    assert adapter.run([*format_ensemble(*members_mm), *others]) == compute_median(stored_scheme, *members_mm)
    with raises_input_error("fews.members_differ_before_time0"):
        adapter.run([*format_ensemble(*members_mm, last_observed_mm=(1, 2)), *others])


def test_rain_forecast_at_gauges_takes_their_weights(adapter, stored_scheme, tmp_path):
    (tmp_path / "basin.toml").write_text('files = "in_0.xml"\nweights = { A = 0.75, B = 0.25 }', "utf-8")
    factors = {"A": 1.2, "B": 0.4, "C": 3}
    forecasts = [format_forecast(np.multiply(FUTURE_MM, factor), location=name) for name, factor in factors.items()]
    median = adapter.run([*format_observations(), *forecasts], data="basin.toml")
    assert median == compute_median(stored_scheme, FUTURE_MM)
    assert "C/P.forecast" in adapter.read_diagnostics(WARNING)


def test_step_that_contains_time0_joins_observed_and_forecast_rain(adapter, stored_scheme):
    """By 06:00, 45 mm were observed where the forecast had 0."""
    observed = format_forecast([45], "P.obs", "A", start=TIME0 + 6 * HOUR, step_h=6)
    forecast = format_forecast([0, 5, 5, 5, *np.repeat(FUTURE_MM[1:], 4) / 4], start=TIME0 + 6 * HOUR, step_h=6)
    median = adapter.run(format_observations(), [observed, forecast], time0=TIME0 + 6 * HOUR)
    assert median == compute_median(stored_scheme, FUTURE_MM)


def test_temperature_forecast_is_used(adapter, stored_scheme):
    median = adapter.run([*format_observations(), format_forecast(), format_forecast([19] * 5, "T.forecast", unit="C")])
    assert median == compute_median(stored_scheme, FUTURE_MM, temp_c=19)
    assert median != compute_median(stored_scheme, FUTURE_MM)


@pytest.mark.parametrize(
    ("later_observed_m3s", "forecast_m3s", "properties", "expected_m3s"),
    [
        ([], [MISSING, 80, 90], {}, [7, 80, 90, 90, 90]),
        ([], [MISSING, 80, 90], {"rain": "none"}, [7, 80, 90, 90, 90]),
        ([1, 2, 3, 4, 5], [], {}, [1, 2, 3, 4, 5]),
        ([1, 2, 3, 4, 5], [], {"rain": "unknown"}, None),
        ([1], [], {}, None),
    ],
)
def test_inflow_after_time0_is_a_plan(
    adapter, stored_scheme, write_basin_config, later_observed_m3s, forecast_m3s, properties, expected_m3s
):
    table = RIVER[:LAST_DAY].assign(dam=7.0)
    fitted = floodfan.read_basin(write_basin_config('[columns]\ndam = "upstream_dam_m3s"', river=table))
    observed = format_series("D", "dam", [7, *later_observed_m3s], "m3/s", start=TIME0, step_h=24)
    forecast = format_forecast(forecast_m3s, "Q.forecast", "D", "m3/s")
    adapter.write_run([*format_observations(), observed, forecast], **properties)
    run = read_run_file(adapter.run_path)
    inputs = read_inputs(run, fitted)
    observations = read_observations(inputs.observation_source, fitted, {})
    scenario = build_scenario(run, inputs, observations, replace(stored_scheme.forecaster, record=fitted))
    plans = scenario.options.inflow_plans
    assert (expand_inflow_plans(plans, fitted, 5).ravel().tolist() if plans else None) == expected_m3s
    unused_warning = Message("fews.later_observations_unused", names=["upstream_dam_m3s"])
    assert (unused_warning in scenario.warnings) == (expected_m3s is None)


def test_gap_in_future_rain_has_the_rain_of_the_season_and_makes_the_forecast_doubtful(adapter, stored_scheme):
    adapter.run([*format_observations(), format_forecast([60, MISSING, 7])])
    run = read_run_file(adapter.run_path)
    inputs = read_inputs(run, stored_scheme.record)
    observations = read_observations(inputs.observation_source, stored_scheme.record, {})
    (table,) = build_scenario(run, inputs, observations, stored_scheme.forecaster).options.rains
    rain_mm = np.array([series.values for series in table.member_rain.values()])
    recorded_mm = pd.Series(stored_scheme.record.rain_mm, stored_scheme.record.times)
    season_mm = recorded_mm[abs(recorded_mm.index.day_of_year - TIME0.day_of_year) <= 30].mean()
    assert (rain_mm[:, [0, 2]] == [60, 7]).all()
    assert rain_mm[:, [1, 3, 4]].mean() == pytest.approx(season_mm, rel=0.15)
    assert adapter.read_status() == "doubtful"
    assert "fews.rain_gap" in list_codes(adapter.messages)


@pytest.mark.parametrize("forecast_mm", [[], [[60, MISSING, 7]]], ids=["no forecast", "gap in the forecast"])
def test_rerun_of_past_time0_does_not_use_later_observed_rain(adapter, monkeypatch, forecast_mm):
    monkeypatch.setattr(staleness, "get_clock_time", lambda: (TIME0 + 30 * DAY).tz_localize("UTC"))
    forecasts = list(map(format_forecast, forecast_mm))
    expected = adapter.run([*format_observations(), *forecasts])
    assert adapter.run([*format_observations(rain_mm=FUTURE_MM), *forecasts]) == expected


def test_rerun_of_past_time0_uses_later_observed_rain_on_request(adapter, stored_scheme, monkeypatch):
    monkeypatch.setattr(staleness, "get_clock_time", lambda: (TIME0 + 30 * DAY).tz_localize("UTC"))
    assert adapter.run(format_observations(rain_mm=FUTURE_MM), rain="P.obs") == compute_median(stored_scheme, FUTURE_MM)


@pytest.mark.parametrize("old", [b"<time0 ", b"<inputTimeSeriesFile>", b"diag.xml"])
def test_failed_run_removes_earlier_output(adapter, old):
    adapter.run()
    adapter.run_path.write_bytes(adapter.run_path.read_bytes().replace(old, old + b"<"))
    with pytest.raises(floodfan.InputError):
        run_for_fews(adapter.run_path)
    assert not (adapter.directory / "out.xml").exists()


def test_output_file_of_another_program_is_kept(adapter):
    (adapter.directory / "out.xml").write_text("observations", "utf-8")
    with raises_input_error("exchange.destination_not_export"):
        adapter.run()
    assert (adapter.directory / "out.xml").read_text("utf-8") == "observations"


def test_late_observations_do_not_stop_a_run_with_forecast_rain(adapter, stored_scheme):
    median = adapter.run(
        [*format_observations(RIVER[: LAST_DAY - DAY]), format_forecast([12, *FUTURE_MM], start=TIME0)]
    )
    assert median == compute_median(stored_scheme, [12, *FUTURE_MM], last_day=LAST_DAY - DAY)
    assert str(Message("fews.observations_end_early", end=(LAST_DAY - DAY).date())) in adapter.read_diagnostics(WARNING)


def test_one_dry_report_after_time0_leaves_the_rain_unknown(adapter, stored_scheme):
    assert adapter.run(format_observations(rain_mm=[0.2])) == compute_median(stored_scheme)
    assert "rain_A_mm" in adapter.read_diagnostics(WARNING)


def test_default_horizon_covers_the_rain_forecast(adapter):
    assert len(adapter.run([*format_observations(), format_forecast([1] * 7)], end=TIME0)) == 7


@pytest.mark.parametrize(
    ("all_series", "options", "expected_name"),
    [
        ([format_forecast()], {"rain": "unknown"}, "basin/P.forecast"),
        ([format_forecast([MISSING] * 5)], {}, "basin/P.forecast"),
        ([format_forecast(parameter="FMAP")], {}, "basin/FMAP"),
        ([format_forecast(parameter="E.forecast")], {}, "basin/E.forecast"),
        ([format_forecast([3] * 5, "T.forecast", unit="C")], {}, "temp_c"),
        ([], {"elements": "<inputParameterFile>set.xml</inputParameterFile>"}, "set.xml"),
        ([], {"elements": "<outputStateDescriptionFile>state.xml</outputStateDescriptionFile>"}, "state.xml"),
    ],
)
def test_unused_input_is_a_warning(adapter, stored_scheme, all_series, options, expected_name):
    assert adapter.run([*format_observations(), *all_series], **options) == compute_median(stored_scheme)
    assert expected_name in adapter.read_diagnostics(WARNING)


def test_property_data_replaces_the_observations_but_not_the_rain_forecast(adapter, stored_scheme, tmp_path):
    RIVER[:LAST_DAY].to_csv(tmp_path / "river.csv")
    median = adapter.run([*format_observations(RIVER[:LAST_DAY] * 2), format_forecast()], data="river.csv")
    assert median == compute_median(stored_scheme, FUTURE_MM)
    assert "A/Q.obs" in adapter.read_diagnostics(WARNING)


@pytest.mark.parametrize(
    ("all_series", "options", "expected_code"),
    [
        ([], {"rian": "none"}, "utils.similar_setting"),
        ([], {"allow_stale": "perhaps"}, "utils.invalid_setting"),
        ([], {"elements": '<properties><string key="scheme" value="x"/></properties>'}, "fews.property_repeated"),
        ([], {"elements": "<inputNetcdfFile>rain.nc</inputNetcdfFile>"}, "fews.forcing_file_unsupported"),
        ([], {"elements": "<inputTimeSeriesFile>absent.xml</inputTimeSeriesFile>"}, "formats.file_unreadable"),
        ([], {"rain": "observed", "archive": "cycles.db"}, "fews.replay_with_archive"),
        ([], {"zone": "XYZ"}, "pi_xml.zone_unknown"),
        ([], {"time0": pd.Timestamp("2003-01-01")}, "fews.no_observations_before_time0"),
        ([], {"rain": "in_0.xml"}, "fews.selected_rain_empty"),
        ([format_forecast(), format_forecast(parameter="P.nwp")], {}, "fews.rain_forecast_ambiguous"),
        ([format_forecast([5, -7, 5])], {}, "records.negative_value"),
    ],
)
def test_invalid_input_is_an_error_in_the_diagnostics(adapter, all_series, options, expected_code):
    with raises_input_error(expected_code) as error:
        adapter.run([*format_observations(), *all_series], **options)
    assert adapter.read_diagnostics(ERROR) == str(error.value)
    assert not (adapter.directory / "out.xml").exists()


@pytest.mark.parametrize("missing", [[], [MISSING] * 3], ids=["omitted events", "missing values"])
def test_stale_forecast_is_exported_only_on_request(adapter, missing):
    observations = format_observations(RIVER[: LAST_DAY - 3 * DAY], rain_mm=missing, flow_m3s=missing)
    with raises_input_error("fews.forecast_stale"):
        adapter.run(observations)
    assert not (adapter.directory / "out.xml").exists()
    assert len(adapter.run(observations, allow_stale="true")) == 3 + 5
    assert adapter.read_status() == "stale"


@pytest.mark.parametrize("day_count", [1, 3])
@pytest.mark.parametrize("members_mm", [[], [FUTURE_MM]], ids=["unknown rain", "forecast rain"])
def test_archive_supplies_the_earlier_observations(adapter, stored_scheme, day_count, members_mm):
    earlier_time0 = TIME0 - day_count * DAY
    adapter.run(format_observations(RIVER[: earlier_time0 - DAY]), time0=earlier_time0, archive="cycles.db")
    latest = format_observations(RIVER[earlier_time0:LAST_DAY])
    median = adapter.run([*latest, *map(format_forecast, members_mm)], archive="cycles.db")
    assert median == compute_median(stored_scheme, *members_mm)
    reproduced = floodfan.Archive(adapter.directory / "cycles.db").reproduce(2)
    assert list(reproduced.table.q50) == pytest.approx(median)


def test_archive_stores_no_value_after_time0(adapter, stored_scheme):
    """The second run has no rain and no flow for its last day, so any that it found would be the first run's."""
    adapter.run(format_observations(rain_mm=FUTURE_MM, flow_m3s=[50] * 5), archive="cycles.db")
    latest = format_observations(RIVER[LAST_DAY - DAY : LAST_DAY], rain_mm=[MISSING], flow_m3s=[MISSING])
    assert adapter.run(latest, time0=TIME0 + DAY, archive="cycles.db") == compute_median(stored_scheme)


def test_flow_after_time0_does_not_fill_a_gap_at_time0(adapter):
    table = RIVER[:LAST_DAY].copy()
    table.loc[LAST_DAY, "flow_m3s"] = MISSING
    assert adapter.run(format_observations(table, flow_m3s=[200, 300])) == adapter.run(format_observations(table))


@pytest.mark.parametrize(("zone", "offset_h"), [("", 0), (8, 8), ("CET", 2), ("AET", 10)])
def test_run_zone_applies_to_time0_and_to_files_without_a_zone(adapter, stored_scheme, zone, offset_h):
    shift = offset_h * HOUR
    table = RIVER["2003-04-10":LAST_DAY]  # after the clock changes of spring
    expected = stored_scheme.forecast(table, at=LAST_DAY, horizon="5d").table.q50
    observations = format_observations(table.shift(freq=shift))
    median = adapter.run(observations, zone=zone, file_zone=None, time0=TIME0 + shift, end=TIME0 + 5 * DAY + shift)
    assert median == pytest.approx(list(expected), rel=1e-6)
    event = adapter.read_median().event[0]
    output_offset_h = fewsxml.read(str(adapter.directory / "out.xml")).timeZone
    assert pd.Timestamp(f"{event.date} {event.time}") - output_offset_h * HOUR == TIME0 + DAY


@pytest.mark.parametrize(
    ("old", "new", "diagnostics_name"),
    [
        (b"</Run>", b"", "diag.xml"),
        (b"<time0 ", b"<time0 & ", "diag.xml"),
        (b"<time0 ", b"<start ", "diag.xml"),
        (b"<properties>", b"\xff<properties>", "diag.xml"),
        (b"UTF-8", b"no-such-encoding", "diag.xml"),
        (b"<Run ", b"<!DOCTYPE Run><Run ", "diag.xml"),
        (b">diag.xml<", b"><", "floodfan_diagnostics.xml"),
        (b">diag.xml<", b">in_0.xml<", "floodfan_diagnostics.xml"),
        (b">diag.xml<", b">in_0.xml/diag.xml<", "floodfan_diagnostics.xml"),
    ],
)
def test_broken_run_file_still_gives_diagnostics(adapter, old, new, diagnostics_name):
    adapter.write_run()
    observations = (adapter.directory / "in_0.xml").read_bytes()
    adapter.run_path.write_bytes(adapter.run_path.read_bytes().replace(old, new))
    with pytest.raises(floodfan.InputError) as error:
        run_for_fews(adapter.run_path)
    assert adapter.read_diagnostics(ERROR, diagnostics_name) == str(error.value)
    assert (adapter.directory / "in_0.xml").read_bytes() == observations


@pytest.mark.parametrize(
    ("failure", "expected_message"),
    [(MemoryError, Message("fews.crashed", error="MemoryError()")), (KeyboardInterrupt, Message("fews.interrupted"))],
)
def test_crash_or_interrupt_is_fatal(adapter, monkeypatch, failure, expected_message):
    def load_scheme(_):
        raise failure

    monkeypatch.setattr("floodfan.api.fews.load_scheme", load_scheme)
    with pytest.raises(failure):
        adapter.run()
    assert adapter.read_diagnostics(FATAL) == str(expected_message)
