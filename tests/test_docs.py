import inspect
import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import typer

import floodfan
from floodfan.cli.main import app
from floodfan.demo.synthetic import TRUE_PARAMETERS
from floodfan.io.river_system import read_system_config

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
GUIDE = DOCS / "guide"
REFERENCE = DOCS / "reference"
METHODS = DOCS / "methods"
PAGES = [*ROOT.glob("README*.md"), *DOCS.rglob("*.md")]


def read_code_blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_every_link_resolves():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ], f"{page.name}: {target}#{anchor}"


def test_source_cites_only_existing_pages():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    cited = {path for source in sources for path in re.findall(r"docs/[\w/]+\.md", source.read_text("utf-8"))}
    assert cited
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_index_links_every_page():
    index = (DOCS / "README.md").read_text("utf-8")
    paths = [page.relative_to(DOCS).as_posix() for page in DOCS.glob("*/**/*.md")]
    assert [path for path in paths if f"({path})" not in index] == []


@pytest.mark.parametrize("page", sorted(GUIDE.glob("*.md")), ids=lambda page: page.stem)
def test_chinese_guide_has_the_same_examples(page):
    english, chinese = (
        [block for block in read_code_blocks(path) if block[0] != "text"] for path in (page, GUIDE / "zh" / page.name)
    )
    assert chinese == english


def test_architecture_lists_every_package_and_only_existing_files():
    page, source = (METHODS / "architecture.md").read_text("utf-8"), Path(floodfan.__file__).parent
    assert [
        path.name for path in source.iterdir() if (path / "__init__.py").exists() and f"`{path.name}/`" not in page
    ] == []
    assert [name for name in re.findall(r"`((?!tests)\w+/[\w/]+\.py)`", page) if not (source / name).exists()] == []


def test_manual_lists_every_option_and_public_name_and_no_unknown_option():
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"workspace {name}": command for name, command in commands.pop("workspace").commands.items()}
    options = {name: {flag for option in command.params for flag in option.opts} for name, command in commands.items()}
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    for name, rest in re.findall(rf"floodfan ({'|'.join(commands)}) ([^`\n]*)", text):
        assert set(re.findall(r"--[a-z-]+", rest)) <= options[name], f"floodfan {name} {rest}"
    assert [flag for flag in set().union(*options.values()) if flag.startswith("--") and flag not in text] == []
    assert [name for name in floodfan.__all__ if name not in (REFERENCE / "python.md").read_text("utf-8")] == []


def test_every_public_function_has_a_readable_signature():
    functions = [value for name in floodfan.__all__ if inspect.isfunction(value := getattr(floodfan, name))]
    assert "plot" in [function.__name__ for function in functions]
    assert all(isinstance(inspect.signature(function), inspect.Signature) for function in functions)


@pytest.fixture(scope="module")
def scheme_cache():
    return {}


@pytest.fixture
def run_page(run_command, scheme_cache, tmp_path_factory, monkeypatch):
    """Run a page's code blocks after the demo. Return their namespace, and the messages that their commands printed.

    A TOML block is saved under the name in its first line. A scheme that another page has fitted is reused. A test
    lists its stub fixtures after this one, so that the demo runs without them.
    """
    original_fit = floodfan.fit
    directory = tmp_path_factory.getbasetemp() / "manual"

    def fit_once(basin, *, settings=None, **options):
        if isinstance(basin, floodfan.RiverSystem):
            return original_fit(basin, settings=settings, **options)
        key = basin.period, basin.area_km2, settings
        if key not in scheme_cache:
            scheme_cache[key] = original_fit(basin, settings=settings, **options)
        return scheme_cache[key]

    def run_blocks(page):
        namespace = {}
        printed = {}
        for language, code in read_code_blocks(page):
            if language == "python":
                exec(code, namespace)
            elif language == "toml":
                Path(code.splitlines()[0].removeprefix("# ")).write_text(code, "utf-8")
            for line in code.splitlines() if language == "sh" else ():
                if line != "floodfan demo":
                    exit_code, _, errors = run_command(*shlex.split(line)[1:])
                    assert exit_code == 0, f"{line}: {errors}"
                    printed |= run_command.printed
        return namespace, printed

    directory.mkdir(exist_ok=True)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(floodfan, "fit", fit_once)
    if not Path("floodfan-demo").exists():
        assert run_command("demo")[0] == 0
        assert run_command.printed["cli.demo_observed_peak"]["flow_m3s"] == pytest.approx(1314, abs=0.5)
    yield run_blocks
    floodfan.use_language("en")


def test_every_runnable_page_has_a_test():
    runnable = {
        page for page in PAGES if page.parent.name != "zh" and {"sh", "python"} & dict(read_code_blocks(page)).keys()
    }
    calls = re.findall(r'run_page\((\w+) / "([\w.]+)"', Path(__file__).read_text("utf-8"))
    assert runnable == {globals()[directory] / name for directory, name in calls}


def test_pool_inflow_example_recovers_its_peak(run_page):
    namespace, _ = run_page(METHODS / "reservoirs.md")
    assert pd.Series(namespace["basin"].flow_m3s).max() == pytest.approx(320, rel=0.03)


def test_workspace_example_runs_a_what_if(run_page):
    namespace, _ = run_page(REFERENCE / "console.md")
    (what_if,) = namespace["what_ifs"].list_what_ifs(namespace["workspace"], "forecaster_1", namespace["creek"].id)
    assert sum(what_if.forecast.rain_mm[0]) == 80


def test_reservoir_guide_routes_a_forecast_and_covers_the_town_peak(run_page):
    namespace, _ = run_page(GUIDE / "reservoirs.md")
    observed_m3s = pd.read_csv("floodfan-demo/river/Town.csv", index_col="time").flow_m3s["2002-02-09 18":"2002-02-12"]
    peak_m3s = json.loads(Path("river/stations/Town/forecast.json").read_bytes())["peak_m3s"]
    assert peak_m3s["q05"] < observed_m3s.max() < peak_m3s["q95"]
    assert namespace["forecast"]["Town"].chance_above(300) > 0.5
    assert list(pd.read_csv("river/stations/Dam/plans.csv").plan) == ["recommended", "rules"]
    assert "Synthetic" in Path("floodfan-demo/river/forecast/bulletin.html").read_text("utf-8")
    assert len(pd.read_csv("routed/plans.csv")) == 3
    assert pd.read_csv("routed/limits.csv", index_col=0).chance["flood_limit"] > 0.9
    Path("curve.csv").write_text("level_m,storage_m3\n100,0\n130,180000000\n", "utf-8")
    assert read_system_config(Path("system.toml")).topology.stations == ("Upper", "Dam", "Town")


def test_readme_forecast_agrees_with_that_of_the_shipped_scheme(run_page):
    _, printed = run_page(ROOT / "README.md")
    assert "reports.flow_out_of_range" in printed
    peak_m3s, demo_peak_m3s = (
        json.loads(Path(name, "forecast.json").read_bytes())["peak_m3s"]
        for name in ("forecast", "floodfan-demo/forecast")
    )
    # Another processor gives other draws, and the 95% quantile differs by up to 9% between fits.
    assert peak_m3s == pytest.approx(demo_peak_m3s, rel=0.15)  # else run floodfan.demo.scheme_data
    assert peak_m3s["q05"] > 340
    assert 549 < peak_m3s["q50"] < peak_m3s["q95"] < 3.6 * peak_m3s["q05"]
    # The observed peak is 2.4 times the largest in the fit. It is above the 95% quantile, but not above every member.
    assert pd.read_csv("forecast/members.csv", index_col="valid").max(axis=None) > 1314
    assert floodfan.load("scheme").posterior.converged
    assert Path("forecast/bulletin.html").exists()
    assert "synthetic" in Path("floodfan-demo/lake-forecast/report.html").read_text("utf-8")


def test_chinese_readme_writes_chinese_bulletin(run_page):
    run_page(ROOT / "README.zh.md")
    assert "洪水预报简报" in Path("预报/bulletin.html").read_text("utf-8")


def test_chinese_guide_shows_a_readable_table(tmp_path):
    rows = re.findall(r"(?m)^\| ((?:时间|2020年).*) \|$", (GUIDE / "zh/own_data.md").read_text("utf-8"))
    (tmp_path / "表.csv").write_text("\n".join(rows).replace(" | ", ","), "gb18030")
    assert floodfan.read_basin(tmp_path / "表.csv", area_km2=290).level_m.tolist() == [151.32, 151.47]


def test_first_forecast_is_cautioned_and_compares_scenarios(run_page):
    namespace, printed = run_page(GUIDE / "first_forecast.md")
    assert "reports.flow_out_of_range" in printed
    assert len(pd.read_csv("scenarios/scenarios.csv")) == 3
    assert namespace["forecast"].chance_above(549) > 0.8


def test_warning_flows_give_a_color(run_page):
    _, printed = run_page(GUIDE / "own_data.md")
    assert "reports.check_passed" in printed
    assert "yellow" in printed["bulletin.color_likely"]["color"].code


def test_leaf_river_scheme_has_no_grade_but_beats_persistence(run_page):
    _, printed = run_page(GUIDE / "build_scheme.md")
    assert "reports.simulation_ungraded" in printed
    scores = floodfan.load("scheme").trial.scores
    assert (scores.crps_m3s < scores.persistence_crps_m3s).all()
    assert set(pd.read_csv("hindcast.csv").lead_h) == {24, 72}


def test_cycle_without_console_is_archived_and_exported(run_page):
    run_page(GUIDE / "on_duty.md")
    assert len(floodfan.Archive("station.db").review()) == 1
    assert Path("now.nc").exists()


def test_manual_override_is_reported(run_page):
    _, printed = run_page(REFERENCE / "commands.md")
    assert printed["reports.soil_overridden"]["value"] == 0.9


def test_rulings_are_reported_and_saved(run_page):
    _, printed = run_page(REFERENCE / "warnings.md")
    assert {"suspects.accepted_by_user", "suspects.rejected_by_user"} <= printed.keys()
    decisions = pd.read_csv("overruled/suspect_values.csv").decision.value_counts()
    assert (decisions["rejected_by_user"], decisions["accepted_by_user"]) == (1, 4)


def test_cycle_is_archived_edited_and_reproduced(run_page):
    run_page(REFERENCE / "archive.md")
    assert list(pd.read_csv("observations.csv").query("variable == 'flow_m3s'").action) == ["add", "delete", "undo"]
    assert len(pd.read_csv("grades.csv")) == 1
    assert json.loads(Path("again/forecast.json").read_bytes())["status"] == "stale"


def test_samplers_agree_and_study_recovers_true_recession_constant(run_page, stub_optimizer):
    namespace, _ = run_page(METHODS / "samplers.md")
    scheme = floodfan.load("hourly-study")
    assert pytest.approx(0.8, abs=0.05) == scheme.parameters.value.CS
    assert scheme.posterior.draws.mean() == pytest.approx(TRUE_PARAMETERS["CS"], abs=0.03)
    default = namespace["posterior"]
    classic = namespace["classic"]
    assert default.converged
    assert classic.converged
    assert list(classic.summary()["median"]) == pytest.approx(list(default.summary()["median"]), rel=0.03)


def test_rules_example_gives_observed_class_substantial_probability(run_page):
    forecast = run_page(GUIDE / "level_rules.md")[0]["forecast"]
    assert 3.8 < forecast.table.observed[0] < 4.65
    assert forecast.probabilities[2] > 0.2


def test_c45_example_prints_documented_output(run_page, capsys):
    run_page(METHODS / "c45.md")
    assert capsys.readouterr().out == dict(read_code_blocks(METHODS / "c45.md"))["text"]


def test_python_example_runs(run_page):
    namespace, _ = run_page(REFERENCE / "python.md")
    assert isinstance(namespace["forecast"], floodfan.Forecast)
    assert namespace["forecast"].chance_above(549) > 0.8
    assert namespace["flow_m3s"].shape == (len(namespace["basin"]), 100)
    assert namespace["result"].grades.index.tolist() == ["calibration", "test"]


def test_release_plan_example_uses_all_of_the_stated_level(run_page):
    routing = run_page(METHODS / "release_plans.md")[0]["routing"]
    assert 107.99 < routing.peak_level_m[1] <= 108
