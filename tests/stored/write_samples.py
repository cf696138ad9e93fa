"""Write a small, synthetic scheme, state, set of rules and archive, each with its results at that time.

    PYTHONPATH=tests:benchmarks python tests/stored/write_samples.py format_5
    PYTHONPATH=tests:benchmarks python tests/stored/write_samples.py format_5 --archive
    PYTHONPATH=tests:benchmarks python tests/stored/write_samples.py rules_4 --rules

Run the first two once for each new format. The second adds the archive to the first one's directory. The third is for
a new format of rules alone. None replaces a file.
"""

from argparse import ArgumentParser
from pathlib import Path

import pandas as pd
from known_basins import AREA_KM2, SNOW, generate_snowy_table

import floodfan
from floodfan.demo.lake import lake
from floodfan.storage.rules import write_rules
from floodfan.storage.schemes import write_scheme
from floodfan.storage.states import write_state

FITTED_DAYS = 800
SETTINGS = {"structure": "extended", "fixed": SNOW, "sampler": {"chains": 4, "draws": 32}}
BASIN_CONFIG = f"""name = "合成 synthetic"
station_code = "00101"
area_km2 = {AREA_KM2}
files = ["river.csv"]
stamps = {{ rain = "start" }}
levels_m = {{ warning = 12.5 }}
rating = [{{ level_m = [10.0, 11.0, 14.0], flow_m3s = [0, 20, 300] }}]
"""


def issue_forecast(directory, archive_path=None):
    basin = floodfan.read_basin(directory / "basin.toml")
    scheme = floodfan.load(directory / "scheme")
    return scheme.forecast(basin, at=basin.times[-6], rain=["unknown", "40mm/1d"], archive=archive_path)


def write_archive(directory):
    if (archive_path := directory / "archive.db").exists():
        raise FileExistsError(archive_path)
    issue_forecast(directory, archive_path)


def write_samples(directory):
    directory.mkdir()  # fails if the format has its samples
    for name in ("scheme", "rules"):
        (directory / name).mkdir()
    generate_snowy_table(days=FITTED_DAYS + 100, seed=4).to_csv(directory / "river.csv")
    lake(years=3).to_csv(directory / "lake.csv")
    (directory / "basin.toml").write_text(BASIN_CONFIG, "utf-8")

    basin = floodfan.read_basin(directory / "basin.toml")
    scheme = floodfan.fit(basin.head(FITTED_DAYS), settings=SETTINGS)
    write_scheme(scheme, directory / "scheme")
    _, state = floodfan.simulate(scheme.record, scheme.parameters.value.to_dict(), return_state=True)
    write_state(state, directory / "state.npz")
    forecast = issue_forecast(directory)
    rules = floodfan.rules(directory / "lake.csv", lead="3d", classes=[3.2, 3.5], names="低,中,高", until="1992-12-31")
    write_rules(rules, directory / "rules")

    results = {
        "parameters": scheme.parameters.value,
        "forecast": forecast.table[["q05", "q50", "q95"]],
        "level": forecast.level_table.q50,
        "rules": rules.table[["english", "chinese"]],
        "classes": pd.Series(rules.forecast(directory / "lake.csv", at="1993-07-01").probabilities, name="chance"),
    }
    for name, table in results.items():
        table.to_csv(directory / f"gave_{name}.csv", index=False)


def write_rules_sample(directory):
    """Write readable rules for the synthetic lake's storage, whose record is long enough for monthly norms."""
    (directory / "rules").mkdir(parents=True)
    table = lake(years=5)
    table.assign(storage_m3=(2.3e9 * (table.pop("level_m") - 1)).round(-5)).to_csv(directory / "lake.csv")
    rules = floodfan.rules(directory / "lake.csv", lead="1d", classes=[5e9, 6e9], until="1994-12-31")
    write_rules(rules, directory / "rules")
    rules.table[["english", "chinese"]].to_csv(directory / "gave_rules.csv", index=False)
    forecast = rules.forecast(directory / "lake.csv", at="1995-07-01")
    forecast.table[["q05", "q50", "q95"]].to_csv(directory / "gave_forecast.csv", index=False)


parser = ArgumentParser()
parser.add_argument("directory_name")
parser.add_argument("--archive", action="store_true")
parser.add_argument("--rules", action="store_true")
arguments = parser.parse_args()
write = write_archive if arguments.archive else write_rules_sample if arguments.rules else write_samples
write(Path(__file__).with_name(arguments.directory_name))
