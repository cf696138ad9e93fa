import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from known_basins import AREA_KM2, TRUTH, generate_known_table

import floodfan
from floodfan.utils.messages import Message

FIT = "fit data.csv --area 300 --out scheme"
FORECAST = "forecast scheme data.csv --out now"
HINDCAST = "hindcast scheme data.csv --out old.csv"
SIMULATE = "simulate data.csv --area 300 --out old.csv"
ERROR_CODES = {
    "fit no_pet.csv --area 300 --out scheme": "records.variable_evaporation",
    "fit absent.csv --area 300 --out scheme": "formats.file_unreadable",
    "fit data.csv --area 30 --out scheme": "calibration.runoff_ratio_invalid",
    "fit data.csv --area 300 --out data.csv": "utils.ancestor_is_file",
    f"{FIT} --until 2001-09-30": "calibration.weather_too_short",
    f"{FIT} --until 1990-01-01": "records.time_before_record",
    f"{FIT} --seed -1": "api.seed_invalid",
    f"{FIT} --settings misspelled.toml": "utils.similar_setting",
    f"{FIT} --settings out_of_range.toml": "utils.invalid_setting",
    f"{FIT} --settings set.csv": "formats.toml_invalid",
    f"{SIMULATE} --parameters out_of_bounds.csv": "model.outflow_sum_too_high",
    f"{SIMULATE} --parameters data.csv": "settings.no_parameter_columns",
    f"{SIMULATE} --parameters set.csv --state data.csv": "storage.state_unreadable",
    f"{SIMULATE} --parameters set.csv --save-state {'x' * 300}": "utils.write_failed",
    "simulate data.csv --area 300 --parameters set.csv --out data.csv": "utils.output_is_input",
    "simulate data.csv --area 300 --parameters set.csv --out no_pet.csv": "reports.table_would_replace_record",
    f"{FORECAST} --at 2004-09-01T05:00": "records.time_not_a_row",
    f"{FORECAST} --at yesterday": "tables.time_invalid",
    f"{FORECAST} --horizon 99d": "forecasting.lead_too_long",
    f"{FORECAST} --rain observed": "forecasting.observed_rain_missing",
    f"{FORECAST} --quantiles 0.05,0.95": "forecasting.quantiles_invalid",
    f"{FORECAST} --threshold -5": "forecasting.threshold_invalid",
    f"{FORECAST} --rain unkown": "forecasting.rain_invalid",
    "forecast scheme no_flow.csv --out now": "records.variable_flow",
    "forecast scheme data.csv --out scheme": "utils.foreign_file",
    "forecast data.csv data.csv --out now": "storage.metadata_missing",
    "floods scheme data.csv --out now --band 0.9": "utils.invalid_setting",
    "floods scheme data.csv --out now --floods set.csv": "tables.columns_missing",
    "floods scheme data.csv --out scheme": "utils.foreign_file",
    "hindcast scheme data.csv --leads 6h --out past.xlsx": "reports.table_not_csv",
    f"{HINDCAST} --leads 4h": "records.duration_off_step",
    f"{HINDCAST} --leads 6h --rain none": "forecasting.hindcast_rain_invalid",
    f"{HINDCAST} --leads 6h --from 2030-01-01": "records.time_after_record",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, table, scheme_directory):
    monkeypatch.chdir(tmp_path)
    table.to_csv("data.csv")
    pd.DataFrame([TRUTH]).to_csv("set.csv", index=False)
    shutil.copytree(scheme_directory, "scheme")


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.usefixtures("stub_optimizer")
def test_interrupted_fit_resumes_and_equals_python_fit(run_command, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    generate_known_table(days=4 * 365, step_h=24, seed=1).to_csv("data.csv")
    settings = 'likelihood = "flood_weighted"\nfixed_from = "set.csv"\nvary = ["K", "SM"]\nsampler = {chains = 16}'
    Path("settings.toml").write_text(settings, "utf-8")
    options = "--area", AREA_KM2, "--until", "2003-12-31", "--seed", 3, "--settings", "settings.toml"
    arguments = "fit", "data.csv", *options, "--out", "new"
    with monkeypatch.context() as patch:
        patch.setattr("floodfan.fitting.pipeline.fit_forecaster", interrupt)
        assert run_command(*arguments)[0] != 0
    assert "cli.interrupted" in run_command.printed
    assert not Path("new").exists()

    assert run_command(*arguments)[0] == 0
    assert {"cli.resuming", "forecasting.final_fit"} <= run_command.printed.keys()
    assert {"reports.scheme_passed", "reports.scheme_narrow"} & run_command.printed.keys()
    assert not Path("new.unfinished").exists()
    assert run_command("forecast", "new", "data.csv", "--out", "now")[0] == 0
    floodfan.load("new").save("new")
    basin = floodfan.read_basin("data.csv", area_km2=AREA_KM2).until("2003-12-31")
    floodfan.fit(basin, seed=3, settings="settings.toml").save("expected")
    for name in ("posterior.csv", "scores.csv"):
        assert Path("new", name).read_bytes() == Path("expected", name).read_bytes()


def test_forecast_and_hindcast_write_identical_rows(run_command, rising_time):
    common = "scheme", "data.csv", "--quantiles", "2.5,50,95"
    assert run_command("hindcast", *common, "--from", rising_time, "--leads", "6h,1d", "--out", "past.csv")[0] == 0
    assert {"cli.scores_with_rain_unknown", "cli.subset_all", "cli.subset_floods"} <= run_command.printed.keys()
    assert run_command("forecast", *common, "--at", rising_time, "--horizon", "24h", "--out", "now")[0] == 0
    hindcast_rows = Path("past.csv").read_text("utf-8").splitlines()
    forecast_rows = Path("now/forecast.csv").read_text("utf-8").splitlines()
    assert forecast_rows[0] == "issued,lead_h,valid,observed,mean,q02.5,q50,q95"
    assert forecast_rows[1].startswith(f"{rising_time},6,")
    assert hindcast_rows[:3] == [forecast_rows[0], forecast_rows[1], forecast_rows[4]]


def test_floods_grades_a_list_and_writes_equal_csv_and_xlsx_tables(run_command):
    assert run_command("floods", "scheme", "data.csv", "--floods", 40, "--out", "all")[0] == 0
    floods = pd.read_csv(
        "all/floods.csv", dtype={"flood": str}, parse_dates=["start", "end", "observed_peak_time", "updated_issued"]
    )
    sheet = pd.read_excel("all/tables.xlsx", "floods", engine="calamine", dtype={"flood": str})
    pd.testing.assert_frame_equal(sheet, floods)
    assert list(pd.read_csv("all/grades.csv").period) == ["calibration", "test"]

    floods[["start", "end"]].tail(3).to_csv("list.csv", index=False)
    assert run_command("floods", "scheme", "data.csv", "--floods", "list.csv", "--band", 50, "--out", "listed")[0] == 0
    assert run_command.printed["reports.test_floods"] == {"count": 3}
    assert run_command.printed["reports.flood_coverage"]["percent"] == 50
    assert list(pd.read_csv("listed/floods.csv").peak_error) == list(floods.peak_error.tail(3))


@pytest.mark.usefixtures("stub_optimizer")
def test_fit_prints_nonconvergence_first(run_command):
    settings = 'fixed_from = "set.csv"\nvary = ["K"]\nsampler = {method = "mh", draws = 40}'
    Path("short.toml").write_text(settings, "utf-8")
    options = "--area", 300, "--until", "2003-06-01", "--settings", "short.toml", "--out", "short"
    exit_code, output, _ = run_command("fit", "data.csv", *options)
    assert exit_code == 0
    assert output.startswith(str(Message("reports.scheme_not_converged")))
    assert "inference.remedy_draws" in run_command.printed


def test_rain_file_is_reported_as_scenario(run_command):
    Path("rain.csv").write_bytes(b"time,rain_mm\n2004-09-01 06:00,40\n2004-09-01 12:00,25\n2004-09-01 18:00,0\n")
    assert run_command(*FORECAST.split(), "--at", "2004-09-01", "--rain", "rain.csv")[0] == 0
    assert run_command.printed["reports.rain_scenario"]["rain_mm"] == 65
    assert pd.read_csv("now/members.csv", index_col="valid").shape == (8, 256)
    summary = json.loads(Path("now/forecast.json").read_bytes())
    assert (summary["rain"], summary["rain_mm"]["q50"]) == ("scenario", 65)
    assert run_command(*FORECAST.split())[0] == 0
    assert json.loads(Path("now/forecast.json").read_bytes())["rain"] == "unknown"


def test_simulate_resumes_from_saved_state(run_command, table, basin):
    table[:100].to_csv("first.csv")
    table[100:].to_csv("rest.csv")
    Path("set.toml").write_text("".join(f"{name} = {value}\n" for name, value in TRUTH.items()), "utf-8")
    common = "--area", AREA_KM2, "--out", "flow.csv"
    assert run_command("simulate", "first.csv", *common, "--parameters", "set.csv", "--save-state", "state.npz")[0] == 0
    assert run_command("simulate", "rest.csv", *common, "--parameters", "set.toml", "--state", "state.npz")[0] == 0
    np.testing.assert_allclose(pd.read_csv("flow.csv").flow_m3s, floodfan.simulate(basin, TRUTH)[0][100:], rtol=1e-9)


@pytest.mark.parametrize(("command_line", "expected_code"), ERROR_CODES.items())
def test_invalid_input_prints_one_error_and_changes_no_file(run_command, table, command_line, expected_code):
    table.drop(columns="pet_mm").to_csv("no_pet.csv")
    table.drop(columns="flow_m3s").to_csv("no_flow.csv")
    pd.DataFrame([TRUTH | {"KI": 0.9}]).to_csv("out_of_bounds.csv", index=False)
    Path("misspelled.toml").write_bytes(b"warmup_days = 9")
    Path("out_of_range.toml").write_bytes(b"held_back_share = 3")
    Path("old.csv").write_bytes(b"old")
    original_files = read_tree()
    exit_code, output, errors = run_command(*command_line.split())
    assert (exit_code, output, errors.count("\n")) == (2, "", 1)
    assert expected_code in run_command.error_codes
    assert read_tree() == original_files


def test_error_follows_the_language_variable(run_command, monkeypatch):
    monkeypatch.setenv("FLOODFAN_LANGUAGE", "zh")
    _, _, errors = run_command(*FIT.split(), "--seed", -1)
    assert errors.strip() == Message("cli.error", problem=Message("api.seed_invalid", seed="-1")).render("zh")


@pytest.mark.parametrize(
    ("module", "libraries"),
    [
        ("floodfan.cli.main", {"numpy", "pandas", "numba", "matplotlib"}),
        ("floodfan.api.export", {"numba", "sqlalchemy", "matplotlib"}),
        ("floodfan.api.schemes", {"sqlalchemy", "scipy.stats", "matplotlib", "sklearn", "arviz_stats", "distributed"}),
    ],
)
def test_import_does_not_load_slow_libraries(module, libraries):
    program = f"import sys, {module}; print(*sys.modules)"
    assert libraries & set(subprocess.check_output([sys.executable, "-c", program], text=True).split()) == set()


def list_imported_modules(command_line):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import floodfan.__main__"
    output = subprocess.check_output([sys.executable, "-c", program, *command_line.split()], text=True)
    return set(output.splitlines()[-1].split())


def test_commands_import_no_slow_library_that_they_do_not_use(run_command):
    unused = {"matplotlib", "PIL", "rich", "jax", "sklearn", "arviz_stats", "sqlalchemy", "distributed", "docx"}
    unused |= {"scipy.special", "scipy.linalg", "floodfan.level_rules"}
    assert run_command(*FORECAST.split(), "--archive", "cycles.db")[0] == 0  # a compilation would import more
    forecast_modules = list_imported_modules(FORECAST)
    assert {"numba", "jinja2"} <= forecast_modules
    assert forecast_modules & (unused | {"sqlite3", "numba.np.linalg"}) == set()
    unused |= {"numba", "scipy", "jinja2", "xlsxwriter"}
    assert list_imported_modules("check data.csv --area 300") & (unused | {"floodfan.forecasting.forecast"}) == set()
    assert list_imported_modules("archive cycles.db --out grades.csv") & unused == set()


def test_forecast_runs_under_chinese_windows_code_page():
    environment = os.environ | {"PYTHONIOENCODING": "gbk", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-m", "floodfan", *FORECAST.split()], env=environment)
    assert "m3/s" in output.decode("gbk")
    assert "m³/s" in Path("now/report.html").read_text("utf-8")
