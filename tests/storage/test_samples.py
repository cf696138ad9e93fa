"""Every stored result must open in all later versions. The samples of a released format never change."""

import numpy as np
import pandas as pd
import pytest

import floodfan
from floodfan.operations.archive import ARCHIVE_FORMAT
from floodfan.storage.container import decode_npz
from floodfan.storage.cycles import compute_scheme_digest
from floodfan.storage.rules import RULES_CONTAINER
from floodfan.storage.schemes import SCHEME_CONTAINER
from floodfan.storage.states import STATE_FORMAT

QUANTILE_COLUMNS = ["q05", "q50", "q95"]
PRESERVED_KEY_PREFIXES = (
    "record.",
    "posterior.",
    "likelihood.",
    "groups",
    "sets",
    "companion",
    "sensitivity",
    "trial.",
    "floods.",
)


def assert_equals_recorded_result(values, samples, name):
    expected = pd.read_csv(samples / f"gave_{name}.csv")
    np.testing.assert_allclose(pd.DataFrame(values), expected, rtol=1e-3, atol=1e-9)


def test_latest_format_has_samples(latest_samples):
    version = max(SCHEME_CONTAINER.format, RULES_CONTAINER.format, ARCHIVE_FORMAT, STATE_FORMAT)
    assert latest_samples.name == f"format_{version}"


def test_resaved_scheme_keeps_stored_content_and_forecasts(samples):
    floodfan.load(samples / "scheme").save(samples / "resaved")
    scheme = floodfan.load(samples / "resaved")
    assert scheme.has_snow
    assert scheme.record.name == "合成 synthetic"
    assert_equals_recorded_result(scheme.parameters.value, samples, "parameters")
    assert scheme.forecast(samples / "river.csv").stages.level_m.warning == 12.5

    original = decode_npz((samples / "scheme" / "scheme.npz").read_bytes())
    resaved = decode_npz((samples / "resaved" / "scheme.npz").read_bytes())
    for key in filter(lambda key: key.startswith(PRESERVED_KEY_PREFIXES), original):
        assert resaved[key].dtype == original[key].dtype, key
        assert resaved[key].tobytes() == original[key].tobytes(), key


@pytest.mark.parametrize("format_name", ["format_3", "format_4", "format_5"])
def test_scheme_of_current_model_gives_recorded_forecast(copy_samples, format_name):
    samples = copy_samples(format_name)
    scheme = floodfan.load(samples / "scheme")
    forecast = scheme.forecast(samples / "river.csv", at=scheme.record.times[-1] + pd.Timedelta(days=95))
    assert_equals_recorded_result(forecast.table[QUANTILE_COLUMNS], samples, "forecast")
    assert_equals_recorded_result(forecast.level_table.q50, samples, "level")


@pytest.mark.parametrize(
    ("format_name", "expected_digest"),
    [
        ("format_3", "7eac55b2747a42dcbe74cb13d953da3e806fe59937f551097524bfcfb0bc24e0"),
        ("format_4", "fba267b188ff62eeeb9031b9895b897255fa726bf005f8a658c677348e611129"),
    ],
)
def test_scheme_keeps_the_digest_and_checkpoints_that_format_4_gave_it(copy_samples, format_name, expected_digest):
    samples = copy_samples(format_name)
    scheme = floodfan.load(samples / "scheme")
    assert compute_scheme_digest(scheme) == expected_digest
    assert scheme.forecast(samples / "river.csv").simulated_step_count < 150  # of 900, after a spin-up


def test_simulation_from_state_equals_continuous_run(samples):
    state = floodfan.State.load(samples / "state.npz")
    basin = floodfan.read_basin(samples / "basin.toml")
    later_basin = basin.select_rows(slice(basin.find_row(state.time) + 1, None))
    parameter_table = pd.DataFrame(state.parameter_sets.values, columns=state.parameter_sets.names)
    expected_m3s = floodfan.simulate(basin, parameter_table).loc[later_basin.times]
    np.testing.assert_allclose(floodfan.simulate(later_basin, parameter_table, start=state), expected_m3s, rtol=1e-6)


def test_resaved_rules_give_recorded_text_and_forecast(samples):
    floodfan.load(samples / "rules").save(samples / "resaved")
    rules = floodfan.load(samples / "resaved")
    assert rules.table.chinese.tolist() == pd.read_csv(samples / "gave_rules.csv").chinese.tolist()
    probabilities = rules.forecast(samples / "lake.csv", at="1993-07-01").probabilities
    assert_equals_recorded_result(probabilities, samples, "classes")


def test_readable_rules_give_recorded_text_and_forecast(copy_samples):
    samples = copy_samples("rules_4")
    rules = floodfan.load(samples / "rules")
    pd.testing.assert_frame_equal(rules.table[["english", "chinese"]], pd.read_csv(samples / "gave_rules.csv"))
    forecast = rules.forecast(samples / "lake.csv", at="1995-07-01")
    assert_equals_recorded_result(forecast.table[QUANTILE_COLUMNS], samples, "forecast")


def test_archive_can_be_reproduced_extended_and_graded(samples):
    archive = floodfan.Archive(samples / "archive.db")
    assert_equals_recorded_result(archive.reproduce(1).table[QUANTILE_COLUMNS], samples, "forecast")
    floodfan.load(samples / "scheme").forecast(pd.read_csv(samples / "river.csv").tail(3), archive=archive.path)
    assert archive.review().status.tolist() == ["graded", "open"]
    assert_equals_recorded_result(archive.reproduce(1).table[QUANTILE_COLUMNS], samples, "forecast")
