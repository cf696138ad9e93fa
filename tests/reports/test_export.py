import json

import pandas as pd
import pytest

from floodfan.reports.pages import render_bulletin_page


def read_sheets(directory):
    return pd.read_excel(directory / "tables.xlsx", sheet_name=None, engine="calamine")


def test_summary_has_fraction_of_members_above_each_stage(flood_forecast, add_stages, tmp_path):
    warning_m, guaranteed_m, record_m = flood_forecast.peak_m3s.quantile([0.3, 0.8, 1]) / 100 + [0, 0, 1]
    forecast = add_stages(levels_m={"warning": warning_m, "guaranteed": guaranteed_m, "record": record_m})
    forecast.save(tmp_path)
    stages = json.loads((tmp_path / "forecast.json").read_bytes())["stages"]
    assert list(stages) == list(read_sheets(tmp_path)["stages"].stage)
    assert stages.pop("near_warning") == {
        "level_m": pytest.approx(warning_m - 0.5),
        "flow_m3s": None,
        "chance": pytest.approx(flood_forecast.chance_above(100 * warning_m - 50)),
    }
    probabilities = {stage: values["chance"] for stage, values in stages.items()}
    assert probabilities == pytest.approx({"warning": 0.7, "guaranteed": 0.2, "record": 0}, abs=0.01)
    assert (tmp_path / "bulletin.html").read_text("utf-8") == render_bulletin_page(forecast)


def test_english_workbook_repeats_csv_files(scheme_directory):
    sheets = read_sheets(scheme_directory)
    assert len(sheets) == 13
    for name, sheet in sheets.items():
        table = pd.read_csv(scheme_directory / f"{name}.csv")
        assert list(sheet) == list(table)
        pd.testing.assert_frame_equal(
            sheet[list(table.select_dtypes("number"))], table.select_dtypes("number"), check_dtype=False, rtol=1e-9
        )


def test_chinese_forecast_translates_workbook_but_not_csv_or_json_keys(
    scenario_forecast, add_stages, tmp_path, chinese
):
    forecast = add_stages(scenario_forecast, levels_m={"warning": 2.0})
    forecast.save(tmp_path)
    sheets = read_sheets(tmp_path)
    assert list(sheets) == ["预报过程", "情景对比", "水位过程", "洪峰与洪量", "预警概率", "临界雨量", "状态"]
    assert not any(header.isascii() or "_" in header for sheet in sheets.values() for header in sheet)
    assert list(sheets["预报过程"]["50%分位数"]) == pytest.approx(list(forecast.table.q50))
    assert list(pd.read_csv(tmp_path / "forecast.csv")) == list(forecast.table)
    assert json.loads((tmp_path / "forecast.json").read_bytes())["verdict"]["headline"] == forecast.verdict.headline


def test_language_option_applies_to_one_command(run_command, table, tmp_path):
    table[:400].to_csv(tmp_path / "river.csv")
    arguments = "check", tmp_path / "river.csv", "--area", 300
    _, output, _ = run_command(*arguments, "--language", "ZH", "--out", tmp_path / "out")
    headline = json.loads((tmp_path / "out" / "check.json").read_bytes())["verdict"]["headline"]
    assert headline.startswith("river的资料")
    assert headline in output
    assert headline not in run_command(*arguments)[1]


def test_unknown_language_is_refused(run_command, tmp_path):
    exit_code, _, _ = run_command("check", tmp_path / "river.csv", "--language", "fr")
    assert (exit_code, run_command.error_codes) == (2, ["utils.unknown_language"])
