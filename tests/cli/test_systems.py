import json

import pandas as pd
import pytest

from floodfan.utils import atomic_write


@pytest.fixture(scope="module")
def schemes_directory(system_scheme, tmp_path_factory):
    directory = tmp_path_factory.mktemp("system") / "schemes"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("floodfan.reports.pages.render_scheme_page", lambda scheme, system_name: "")
        system_scheme.save(directory)
    return directory


def test_forecast_is_archived_reviewed_and_reproduced(
    run_command, schemes_directory, system_path, system_forecast, tmp_path
):
    options = "--at", system_forecast.issued, "--archive", tmp_path / "archive"
    assert run_command("forecast", schemes_directory, system_path, *options, "--out", tmp_path / "now")[0] == 0
    table = pd.read_csv(tmp_path / "now/forecast.csv", encoding="utf-8-sig")
    assert list(table.q50) == pytest.approx(list(system_forecast.table.q50), rel=1e-4)
    assert run_command("archive", tmp_path / "archive", "--out", tmp_path / "grades.csv")[0] == 0
    assert list(pd.read_csv(tmp_path / "grades.csv", encoding="utf-8-sig").station) == list(system_forecast.stations)
    assert run_command("archive", tmp_path / "archive", "--undo", 1)[0] == 2
    assert run_command.error_codes == ["systems.archive_station_required"]
    assert (
        run_command(
            "archive",
            tmp_path / "archive",
            "--station",
            "town",
            "--observations",
            "--from",
            system_forecast.issued,
            "--out",
            tmp_path / "rows.csv",
        )[0]
        == 0
    )
    assert "flow_m3s" in set(pd.read_csv(tmp_path / "rows.csv").variable)


def test_hindcast_has_a_column_for_the_station(run_command, schemes_directory, system_path, tmp_path):
    arguments = (
        "hindcast",
        schemes_directory,
        system_path,
        "--from",
        "2002-06-22",
        "--leads",
        "6h",
        "--out",
        tmp_path / "h.csv",
    )
    assert run_command(*arguments)[0] == 0
    table = pd.read_csv(tmp_path / "h.csv", encoding="utf-8-sig")
    assert list(table)[:5] == ["station", "issued", "lead_h", "valid", "observed"]
    assert table.groupby("station").size().nunique() == 1


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("fit", "{system}", "--area", "5"), "systems.option_not_for_system"),
        (
            ("fit", "{directory}/Spring.csv", "--area", "400", "--scheduler", "tcp://127.0.0.1:1"),
            "systems.scheduler_without_system",
        ),
        (("fit", "{directory}/Spring.csv", "--area", "400", "--donor", "{schemes}"), "systems.station_scheme_required"),
        (("forecast", "{schemes}", "{system}", "--threshold", "5"), "systems.option_not_for_system"),
        (("forecast", "{schemes}", "{directory}/Town.csv"), "systems.system_required"),
        (("forecast", "{schemes}/stations/Spring", "{system}"), "systems.basin_required"),
        (("forecast", "{schemes}/stations/Town", "{directory}/Town.csv"), "systems.scheme_needs_system"),
        (("floods", "{schemes}", "{system}"), "systems.station_scheme_required"),
        (("route", "{system}", "{directory}/Dam.csv", "--level", "118", "--release", "free"), "systems.basin_required"),
    ],
)
def test_wrong_combination_is_refused(run_command, schemes_directory, system_path, tmp_path, arguments, code):
    paths = {"system": system_path, "directory": system_path.parent, "schemes": schemes_directory}
    assert run_command(*(argument.format(**paths) for argument in arguments), "--out", tmp_path / "out")[0] == 2
    assert code in run_command.error_codes
    assert not list(tmp_path.iterdir())


def test_saving_removes_a_dropped_station_and_keeps_the_users_files(system_forecast, tmp_path):
    system_forecast.save(tmp_path)
    (tmp_path / "stations/Town/notes.txt").touch()
    (tmp_path / "stations/Spring").rename(tmp_path / "stations/Old")
    path = tmp_path / "system_forecast.json"
    path.write_text(path.read_text("utf-8").replace('"Spring"', '"Old"'), "utf-8")
    system_forecast.save(tmp_path)
    assert not list((tmp_path / "stations/Old").iterdir())
    assert (tmp_path / "stations/Town/notes.txt").exists()
    assert json.loads((tmp_path / "stations/Spring/forecast.json").read_bytes())["basin"] == "Spring"


def test_interrupted_commit_of_nested_files_is_finished(tmp_path, monkeypatch):
    kind = atomic_write.DirectoryKind(None, ("index.json", "stations/A/x.csv", "stations/B/x.csv"), b"floodfan")

    def write_output(station):
        with kind.write_atomically(tmp_path / "out") as directory:
            (directory / "index.json").write_text(f"floodfan {station}")
            (directory / "stations" / station).mkdir(parents=True)
            (directory / "stations" / station / "x.csv").write_text(station)

    def interrupt(*_):
        raise KeyboardInterrupt

    write_output("A")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pathlib.Path.replace", interrupt)
        write_output("B")
    atomic_write.recover_pending_commit(tmp_path / "out")
    assert (tmp_path / "out/index.json").read_text() == "floodfan B"
    assert [path.read_text() for path in tmp_path.glob("out/stations/*/x.csv")] == ["B"]
