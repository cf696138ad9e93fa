"""The reference manual agrees with the code."""

import dataclasses
import re
import runpy
import tomllib
from pathlib import Path

import pytest

import floodfan
from floodfan.io.basin_config import read_basin_config
from floodfan.io.reservoir_config import read_reservoir
from floodfan.io.river_system import read_system_config
from floodfan.io.settings import read_settings
from floodfan.reports.summaries.verdict import WarningCode
from floodfan.verification.grades import Tolerances
from floodfan.workspace.settings import read_workspace_settings

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
REFERENCE_DIRECTORY = DOCS_DIRECTORY / "reference"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS_DIRECTORY / "generate_reference.py"))


@pytest.fixture(scope="module")
def page_texts():
    return {path.name: path.read_text("utf-8") for path in REFERENCE_DIRECTORY.glob("*.md")}


def find_toml_examples(text):
    return re.findall(r"```toml\n(.*?)```", text, re.DOTALL)


def test_generated_regions_are_current(generator, page_texts):
    stale_names = [name for name, text in page_texts.items() if generator["render_page"](text) != text]
    assert not stale_names, "Run: python docs/generate_reference.py"


def test_each_renderer_has_exactly_one_region(generator, page_texts):
    region_names = [match[2] for text in page_texts.values() for match in generator["REGION_PATTERN"].finditer(text)]
    assert sorted(region_names) == sorted(generator["RENDERERS"])


def test_every_configuration_key_has_a_description(generator):
    renderers = [
        renderer
        for renderer in generator["RENDERERS"].values()
        if getattr(renderer, "func", None) is generator["render_model"]
    ]
    assert renderers
    for model in {renderer.args[0] for renderer in renderers} - {Tolerances}:  # described on the page
        assert generator["read_field_descriptions"](model).keys() == model.model_fields.keys()


def test_attributes_in_class_docstrings_exist():
    public_classes = [value for name in floodfan.__all__ if dataclasses.is_dataclass(value := getattr(floodfan, name))]
    documented_count = 0
    for public_class in public_classes:
        section = public_class.__doc__.partition("Attributes:\n")[2]
        names = {name for line in re.findall(r"(?m)^    (\w[\w, ]*): ", section) for name in line.split(", ")}
        assert names <= {*dir(public_class), *(field.name for field in dataclasses.fields(public_class))}
        documented_count += len(names)
    assert documented_count > 0


def test_every_warning_code_is_documented(page_texts):
    assert [code for code in WarningCode if f"`{code.value}`" not in page_texts["warnings.md"]] == []


def test_configuration_examples_are_valid(page_texts, tmp_path):
    names = "basin", "settings", "reservoir", "system", "workspace"
    for name, example in zip(names, find_toml_examples(page_texts["configuration.md"]), strict=True):
        (tmp_path / f"{name}.toml").write_text(example, "utf-8")
    (tmp_path / "curve.csv").write_text("level_m,storage_m3\n100,0\n130,180000000\n", "utf-8")
    (tmp_path / "town").mkdir()
    (tmp_path / "town/basin.toml").write_text('files = ["town.csv"]', "utf-8")

    assert read_basin_config(tmp_path / "basin.toml").levels_m["warning"] == 151.5
    assert read_settings(tmp_path / "settings.toml", step_h=24).tolerances.peak_share == 0.3
    assert read_reservoir(tmp_path / "reservoir.toml").planning.max_level_m == 109
    assert read_system_config(tmp_path / "system.toml").topology.stations == ("Upper", "Dam", "Town")
    assert read_workspace_settings(tmp_path).zone == "+08:00"


@pytest.mark.parametrize("page_name", ["database.md", "exchange.md", "input_files.md"])
def test_basin_config_example_is_valid(page_texts, page_name, tmp_path):
    example = find_toml_examples(page_texts[page_name])[0]
    (tmp_path / "basin.toml").write_text(example, "utf-8")
    assert read_basin_config(tmp_path / "basin.toml").model_fields_set >= tomllib.loads(example).keys()
