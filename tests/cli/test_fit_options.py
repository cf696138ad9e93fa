"""How the options of `fit` reach the function. No scheme is fitted."""

from pathlib import Path

import pytest
from known_basins import TRUTH

import floodfan
from floodfan.io.settings import read_settings
from floodfan.utils.messages import Message


@pytest.fixture
def run_fit(run_command, stored_scheme_directory, tmp_path, monkeypatch):
    """Return a function that runs the command, and returns the keywords that `floodfan.fit` received, if it did."""
    keywords = {}

    def record_keywords(basin, **options):
        keywords.update(options)
        raise floodfan.InputError(Message.from_text("stub"))

    def run(*arguments):
        run_command("fit", stored_scheme_directory.parent / "river.csv", "--area", 300, "--out", "scheme", *arguments)
        return keywords

    monkeypatch.setattr(floodfan, "fit", record_keywords)
    monkeypatch.chdir(tmp_path)
    return run


def test_donor_is_repeatable(run_fit):
    assert run_fit("--donor", "north", "--donor", "south")["donors"] == [Path("north"), Path("south")]


def test_options_override_a_settings_file_in_another_directory(run_fit):
    Path("set.toml").write_text("\n".join(f"{name} = {value}" for name, value in TRUTH.items()), "utf-8")
    Path("config").mkdir()
    Path("config/list.csv").write_text("start,end\n2002-05-01,2002-05-09\n", "utf-8")
    Path("config/fit.toml").write_text('structure = "extended"\nfixed_from = "none.csv"\nfloods = "list.csv"', "utf-8")
    keywords = run_fit("--settings", "config/fit.toml", "--structure", "textbook", "--parameters", "set.toml")
    settings = read_settings(keywords["settings"], step_h=24)
    assert settings.structure == "textbook"
    assert settings.fixed == TRUTH
    assert len(settings.floods) == 1
