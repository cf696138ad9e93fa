import io
import json
import os
from pathlib import Path

import pandas as pd
import pytest
from assertions import raises_input_error
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from floodfan.demo import RECORD
from floodfan.io.files import confine_paths, read_bytes, resolve_path
from floodfan.io.records import read_record
from floodfan.io.river_system import read_system
from floodfan.io.settings import read_settings
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, has_translation
from floodfan.workspace import reading_problems, uploads
from floodfan.workspace.job_runner import run_job
from floodfan.workspace.jobs import get_job
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.reading_options import ColumnMapping, ReadingOptions
from floodfan.workspace.scheme_fits import FitRequest, submit_fit
from floodfan.workspace.store import Workspace
from floodfan.workspace.upload_reading import find_reading
from floodfan.workspace.upload_sources import open_upload

TABLE = "time,rain_mm,pet_mm,flow_m3s\n2020-01-01,0,1,5\n2020-01-02,9,1,7\n2020-01-03,0,1,6\n"
STATION = '[[stations]]\nname = "A"\narea_km2 = 100\n'
CURVE = "level_m,storage_m3\n100,0\n110,5000000\n120,20000000\n"
# Each has one key that can name a file, with PATH in place of its value.
TOML_TEMPLATES = [
    "files = [PATH]",
    "files = [{ path = PATH }]",
    "rating = PATH",
    "outline = PATH",
    'subbasins = [{ name = "A", area_km2 = 100, outline = PATH }]',
    "reservoir = PATH",
    "reservoir = { curve = PATH }",
    *(f'name = "Dam"\n{key} = PATH' for key in ("curve", "capacity", "gated_capacity", "spillway")),
    "floods = PATH",
    "fixed_from = PATH",
    f"{STATION}data = PATH",
    f"{STATION}files = [PATH]",
    f'{STATION}data = "a.csv"\nsettings = PATH',
    f'{STATION}data = "a.csv"\nrating = PATH',
    f'{STATION.replace("stations", "reservoirs")}data = "a.csv"\ncurve = PATH',
]


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace", create=True)


def create_upload(workspace, files, /, **options):
    contents = [(name, text.encode() if isinstance(text, str) else text) for name, text in files.items()]
    return uploads.create_upload(workspace, "test", contents, options=ReadingOptions(**{"area_km2": 100} | options))


def read_upload(workspace, files, /, **options):
    upload = create_upload(workspace, files, **options)
    assert run_job(workspace, upload.job_id).status == "done"
    return find_reading(workspace, upload.id)


def read_all_sources(workspace, upload):
    with open_upload(workspace, upload.id, upload.options) as source:
        if path := source.find_toml("system"):
            return read_system(path)
        read_settings(source.get_fit_settings(), step_h=24)
        return read_record(source.build_config())


@pytest.mark.parametrize("template", TOML_TEMPLATES)
def test_no_key_reaches_a_file_outside_the_upload(workspace, tmp_path, template):
    (tmp_path / "outside.csv").write_text(TABLE)
    for path in str(tmp_path / "outside.csv"), "../../../outside.csv", "../../../*.csv", "../missing.csv":
        upload = create_upload(workspace, {"a.csv": TABLE, "a.toml": template.replace("PATH", json.dumps(path))})
        with raises_input_error("formats.path_not_confined") as raised:
            read_all_sources(workspace, upload)
        assert "outside.csv" not in str(raised.value)
        assert str(tmp_path) not in str(raised.value)


@pytest.mark.parametrize(
    "text", ["C:/a.csv", "C:a.csv", r"\\host\share\a", "//host/share/a", r"..\a", "NUL", "a/con.csv", "a.csv:b", "a\0"]
)
def test_windows_paths_are_refused_on_every_system(tmp_path, text):
    with confine_paths(tmp_path), raises_input_error("formats.path_not_confined"):
        resolve_path(tmp_path, text)


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "*", ":", " ", "呈"]), max_size=8).map("".join))
def test_any_accepted_path_stays_in_the_root(text):
    root = Path("upload").absolute()
    with confine_paths(root):
        try:
            path = resolve_path(root, text)
        except InputError as error:
            assert error.code == "formats.path_not_confined"
        else:
            assert Path(os.path.normpath(path)).is_relative_to(root)


def test_reader_that_skips_resolve_path_is_still_confined(tmp_path):
    (tmp_path / "outside.csv").write_text(TABLE)
    with confine_paths(tmp_path / "upload"), raises_input_error("formats.path_not_confined"):
        read_bytes(tmp_path / "outside.csv")


@pytest.mark.parametrize("prefix", ["", STATION])
def test_database_is_refused(workspace, prefix):
    upload = create_upload(workspace, {"a.toml": prefix + 'database = { url = "a.db", rain = ["1"] }', "a.db": ""})
    with raises_input_error("formats.database_not_confined"):
        read_all_sources(workspace, upload)


def test_netcdf_is_refused(workspace):
    with raises_input_error("formats.netcdf_not_confined"):
        read_all_sources(workspace, create_upload(workspace, {"a.nc": b"\x89HDF\r\n\x1a\n"}))


@pytest.mark.parametrize("name", ["../a.csv", "/a.csv", r"a\b.csv", "C:a.csv", "aux.csv", "a.csv ", "a" * 121, "a//b"])
def test_unsafe_file_name_is_refused(workspace, name):
    with raises_input_error("building.file_name_invalid"):
        create_upload(workspace, {name: TABLE})
    assert list(workspace.directory.glob("uploads/*")) == []


@pytest.mark.parametrize("names", [("a.csv", "A.CSV"), ("a", "a/b.csv"), ("a/b.csv", "a")])
def test_colliding_file_names_are_refused(workspace, names):
    with raises_input_error("building.file_name_repeated"):
        create_upload(workspace, dict.fromkeys(names, TABLE))


def test_file_count_is_limited(workspace):
    with raises_input_error("building.upload_too_large"):
        create_upload(workspace, {f"{number}.csv": "" for number in range(201)})


def test_deletion_frees_the_stored_size(workspace, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_TOTAL_MB", 1.5 * len(TABLE) / 1e6)
    upload = create_upload(workspace, {"a.csv": TABLE})
    with raises_input_error("building.storage_full"):
        create_upload(workspace, {"b.csv": TABLE})
    uploads.delete_upload(workspace, "test", upload.id)
    assert list(workspace.directory.glob("uploads/*")) == []
    assert create_upload(workspace, {"b.csv": TABLE}).file_names == ["b.csv"]


@pytest.mark.parametrize(
    ("text", "field", "options"),
    [
        (
            TABLE.replace("2020-01-01", "01/02/2020")
            .replace("2020-01-02", "02/02/2020")
            .replace("2020-01-03", "03/02/2020"),
            "dates",
            {"dates": "day_first"},
        ),
        (TABLE.replace(",6\n", ",-7\n"), "missing", {"missing": [-7]}),
        (TABLE + "2020-01-03,0,1,8\n", "two_values", {"two_values": "last"}),
        (TABLE.replace("pet_mm", "temp_c"), "latitude", {"latitude": 30}),
        (
            TABLE.replace("flow_m3s", "GZ_in"),
            "columns",
            {"files": [{"name": "a.csv", "columns": [{"header": "GZ_in", "meaning": "flow", "unit": "l/s"}]}]},
        ),
    ],
)
def test_problem_names_the_field_that_resolves_it(workspace, text, field, options):
    reading = read_upload(workspace, {"a.csv": text})
    assert reading.problem.field == field
    assert "toml" not in reading.problem.text.en + reading.problem.text.zh
    assert reading.previews[0].sheets[0].rows[1] == [text.partition("\n")[0]]
    assert str(workspace.directory) not in reading.model_dump_json()
    assert len(read_upload(workspace, {"a.csv": text}, **options).stations) == 1


@pytest.mark.parametrize(
    ("meaning", "unit", "gauge", "series", "expected_value"),
    [
        ("flow", "l/s", None, "flow_m3s", 0.005),
        ("level", "cm", None, "level_m", 0.05),
        ("rain", "0.1mm", "呈村", "rain_呈村_mm", 0.5),
        ("upstream", "m3/s", "Dam", "upstream_Dam_m3s", 5),
        ("temp", "°C", None, "temp_c", 5),
    ],
)
def test_mapped_column_is_converted(workspace, meaning, unit, gauge, series, expected_value):
    column = {"header": "X1", "meaning": meaning, "unit": unit, "gauge": gauge}
    files = [{"name": "a.csv", "columns": [column]}]
    upload = create_upload(workspace, {"a.csv": TABLE.replace("flow_m3s", "X1")}, files=files)
    assert read_all_sources(workspace, upload).table[series].iloc[0] == pytest.approx(expected_value)


@pytest.mark.parametrize(
    ("options", "has_note"), [({"rain_shift_h": 24}, True), ({"zone": "Europe/Berlin"}, True), ({"zone": "UTC"}, False)]
)
def test_clock_correction_that_blocks_later_tables_is_noted_before_the_fit(workspace, options, has_note):
    notes = read_upload(workspace, {"a.csv": TABLE}, **options).notes
    assert (LocalizedText.render(Message("building.clock_correction")) in notes) == has_note


def test_mapping_of_a_series_requires_its_unit():
    with pytest.raises(ValidationError):
        ColumnMapping(header="Q (l/s)", meaning="flow")


def test_every_field_has_a_label():
    assert [name for name in reading_problems._NAMES_BY_FIELD if not has_translation(f"building.field_{name}")] == []


def test_workbook_is_previewed_by_sheet(workspace):
    content = io.BytesIO()
    with pd.ExcelWriter(content, engine="xlsxwriter") as writer:
        pd.read_csv(io.StringIO(TABLE)).to_excel(writer, sheet_name="逐日", index=False)
    reading = read_upload(workspace, {"a.xlsx": content.getvalue()}, sheet="other")
    assert reading.problem.field == "sheet"
    assert reading.previews[0].sheet_names == ["逐日"]
    assert reading.previews[0].sheets[0].rows[2] == ["2020-01-01", "0", "1", "5"]


def test_unrecognised_file_among_several_is_marked(workspace):
    reading = read_upload(workspace, {"a.csv": TABLE, "notes.txt": "name,code\nA,1\n"})
    assert [(preview.name, preview.is_used) for preview in reading.previews] == [("notes.txt", False), ("a.csv", True)]


def test_reservoir_needs_no_basin_toml(workspace):
    files = {"a.csv": TABLE, "curve.csv": CURVE, "dam.toml": 'name = "Dam"\ncurve = "curve.csv"'}
    record = read_all_sources(workspace, create_upload(workspace, files))
    assert record.timeline.config.reservoir.curve.level_m == [100, 110, 120]
    assert [path.name for path in record.files] == ["a.csv"]


def test_system_is_read_from_a_directory(workspace):
    reading = read_upload(workspace, {"river/system.toml": f'{STATION}data = "data/a.csv"', "river/data/a.csv": TABLE})
    assert reading.is_system
    assert [station.name for station in reading.stations] == ["A"]


def test_new_options_supersede_a_pending_reading(workspace):
    upload = create_upload(workspace, {"a.csv": TABLE})
    uploads.set_reading_options(workspace, "test", upload.id, ReadingOptions(area_km2=200))
    assert run_job(workspace, upload.job_id).status == "cancelled"
    assert find_reading(workspace, upload.id) is None


def test_fit_requires_a_reading_and_keeps_its_upload(workspace):
    upload = create_upload(workspace, {"a.csv": "".join(RECORD.read_text().splitlines(True)[:400])}, area_km2=1944)
    with raises_input_error("building.upload_not_ready"):
        submit_fit(workspace, "test", upload.id, FitRequest())
    run_job(workspace, upload.job_id)
    job = submit_fit(workspace, "test", upload.id, FitRequest())
    with raises_input_error("building.upload_in_use"):
        uploads.delete_upload(workspace, "test", upload.id)
    assert get_job(workspace, job.id).status == "queued"
