"""Parsing of delimited text and workbooks."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
import xlwt
from assertions import raises_input_error
from table_samples import HEADER, format_csv

from floodfan import read_basin
from floodfan.io.tables import parsing


@pytest.mark.parametrize("time_format", ["%Y-%m-%d %H:%M", "%Y年%m月%d日%H时", "%d.%m.%Y %H:%M", "%Y%m%d%H"])
def test_quotes_may_span_remark_lines_but_not_data_rows(read_csv_basin, time_format):
    def format_with_remarks(first, second):
        table = format_csv(lambda time: time.strftime(time_format), header=[*HEADER, "note"])
        return table.replace("12.25", f"12.25,{first}").replace(",88", f",88,{second}")

    with raises_input_error("tables.csv_invalid"):
        read_csv_basin(format_with_remarks('"', '"'))
    assert len(read_csv_basin(format_with_remarks('"checked,\nby boat, at 3.25 m"', '"again on\n2020-07-14"'))) == 6


def test_empty_cell_in_aligned_columns_is_missing(read_series):
    series = read_series("Date        Rain  Flow\n2016-02-27   1.0   4.0\n2016-02-28         5.0\n2016-02-29   3.0")
    np.testing.assert_array_equal(pd.DataFrame(series), [[1, 4], [np.nan, 5], [3, np.nan]])


HOURLY_TIMES = pd.date_range("2020-07-01 22:00", periods=4, freq="h")


def test_workbook_with_merged_headings_and_several_sheets_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "data.xlsx") as workbook:
        workbook.add_worksheet("说明").write_column(0, 0, ["资料说明", "由水文站整理"])
        rain = workbook.add_worksheet("雨量")
        river = workbook.add_worksheet("流量")
        date_format = workbook.add_format({"num_format": "yyyy/m/d"})
        clock_format = workbook.add_format({"num_format": "[h]:mm"})
        rain.write(0, 0, "某流域雨量表")
        rain.write_row(2, 0, ["日期", "时间", "雨量(mm)", "", "蒸发"])
        rain.write_row(3, 2, ["甲站", "乙站"])
        river.write_row(0, 1, ["时间", "流量"])
        for row, (hour, time) in enumerate(zip((22, 23, 24, 1), HOURLY_TIMES, strict=True)):
            if row in (0, 3):
                rain.write(4 + row, 0, date(2020, 7, 1 + (row == 3)), date_format)
            rain.write(4 + row, 1, timedelta(hours=hour), clock_format)
            rain.write_row(4 + row, 2, [row, 3 * row, 0.1])
            river.write_row(1 + row, 1, [int(f"{time:%Y%m%d%H}"), ["5", 6, "", 8.5][row]])
    basin = read_basin(tmp_path / "data.xlsx", area_km2=10)
    assert list(basin.times) == list(HOURLY_TIMES)
    assert basin.gauges == ("甲站", "乙站")
    np.testing.assert_array_equal([basin.rain_mm, basin.flow_m3s], [[0, 2, 4, 6], [5, 6, np.nan, 8.5]])
    assert basin.notes[0].code == "formats.table_unused"
    assert basin.notes[0].parameters["source"].parameters["sheet"] == "说明"


def test_xls_workbook_and_text_named_xls_are_read(tmp_path):
    workbook = xlwt.Workbook()
    style = xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm")
    sheet = workbook.add_sheet("1")
    for column, header in enumerate(["时间", "降雨", "蒸发"]):
        sheet.write(0, column, header)
        for row, time in enumerate(HOURLY_TIMES, 1):
            sheet.write(row, column, *([(time.to_pydatetime(), style), (row,), (0.1,)][column]))
    workbook.save(tmp_path / "real.xls")
    text = "时间\t降雨\t蒸发\n" + "".join(f"{time}\t{row}\t0.1\n" for row, time in enumerate(HOURLY_TIMES, 1))
    (tmp_path / "text.xls").write_text(text, "gbk")
    for name in ("real.xls", "text.xls"):
        basin = read_basin(tmp_path / name, area_km2=10)
        assert list(basin.times) == list(HOURLY_TIMES)
        assert list(basin.rain_mm) == [1, 2, 3, 4]


@pytest.mark.parametrize("cell", ["XFD1048576", "Z1048576", "XFD2"])
def test_workbook_with_distant_stray_cell_is_rejected_before_loading(tmp_path, cell):
    with xlsxwriter.Workbook(tmp_path / "data.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["time", "rain"])
        sheet.write(cell, "x")
    with raises_input_error("tables.sheet_too_large", last_cell=cell):
        read_basin(tmp_path / "data.xlsx", area_km2=1)


@pytest.mark.parametrize("separator", [",", "\t", " "])
@pytest.mark.parametrize("remark", ["checked", '"two\nlines"'])
@pytest.mark.parametrize("part_byte_count", [1, 40])
def test_table_parsed_in_parts_equals_table_parsed_whole(
    monkeypatch, set_thread_count, separator, remark, part_byte_count
):
    lines = [f"2020-07-{day:02d},{day / 4},{day},{remark}" for day in range(1, 21)]
    lines[5] = lines[6] = ""
    lines[9] = "2020-07-10,2.5"
    content = "\n".join([*lines, "", ""]).replace(",", separator).encode()
    expected = parsing._parse_csv(content, separator, 4, {1, 2}, ".")
    monkeypatch.setattr(parsing, "_PART_BYTE_COUNT", part_byte_count)
    set_thread_count(2)
    pd.testing.assert_frame_equal(parsing._parse_csv(content, separator, 4, {1, 2}, "."), expected)
