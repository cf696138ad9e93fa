import re
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes

import floodfan
from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.settings import FloodMark
from floodfan.reports.document.blocks import Emphasis, Picture, Table
from floodfan.reports.document.cells import format_rounded_down, format_signed, format_table_time
from floodfan.reports.document.chapters.basin import build_basin_chapter, compute_gauge_weights
from floodfan.reports.document.chapters.conclusions import build_conclusion_chapter
from floodfan.reports.document.chapters.floods import build_flood_table_appendix, build_hydrograph_appendix
from floodfan.reports.document.chapters.grades import build_grade_chapter
from floodfan.reports.document.chapters.method import build_method_chapter
from floodfan.reports.document.chapters.parameters import build_parameter_chapter
from floodfan.reports.document.chapters.record import build_record_chapter, compute_annual_statistics
from floodfan.reports.document.permitted_use import assess_permitted_use
from floodfan.reports.document.scheme import build_scheme_document
from floodfan.reports.summaries.grading import describe_clause_sources
from floodfan.utils.messages import LANGUAGES, Message


def collect_messages(value):
    """Return the outermost messages in blocks."""
    if isinstance(value, Message):
        return [value]
    if isinstance(value, list | tuple):
        return [message for item in value for message in collect_messages(item)]
    if hasattr(value, "__dataclass_fields__"):
        return collect_messages([getattr(value, field.name) for field in fields(value)])
    return []


def list_block_codes(blocks):
    return list_codes(collect_messages(list(blocks)))


def find_tables(blocks, caption_code):
    return [block for block in blocks if isinstance(block, Table) and caption_code in list_codes([block.caption])]


def get_column(table, name_code, group_code):
    index = [(column.name, column.group) for column in table.columns].index((Message(name_code), Message(group_code)))
    return [row[index] for row in table.rows]


def replace_record(scheme, **changes):
    return replace(scheme, forecaster=replace(scheme.forecaster, record=replace(scheme.record, **changes)))


@pytest.fixture(scope="module")
def graded_scheme(build_graded_scheme):
    """One flood fails on its peak."""
    return build_graded_scheme(
        peak_error=[-0.204] + [0.1] * 59, peak_rating=["fail"] + ["good"] * 59, cause=["flat_peak"] + [""] * 59
    )


@pytest.fixture(scope="module")
def blocks(graded_scheme):
    return build_scheme_document(graded_scheme).blocks


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_text_is_translated_and_has_no_nan(blocks, language):
    texts = [message.render(language) for message in collect_messages(blocks)]
    assert [text for text in texts if re.search(r"\bnan\b|^[a-z_]+\.[a-z_]+$", text)] == []


def test_conclusions_have_every_caution_of_the_verdict(format_3_scheme):
    verdict = format_3_scheme.verdict
    assert verdict.caution_messages
    assert set(verdict.caution_messages) <= set(
        collect_messages(list(build_conclusion_chapter(format_3_scheme, verdict)))
    )


def test_findings_do_not_permit_what_the_conclusion_withholds(graded_scheme):
    scheme = replace(graded_scheme, trial=replace(graded_scheme.trial, model_version=1))
    assert "reports.use_official" in list_codes(scheme.verdict.detail_messages)
    codes = list_block_codes(build_conclusion_chapter(scheme, scheme.verdict))
    assert "document.use_provisional" in codes
    assert "reports.use_official" not in codes


def test_document_says_how_the_rules_are_known(blocks):
    assert {Message("document.not_a_certificate"), *describe_clause_sources()} <= set(collect_messages(blocks))


@pytest.mark.parametrize(
    "expected_code",
    [
        "grading.item_peak_level",
        "grading.max_delays",
        "grading.actual_sample",
        "grading.cause_name_flat_peak",
        "grading.heading_updated_floods",
        "document.process_snow",
        "document.critical_rainfall_table",
        "drift.untested",
    ],
)
def test_document_includes(blocks, expected_code):
    assert expected_code in list_block_codes(blocks)


def test_flood_tables_separate_the_periods_and_mark_the_failure(blocks):
    calibration, test = find_tables(blocks, "document.flood_table")
    assert get_column(calibration, "document.pass", "grading.item_peak") == [Emphasis("×")] + ["√"] * 44
    assert get_column(calibration, "document.error", "grading.item_peak")[:2] == ["−20.4", "+10.0"]
    assert get_column(test, "document.pass", "grading.item_peak") == ["√"] * 15


def test_updated_tables_have_the_updated_ratings(build_graded_scheme):
    study = build_graded_scheme(updated_depth_rating="fail").trial.floods
    _, test = find_tables(build_flood_table_appendix(study), "document.updated_table")
    assert set(get_column(test, "document.pass", "grading.item_depth")) == {Emphasis("×")}


def test_each_of_500_floods_has_one_row_and_one_hydrograph(build_graded_scheme):
    study = build_graded_scheme(500).trial.floods
    tables = find_tables(build_flood_table_appendix(study), "document.flood_table")
    pictures = [block for block in build_hydrograph_appendix(study) if isinstance(block, Picture)]
    assert [row[1] for table in tables for row in table.rows] == list(study.table.flood)
    assert [name for picture in pictures for name in picture.alt_text.parameters["floods"]] == list(study.table.flood)


def test_floods_of_an_earlier_version_have_only_their_stored_columns(format_3_scheme):
    tables = [block for block in build_flood_table_appendix(format_3_scheme.trial.floods) if isinstance(block, Table)]
    assert [table.caption.code for table in tables] == ["document.flood_table"] * 2
    assert "document.graded_by_earlier_version" in list_block_codes(build_grade_chapter(format_3_scheme))


def test_scores_of_an_earlier_model_are_labelled(format_3_scheme):
    scheme = replace(format_3_scheme, trial=replace(format_3_scheme.trial, model_version=1))
    tables = find_tables(build_grade_chapter(scheme), "document.of_earlier_model")
    captions = [table.caption.parameters["caption"].code for table in tables]
    assert captions == ["document.updated_grade_table", "document.score_table_all", "document.score_table_floods"]


def test_parameter_table_has_given_values_and_marks_unconverged_ones(format_3_scheme):
    (table,) = find_tables(build_parameter_chapter(format_3_scheme), "document.parameter_table")
    rows = {row[0]: row for row in table.rows}
    assert list(rows) == list(format_3_scheme.parameters.index)
    assert rows["DDF"][3:5] == ["3.5", Message("document.source_given")]
    assert float(rows["K"][3]) == pytest.approx(format_3_scheme.parameters.value["K"], abs=5e-4)
    assert isinstance(rows["K"][-1], Emphasis)


@pytest.fixture(scope="module")
def ungauged_scheme(format_3_scheme):
    """It has no flow, a rating with a warning level, and every parameter given."""
    missing = np.full(len(format_3_scheme.record), np.nan)
    record = replace(format_3_scheme.record, flow_m3s=missing, level_m=missing)
    return floodfan.fit(record, settings={"fixed": format_3_scheme.parameters.value.to_dict()})


def test_ungauged_scheme_states_its_provenance_and_no_grade(ungauged_scheme):
    blocks = build_scheme_document(ungauged_scheme).blocks
    codes = set(list_block_codes(blocks))
    assert {"document.use_untested", "document.no_flow", "provenance.all_given", "provenance.ungauged"} <= codes
    assert {"document.stage_table", "document.critical_rainfall_table"} <= codes
    assert codes.isdisjoint({"document.max_flow", "document.limit_extrapolation", "document.converged"})


def test_short_record_has_no_grade_despite_its_scores(graded_scheme):
    scheme = replace(graded_scheme, forecaster=replace(graded_scheme.forecaster, is_short=True))
    assert assess_permitted_use(scheme).conclusion.code == "document.use_short_record"


def test_only_the_chosen_candidate_structure_is_marked(format_3_scheme):
    scores = pd.DataFrame(
        {"snow": [False, True, True], "log_score": [-9.0, -0.5, 0.0], "peak_pass_rate": [0.4, 0.6, 0.7]},
        pd.Index(["textbook", "textbook", "extended"], name="structure"),
    )
    scheme = replace(format_3_scheme, calibration=replace(format_3_scheme.calibration, structure_scores=scores))
    (table,) = find_tables(build_method_chapter(scheme), "document.candidate_table")
    assert [row[2:] for row in table.rows] == [("−9.0", "40", ""), ("−0.5", "60", "√"), ("0.0", "70", "")]


def test_flood_marks_are_listed_in_order_of_time(format_3_scheme):
    marks = [FloodMark(time="2002-05-04", peak_m3s=1250), FloodMark(time="2001-10-25", level_m=12.3, error_percent=10)]
    scheme = replace(format_3_scheme, settings=format_3_scheme.settings.model_copy(update={"flood_marks": marks}))
    (table,) = find_tables(build_record_chapter(scheme), "document.mark_table")
    assert table.rows == [("2001-10-25", "–", "12.30", "10"), ("2002-05-04", "1,250", "–", "20")]


def test_score_is_never_rounded_up_to_a_limit():
    assert [format_rounded_down(nse, 3) for nse in (0.69996, 0.7, 0.29, np.nan)] == ["0.699", "0.700", "0.290", "–"]


def test_stage_table_converts_levels_by_the_rating(format_3_scheme):
    (table,) = find_tables(build_basin_chapter(format_3_scheme), "document.stage_table")
    # The rating is linear from 20 m³/s at 11 m to 300 m³/s at 14 m.
    assert [row[2:4] for row in table.rows] == [("12.00", "113"), ("12.50", "160")]
    assert "document.stage_default" in list_codes([table.rows[0][-1]])


def test_basin_without_rating_or_stages_says_so(format_3_scheme):
    record = format_3_scheme.record
    scheme = replace_record(format_3_scheme, config=BasinConfig(), level_m=np.full(len(record), np.nan))
    assert {"reports.no_level_forecast", "document.no_stages"} <= set(list_block_codes(build_basin_chapter(scheme)))


def test_subbasins_and_inflows_are_listed_with_the_gauge_weights(format_3_scheme):
    subbasins = [
        {"name": "hills", "area_km2": 200, "reaches": 1, "weights": {"A": 1}},
        {"name": "plain", "area_km2": 100, "weights": {"A": 1, "B": 3}},
    ]
    gauge_rain_mm = np.random.default_rng(1).exponential(size=(len(format_3_scheme.record), 2))
    scheme = replace_record(
        format_3_scheme,
        config=BasinConfig.model_validate({"subbasins": subbasins, "upstream_reaches": 2}),
        inflows=("dam",),
        gauges=("A", "B"),
        gauge_rain_mm=gauge_rain_mm,
        rain_mm=gauge_rain_mm @ [0.75, 0.25],
    )
    blocks = list(build_basin_chapter(scheme))
    (network,) = find_tables(blocks, "document.network_table")
    assert [(row[0], row[-1]) for row in network.rows] == [("hills", "1"), ("plain", "0"), ("dam", "2")]
    (gauges,) = find_tables(blocks, "document.gauge_table")
    assert [row[:2] for row in gauges.rows] == [("A", "0.750"), ("B", "0.250")]


def test_weights_that_do_not_give_the_areal_rain_are_omitted(format_3_scheme):
    record = format_3_scheme.record
    record = replace(record, gauges=("A", "B"), gauge_rain_mm=np.outer(record.rain_mm, [1, 2]))
    assert np.isnan(compute_gauge_weights(record)).all()


def test_annual_statistics_match_a_manual_calculation():
    times = pd.date_range("2001-01-01", "2003-01-10")
    table = pd.DataFrame({"rain_mm": 4.0, "pet_mm": 1.0, "flow_m3s": 3.0}, times)
    table.loc["2001-06-15", "flow_m3s"] = 368
    table.loc["2002-01-01":"2002-01-10", "rain_mm"] = np.nan
    table.loc["2002-07-01":, "flow_m3s"] = np.nan
    # On 86.4 km², 1 m³/s is 1 mm a day.
    inflow = {"inflows": ("dam",), "upstream_m3s": np.ones((len(times), 1))}
    record = Basin.from_table(table, name="synthetic", step_h=24, times=times, area_km2=86.4, **inflow)
    years = compute_annual_statistics(record)
    assert years.day_count.tolist() == [365, 365, 10]
    assert years.rain_mm.tolist() == [1460, 1460, 40]
    assert years.runoff_mm.tolist() == pytest.approx([1095, np.nan, np.nan], nan_ok=True)
    assert years.runoff_ratio[2001] == pytest.approx(0.75)
    assert years.max_flow_time[2001] == pd.Timestamp("2001-06-15")
    assert pd.isna(years.max_flow_time[2003])


@pytest.mark.parametrize(
    ("value", "expected"), [(0.04, "0.0"), (-0.04, "0.0"), (1.26, "+1.3"), (-2, "−2.0"), (np.nan, "–")]
)
def test_format_signed(value, expected):
    assert format_signed(value, 1) == expected


@pytest.mark.parametrize(("step_h", "expected"), [(24, "2001-06-15"), (1, "2001-06-15 00:00")])
def test_time_has_an_hour_unless_the_step_is_daily(step_h, expected):
    assert format_table_time(pd.Timestamp("2001-06-15"), step_h) == expected
