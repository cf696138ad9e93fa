import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import synthetic_systems
from assertions import list_codes
from filelock import FileLock
from hypothesis import settings
from known_basins import AREA_KM2, generate_known_table, replace_rain_with_gauges

import floodfan
from floodfan.cli.main import main
from floodfan.cli.terminal import print_error
from floodfan.storage.migration_cache import CACHE_ENVIRONMENT_VARIABLE
from floodfan.utils.messages import Message

pytest_plugins = ["console_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Prefixes of node IDs, in the order in which xdist assigns their files. While one worker runs the manual and compiles
# the model's kernels, the other runs tests that need none of them. It then fits `scheme`, which the manual does not
# use, so neither worker waits for its lock. The other slow files follow, so that none of them starts last.
PRIORITY_PREFIXES = (
    "tests/test_docs.py",
    "tests/trees/",
    "tests/inference/",
    "tests/cli/test_commands.py",
    "tests/server/",
    "tests/workspace/",
    "tests/calibration/",
    "tests/forecasting/",
    "tests/operations/",
)


def pytest_collection_modifyitems(items):
    def get_priority(item):
        indices = (index for index, prefix in enumerate(PRIORITY_PREFIXES) if item.nodeid.startswith(prefix))
        return next(indices, len(PRIORITY_PREFIXES))

    items.sort(key=get_priority)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """The temporary directory that all processes of a test run share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session", autouse=True)
def session_cache(shared_directory):
    """A stored scheme is migrated once in a test run, and outside tests/stored."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_ENVIRONMENT_VARIABLE, str(shared_directory / "cache"))
        yield


@pytest.fixture(scope="session")
def table():
    """Five synthetic years at 6 hours. The scheme is fitted on the first three."""
    return generate_known_table(days=5 * 365, step_h=6, seed=1)


@pytest.fixture(scope="session")
def basin(table):
    return floodfan.read_basin(table, area_km2=AREA_KM2, name="synthetic")


@pytest.fixture(scope="session")
def daily_table():
    """Two synthetic years at 24 hours: a tenth of the steps of `table`."""
    return generate_known_table(days=730, step_h=24, seed=2)


@pytest.fixture(scope="session")
def daily_basin(daily_table):
    return floodfan.read_basin(daily_table, area_km2=AREA_KM2)


@pytest.fixture(scope="session")
def scheme(basin, shared_directory):
    """Fitted by one process, and pickled for the others, so that it does not depend on the codecs under test."""
    path = shared_directory / "scheme.pickle"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(floodfan.fit(basin.until("2003-12-31 18:00"), seed=3)))
        return pickle.loads(path.read_bytes())


@pytest.fixture(scope="session")
def scheme_directory(scheme, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "scheme"
    scheme.save(directory)
    return directory


@pytest.fixture(scope="session")
def stored_scheme_directory():
    return Path(__file__).parent / "stored" / "format_1" / "scheme"


@pytest.fixture(scope="session")
def stored_scheme(stored_scheme_directory):
    """A daily synthetic scheme, migrated from format 1. Its record is the first 800 rows of river.csv beside it."""
    return floodfan.load(stored_scheme_directory)


@pytest.fixture
def stub_learner(stored_scheme, monkeypatch, tmp_path_factory):
    """Migrate with the forecast model of `stored_scheme`, into an empty cache. Return the record of each migration."""
    records = []

    def fit_forecaster(record, settings, member_parameters, seed, *, is_short=False):
        records.append(record)
        fields = {"record": record, "member_parameters": member_parameters, "seed": seed, "checkpoints": None}
        return replace(stored_scheme.forecaster, **fields)

    monkeypatch.setattr("floodfan.fitting.pipeline.fit_forecaster", fit_forecaster)
    monkeypatch.setenv(CACHE_ENVIRONMENT_VARIABLE, str(tmp_path_factory.mktemp("cache")))
    return records


@pytest.fixture
def stub_optimizer(monkeypatch):
    """Fit with the pre-trained weights as they are, for tests that do not depend on the error model's skill."""
    from fit_stubs import patch_optimizers  # it imports JAX

    patch_optimizers(monkeypatch)


@pytest.fixture(scope="session")
def gauged_river(stored_scheme_directory):
    """The table of `stored_scheme`, with five rain gauges in place of its rain."""
    river = pd.read_csv(stored_scheme_directory.parent / "river.csv", index_col="time", parse_dates=True)
    return replace_rain_with_gauges(river, ["A", "B", "C", "呈村", "5"])


@pytest.fixture(scope="session")
def gauged_scheme(stored_scheme, gauged_river):
    """`stored_scheme`, as if its record were the start of `gauged_river`."""
    record = stored_scheme.record
    gauged = floodfan.read_basin(gauged_river[: len(record)], area_km2=record.area_km2)
    record = replace(record, rain_mm=gauged.rain_mm, gauges=gauged.gauges, gauge_rain_mm=gauged.gauge_rain_mm)
    return replace(stored_scheme, forecaster=replace(stored_scheme.forecaster, record=record))


@pytest.fixture(scope="session")
def rising_time(table):
    """A time after the scheme's record, on the rising limb of the largest flood there."""
    return table.index[table.index.get_loc(table.flow_m3s["2004":].idxmax()) - 2]


@pytest.fixture(scope="session")
def river_tables():
    return synthetic_systems.generate_tables()


@pytest.fixture(scope="session")
def system_path(river_tables, tmp_path_factory):
    return synthetic_systems.write_system(tmp_path_factory.mktemp("river"), river_tables)


@pytest.fixture(scope="session")
def river_system(system_path):
    """Spring drains to the reservoir Dam, which with 呈村 drains to Town. It is synthetic, at 3 hours."""
    return floodfan.read_system(system_path)


@pytest.fixture(scope="session")
def system_scheme(river_system):
    return synthetic_systems.build_schemes(river_system)


@pytest.fixture(scope="session")
def system_flood_time(river_tables):
    """A time after the record of `system_scheme`, at which 呈村 has its highest flow, and Town is rising."""
    return river_tables["呈村"].flow_m3s["2002-03-05":"2002-06-15"].idxmax()


@pytest.fixture(scope="session")
def system_forecast(system_scheme, river_system, system_flood_time):
    return system_scheme.forecast(river_system, at=system_flood_time)


@pytest.fixture
def write_basin_config(tmp_path):
    """Write a basin.toml, and tables or texts as the CSV files that it names."""

    def write_files(toml, **files):
        for name, content in files.items():
            text = content if isinstance(content, str) else content.to_csv(index=content.index.name == "time")
            (tmp_path / f"{name}.csv").write_text(text, "utf-8")
        files_line = f"files = {[f'{name}.csv' for name in files]}\n" if files and "files" not in toml else ""
        (tmp_path / "basin.toml").write_text(f"area_km2 = 300\n{files_line}{toml}", "utf-8")
        return tmp_path / "basin.toml"

    return write_files


@pytest.fixture
def set_thread_count(monkeypatch):
    return lambda count: monkeypatch.setattr("floodfan.utils.threads._THREAD_COUNT", count)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Run the command in this process, and return its exit code, output and errors.

    Afterwards `error_codes` has the codes of its error, and `printed` the parameters of each message that it printed,
    by code.
    """
    rendered_texts = []
    original_render = Message.render

    def record_render(message, language=None):
        text = original_render(message, language)
        rendered_texts.append(text)
        return text

    def record_error(message):
        run_main.error_codes = list_codes([message])
        print_error(message)

    def run_main(*arguments):
        run_main.error_codes = []
        rendered_texts.clear()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
            patch.setattr(Message, "render", record_render)
            patch.setattr("floodfan.cli.main.print_error", record_error)
            patch.setattr(sys, "argv", ["floodfan", *map(str, arguments)])
            main()
        floodfan.use_language("en")  # a real command's language ends with its process
        output, errors = capsys.readouterr()
        run_main.printed = {text.code: text.parameters for text in rendered_texts if text in output + errors}
        return exit_info.value.code, output, errors

    return run_main
