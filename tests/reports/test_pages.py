import base64
import html
import json
import re
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import matplotlib
import pandas as pd
import pytest
from matplotlib.text import Text

import floodfan
from floodfan.demo.lake import lake
from floodfan.reports import pages
from floodfan.reports.drawing.style import BLUE
from floodfan.reports.level_rules.export import render_rule_forecast_page, render_rules_page
from floodfan.reports.overview import build_forecast_row, build_scheme_row, save_overview
from floodfan.reports.summaries.bulletin import build_bulletin
from floodfan.utils.messages import LANGUAGES, LOCALE_DIRECTORY, Message, using_language

STAGES = {"levels_m": {"warning": 1.0, "guaranteed": 2.0, "record": 3.0}}
UNTRANSLATED = r"\w+_\w+|\w+\.(csv|html|toml)|--area|floodfan|R-hat|synthetic|mm|km|m3s"
AUTHORS = "Brier|Metropolis|Hastings|Gelman-Rubin|Sobol"
DEVELOPER_TEXT = r"--[a-z]|\w_\w|\w\.(csv|html|toml|json)|mm/|seed|种子|floodfan"
requires_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")


@pytest.fixture(scope="module")
def lake_table():
    return lake(years=6, seed=3)


@pytest.fixture(scope="module")
def rules(lake_table):
    return floodfan.rules(lake_table, lead="3d", classes=[3.2, 3.5, 9], tree="model", max_rules=4, name="synthetic")


def list_texts(page):
    return [html.unescape(text).strip() for text in re.split(r"<[^>]*>", re.sub(r"(?s)<style.*?</style>", "", page))]


def find_english(page):
    """Return the texts that have English words, or a message code with no catalogue entry."""
    return {
        text
        for text in list_texts(page)
        if re.search(r"[a-z]{2}|[ABC] \(", re.sub(f"{UNTRANSLATED}|{AUTHORS}", "", text))
    }


def decode_image(summary):
    return base64.b64decode(re.search(r'base64,([^"]+)', summary)[1]).decode()


def replace_request(forecast, **fields):
    return replace(forecast, request=replace(forecast.request, **fields))


def rename_basin(forecast, name):
    forecaster = replace(forecast.scheme.forecaster, record=replace(forecast.scheme.record, name=name))
    return replace(forecast, scheme=replace(forecast.scheme, forecaster=forecaster))


@pytest.mark.parametrize("kind", ["scheme", "forecast"])
def test_page_is_self_contained_and_leads_with_verdict(flood_forecast, kind):
    forecast = rename_basin(flood_forecast, "<script>呈村$x${0}</script>")
    result = forecast.scheme if kind == "scheme" else forecast
    page = (pages.render_scheme_page if kind == "scheme" else pages.render_forecast_page)(result)
    landmarks = result.verdict.headline, "<svg", str(Message("pages.posterior")), str(Message("pages.scores"))
    offsets = [html.unescape(page).index(landmark) for landmark in landmarks]
    assert offsets == sorted(offsets)
    assert "<script" not in page
    assert "&lt;script&gt;呈村$x${0}" in page
    assert all(target.startswith(("#", "data:")) for target in re.findall(r'(?:href="|src="|url\()([^")]*)', page))
    assert not re.search(r"\bnan\b", " ".join(list_texts(page)))


def test_chinese_pages_have_no_english(scheme, add_stages, table, rules, lake_table, chinese):
    forecast = add_stages(levels_m={"warning": 1.0, "guaranteed": 2.0}, flows_m3s={"record": 900.0})
    table_with_gaps = table.assign(rain_mm=table.rain_mm.mask(table.flow_m3s > 300))
    rendered_pages = [
        pages.render_scheme_page(scheme),
        pages.render_forecast_page(forecast),
        pages.render_floods_page(scheme.trial.floods),
        pages.render_bulletin_page(forecast),
        pages.render_check_page(floodfan.check(table_with_gaps, name="synthetic")),
        render_rules_page(rules),
        render_rule_forecast_page(rules.forecast(lake_table, thresholds=[4])),
        forecast._repr_html_(),
    ]
    assert set().union(*map(find_english, rendered_pages)) == set()


@pytest.mark.parametrize("fitting", [True, False])
def test_chinese_overview_translates_all_but_names(scheme, scenario_forecast, tmp_path, fitting, chinese):
    row = build_scheme_row(scheme) if fitting else build_forecast_row(replace_request(scenario_forecast, stale_h=30))
    summary = pd.DataFrame([{"name": "Flood", "status": "ok", "message": "", "folder": "x", "page": True} | row])
    save_overview(summary, tmp_path, fitting=fitting)
    assert find_english((tmp_path / "overview.html").read_text("utf-8")) == {"Flood"}
    headers = pd.read_excel(tmp_path / "tables.xlsx", engine="calamine").columns
    assert not any(header.isascii() or "_" in header for header in headers)


def test_chinese_forecast_uses_bureau_forms(scheme, basin, rising_time, chinese):
    forecast = scheme.forecast(basin, at=rising_time, horizon="1d")
    forecast = replace(forecast, members=forecast.members * 1.58e8 / forecast.outlook().volume_m3.q50)
    peak_time = forecast.outlook().peak_time.q50
    for expected in ("1.58亿m³", "未来24小时", "90%区间", f"在{peak_time.day}日{peak_time.hour}时前后"):
        assert expected in str(forecast.verdict)


def test_chinese_catalogues_avoid_non_bureau_terms():
    catalogues = "".join(path.read_text("utf-8") for path in (LOCALE_DIRECTORY / "zh").rglob("*.po"))
    assert re.findall("常年洪峰|近警戒|半蓄满|百万|九成", catalogues) == []


@pytest.mark.parametrize("language", LANGUAGES)
def test_bulletin_has_no_developer_text(unconverged_scheme, basin, rising_time, tmp_path, language):
    rain_path = tmp_path / "storm_file.csv"
    pd.DataFrame({"time": [rising_time + pd.Timedelta(hours=hours) for hours in (6, 12)], "rain_mm": 9}).to_csv(
        rain_path, index=False
    )
    trial = replace(unconverged_scheme.trial, simulation_nse=0.1, had_snow=True)
    forecast = replace(unconverged_scheme, trial=trial).forecast(
        basin.until(rising_time),
        rain=["100mm/1d", "none", rain_path],
        wetness_percent=90,
        now=rising_time + pd.Timedelta(days=3),
    )
    with using_language(language):
        assert re.search(DEVELOPER_TEXT, str(forecast.verdict))
        page = pages.render_bulletin_page(forecast)
    assert [text for text in list_texts(page) if re.search(DEVELOPER_TEXT, text)] == []
    assert language == "en" or find_english(page) == set()


def test_bulletin_states_stale_data_then_lead_then_overrides(add_stages):
    forecast = replace_request(add_stages(levels_m={"warning": 900.0}), stale_h=30.0, relative_soil_moisture=0.9)
    bulletin = build_bulletin(forecast)
    assert bulletin.alert.statement.code == "bulletin.no_all_clear"
    texts = list_texts(pages.render_bulletin_page(forecast))
    messages = (
        bulletin.stale_warning,
        bulletin.lead,
        bulletin.alert.statement,
        *bulletin.assumptions,
        *bulletin.overrides,
    )
    indices = [texts.index(str(message)) for message in messages]
    assert indices == sorted(indices)
    assert len(indices) == 5


def test_threads_render_in_their_own_languages(scenario_forecast, add_stages):
    forecast = add_stages(scenario_forecast, **STAGES)
    languages = LANGUAGES * 2
    barrier = Barrier(len(languages), timeout=60)

    def render_outputs():
        labels = [text.get_text() for text in floodfan.plot(forecast).findobj(Text)]
        return str(forecast.verdict), labels, pages.render_bulletin_page(forecast), forecast._repr_html_()

    def render_concurrently(language):
        floodfan.use_language(language)
        barrier.wait()
        return render_outputs()

    expected = {}
    for language in LANGUAGES:
        with using_language(language):
            expected[language] = render_outputs()
    assert all(english != chinese for english, chinese in zip(*expected.values(), strict=True))
    with ThreadPoolExecutor(len(languages)) as executor:
        assert list(executor.map(render_concurrently, languages)) == [expected[language] for language in languages]


def test_drawing_a_figure_changes_no_global_setting(flood_forecast, monkeypatch):
    """A setting that is changed only while drawing is still seen by other threads."""

    def get_settings():
        return (
            tuple(matplotlib.rcParams["font.family"]),
            matplotlib.rcParams["text.parse_math"],
            tuple(warnings.filters),
        )

    def draw_and_record(text, renderer):
        observed_settings.add(get_settings())
        draw(text, renderer)

    observed_settings = set()
    draw = Text.draw
    monkeypatch.setattr(Text, "draw", draw_and_record)
    floodfan.plot(flood_forecast)._repr_png_()
    assert observed_settings == {get_settings()}


def test_notebook_shows_forecast_verdict_fan_and_table(flood_forecast):
    summary = flood_forecast._repr_html_()
    assert flood_forecast.verdict.headline in list_texts(summary)
    assert BLUE in decode_image(summary)
    assert "<th>q95</th>" in summary


def test_notebook_truncates_long_table(scheme, basin, rising_time):
    assert scheme.forecast(basin, at=rising_time, horizon="5d")._repr_html_().count("<tr>") == 1 + 16 + 1


def test_notebook_shows_every_other_result(scheme, basin, table, rules, lake_table):
    hindcast = scheme.hindcast(basin.until("2004-03-01"), leads="6h")
    for result in (scheme, floodfan.check(table, area_km2=300), rules, rules.forecast(lake_table)):
        summary = result._repr_html_()
        assert result.verdict.headline in list_texts(summary)
        assert decode_image(summary).startswith("<svg")
    assert rules.table.english[0] in list_texts(rules._repr_html_())
    assert "<th>coverage_90</th>" in hindcast._repr_html_()
    assert "CS" in list_texts(scheme.posterior._repr_html_())
    with using_language("zh"):
        assert "<th>中位数</th>" in scheme.posterior._repr_html_()


def test_notebook_escapes_names(table):
    summary = floodfan.check(table, area_km2=300, name="<script>x</script>")._repr_html_()
    assert "<script>" not in summary
    assert "&lt;script&gt;" in summary


def run_chromium(page_path, *options):
    command = [shutil.which("chromium"), "--headless", "--no-sandbox", "--disable-gpu"]
    command += ["--disable-background-networking", f"--user-data-dir={page_path.parent / 'profile'}"]
    process = subprocess.run([*command, *options, page_path.as_uri()], capture_output=True, check=True, timeout=120)
    return process.stdout.decode()


@requires_chromium
@pytest.mark.parametrize(
    ("language", "caution_count", "sentence_count", "other_scenario_count"),
    [("en", 3, 10, 0), ("en", 12, 6, 0), ("zh", 6, 2, 22)],
)
def test_bulletin_prints_on_one_a4_sheet(
    add_stages, tmp_path, monkeypatch, language, caution_count, sentence_count, other_scenario_count
):
    forecast = replace_request(add_stages(**STAGES), stale_h=30.0)
    forecast = replace(forecast, others=(forecast,) * other_scenario_count)
    caution = Message.from_text("A caution goes on at length. " * sentence_count)
    bulletin = replace(build_bulletin(forecast), cautions=(caution,) * caution_count)
    monkeypatch.setattr(pages, "build_bulletin", lambda _: bulletin)
    with using_language(language):
        (tmp_path / "page.html").write_text(pages.render_bulletin_page(forecast), "utf-8")
    run_chromium(tmp_path / "page.html", f"--print-to-pdf={tmp_path / 'page.pdf'}")
    sheet_sizes = re.findall(rb"/MediaBox \[0 0 (\d+)[.\d]* (\d+)", (tmp_path / "page.pdf").read_bytes())
    assert [tuple(map(int, size)) for size in sheet_sizes] == [pytest.approx((595, 842), abs=1)]


@requires_chromium
def test_pages_fit_wide_and_narrow_screens_and_run_no_script(
    scenario_forecast, add_stages, scheme_directory, tmp_path, chinese
):
    rename_basin(add_stages(scenario_forecast, **STAGES), "<script> =1+1 {=1+1} '; -- ../x @x 呈村").save(tmp_path)
    paths = tmp_path / "bulletin.html", tmp_path / "report.html", scheme_directory / "report.html"
    frames = "".join(
        f'<iframe width={width} src="{path.as_uri()}"></iframe>' for path in paths for width in (360, 1400)
    )
    script = """onload = () => document.body.textContent = JSON.stringify(Array.from(frames, ({document: page}) => [
        page.documentElement.scrollWidth - page.documentElement.clientWidth, page.scripts.length,
        escape(page.querySelector("h1").textContent)]))"""
    (tmp_path / "frames.html").write_text(f"<body>{frames}<script>{script}</script>", "utf-8")
    document = run_chromium(tmp_path / "frames.html", "--allow-file-access-from-files", "--dump-dom")
    overflows, script_counts, titles = zip(*json.loads(re.search(r"<body>(.*)</body>", document)[1]), strict=True)
    assert overflows == script_counts == (0,) * 6
    assert all("%3Cscript%3E%20%3D1+1" in title for title in titles[:4])
