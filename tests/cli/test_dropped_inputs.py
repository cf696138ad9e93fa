"""An option or input takes effect, is refused, or is named as not used."""

from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from known_basins import TRUTH
from typer.core import TyperOption
from typer.main import get_command

import floodfan
from floodfan.cli.main import app
from floodfan.domain.floods import resolve_listed_floods
from floodfan.io.records import read_flood_list
from floodfan.utils.errors import UnusedInputWarning

SAMPLES = Path(__file__).parents[1] / "stored" / "format_1"
SINGLE_VALUED_OPTIONS = [
    (name, option.opts[0])
    for name, subcommand in get_command(app).commands.items()
    for option in subcommand.params
    if isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
]


@pytest.mark.parametrize(("name", "option"), SINGLE_VALUED_OPTIONS)
def test_single_valued_option_given_twice_is_refused(run_command, name, option):
    assert run_command(name, option, "1", f"{option}=2")[0] == 2
    assert run_command.printed["cli.repeated_option"] == {"option": option, "times": 2}


@pytest.mark.parametrize("option", ["--export", "--out"])
def test_check_describe_refuses_other_outputs(run_command, tmp_path, option):
    assert (
        run_command("check", SAMPLES / "river.csv", "--describe", tmp_path / "a.toml", option, tmp_path / "b")[0] == 2
    )
    assert run_command.printed["cli.describe_with_output"] == {"option": option}
    assert not list(tmp_path.iterdir())


def test_simulate_names_river_parameters_that_the_basin_cannot_use(run_command, tmp_path):
    pd.DataFrame([TRUTH | {"KE": 3, "XE": 0.2}]).to_csv(tmp_path / "set.csv", index=False)
    options = "--parameters", tmp_path / "set.csv", "--out", tmp_path / "flow.csv"
    assert run_command("simulate", SAMPLES / "basin.toml", *options)[0] == 0
    assert "model.reach_parameters_unused" in run_command.printed


def test_criterion_is_refused_for_a_model_tree():
    with raises_input_error("level_rules.criterion_unused", criterion="gini"):
        floodfan.rules(SAMPLES / "lake.csv", lead="3d", classes=[3.2], tree="model", criterion="gini")


@pytest.mark.parametrize(
    ("settings", "expected_code"),
    [
        ({"fixed_tuned_until": "2002-01-01"}, "calibration.tuned_until_without_fixed"),
        ({"priors": {"KE": {"distribution": "norm"}}}, "calibration.no_reaches"),
        ({"sampler": {"start": {"K": 1}}, "vary": ["K"]}, "inference.start_without_draws"),
        ({"sampler": {"draws": 100}, "max_model_runs": 1000}, "inference.max_model_runs_with_draws"),
        ({"sampler": {"method": "am", "step": {"K": 1}}, "vary": ["K"]}, "inference.option_unknown"),
    ],
)
def test_inapplicable_setting_is_refused(settings, expected_code):
    with raises_input_error(expected_code):
        floodfan.calibrate(floodfan.read_basin(SAMPLES / "basin.toml"), settings=settings)


def test_other_columns_of_a_flood_list_are_named():
    table = pd.DataFrame({"start": ["2020-07-01"], "end": ["2020-07-03"], "Period": "test", "remark": None})
    with pytest.warns(UnusedInputWarning, match="Period") as warnings:
        read_flood_list(table)
    assert "remark" not in str(warnings[0].message)


@pytest.mark.parametrize(
    ("first_time", "step", "expected_end"),
    [
        ("2020-07-01 00:00", "1h", "2020-07-08 23:00"),
        ("2020-07-01 02:00", "6h", "2020-07-08 20:00"),
        ("2020-07-01 08:00", "12h", "2020-07-08 20:00"),
    ],
)
def test_bare_end_date_of_a_listed_flood_includes_that_whole_day(tmp_path, first_time, step, expected_end):
    times = pd.date_range(first_time, "2020-07-15", freq=step)
    flow_m3s = 100 - np.abs((times - pd.Timestamp("2020-07-06")).total_seconds()) / 1e4
    table = pd.DataFrame({"rain_mm": 1.0, "pet_mm": 0.1, "flow_m3s": flow_m3s}, times)
    basin = floodfan.read_basin(table, area_km2=300)
    cells = pd.DataFrame({"start": [datetime(2020, 7, 3, 8)], "end": [date(2020, 7, 8)]})
    cells.to_excel(tmp_path / "floods.xlsx", index=False)
    cells.to_csv(tmp_path / "floods.csv", index=False)
    pairs = [["2020-07-03 08:00", "2020-07-08"]], [[2020070308, 20200708]], [[date(2020, 7, 3), date(2020, 7, 8)]]
    for source in (cells, tmp_path / "floods.xlsx", tmp_path / "floods.csv", *pairs):
        (flood,) = resolve_listed_floods(basin, read_flood_list(source), warm_up_end_row=0, first_row=0)
        assert basin.times[flood.end_row - 1] == pd.Timestamp(expected_end)


def test_midnight_among_other_end_times_is_not_a_whole_day(tmp_path):
    expected = [["2020-07-03T18:00:00", "2020-07-08T00:00:00"], ["2020-07-08T06:00:00", "2020-07-12T18:00:00"]]
    cells = pd.DataFrame(expected, columns=["start", "end"]).apply(pd.to_datetime)
    cells.to_excel(tmp_path / "floods.xlsx", index=False)
    cells.to_csv(tmp_path / "floods.csv", index=False)
    for source in (cells, tmp_path / "floods.xlsx", tmp_path / "floods.csv"):
        assert read_flood_list(source) == expected
