import pandas as pd
import pytest

import floodfan

RAW = "流量单位：l/s\n时间,A站雨量,B站雨量,蒸发,Q,X\n2020年7月1日8时,0,2,0.1,1500,7\n2020年7月1日9时,4,,0.2,-9999,7\n"
CLEAN = (
    "time,rain_mm,pet_mm,flow_m3s,rain_A站_mm,rain_B站_mm\n"
    "2020-07-01 08:00:00,1,0.1,1.5,0,2\n2020-07-01 09:00:00,4,0.2,,4,\n"
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw.csv").write_text(RAW, "gbk")


def test_check_prints_its_assumptions_and_exports_clean_table(run_command, tmp_path):
    exit_code, _, _ = run_command("check", "raw.csv", "--area", 30, "--export", "clean.csv", "--out", "checked")
    assert exit_code == 0
    assert (tmp_path / "clean.csv").read_text("utf-8-sig") == CLEAN
    assert "calibration.weather_too_short" in run_command.printed
    assert run_command.printed["reports.series_unit_converted"]["unit"] == "l/s"
    assert run_command.printed["reports.series_unit_assumed"]["series"].parameters == {
        "series": "pet_mm",
        "column": "蒸发",
    }
    assert run_command.printed["records.unused_columns"] == {"columns": ("X",)}
    assert (tmp_path / "checked" / "report.html").read_text("utf-8").count("<svg") == 2


@pytest.mark.parametrize("language", ["en", "zh"])
def test_config_template_reads_file_like_the_defaults(run_command, tmp_path, language):
    assert run_command("check", "raw.csv", "--area", 30, "--describe", "sub/basin.toml", "--language", language)[0] == 0
    assert run_command("check", "sub/basin.toml", "--export", "clean.csv")[0] == 0
    assert (tmp_path / "clean.csv").read_text("utf-8-sig") == CLEAN


@pytest.mark.parametrize(
    "arguments", ["basin.toml --export clean.csv", "clean.csv --export raw.csv", "raw.csv --describe basin.toml"]
)
def test_check_overwrites_no_record_or_config(run_command, tmp_path, arguments):
    (tmp_path / "basin.toml").write_text('files = ["clean.csv"]', "utf-8")
    (tmp_path / "clean.csv").write_text(CLEAN, "utf-8")
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run_command("check", *arguments.split())[0] == 2
    assert run_command.error_codes[0] in (
        "utils.output_is_input",
        "reports.table_would_replace_record",
        "cli.file_exists",
    )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files


def test_names_are_escaped_in_page_and_table(tmp_path):
    columns = {"rain_<script>$x^$_mm": 1.0, "rain_b_mm": 0.0, "pet_mm": 0.0, "flow_m3s": 1.0, "event": "=1+1"}
    result = floodfan.check(pd.DataFrame(columns, pd.date_range("2020-07-01", periods=9)), name="<b>")
    result.save("checked")
    result.export("clean.csv")
    page = (tmp_path / "checked" / "report.html").read_text("utf-8")
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;$x^$" in page
    assert set(pd.read_csv("clean.csv").event) == {"'=1+1"}
