"""The exact keys that are written. A change to any of them needs a new format number and a migration."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import floodfan
from floodfan.level_rules.fitted_rules import RuleChanges
from floodfan.storage.container import decode_npz
from floodfan.storage.rules import read_rules, write_rules
from floodfan.storage.schemes import pack_scheme
from floodfan.storage.states import read_state, write_state

# Each mapping gives the keys below a parent key, or at the top level for "".
TIMELINE_KEYS = "name step_h utc_offset_h reading_notes times description"
CHECKPOINT_KEYS = {
    "": "first_row rows digests",
    "series": "open_loop variants accepted_sqrt_flow recorded_rain xinanjiang_rain auxiliary_rain",
    "states": "open_loop xinanjiang_smoother auxiliary_smoother xinanjiang_variants auxiliary_variants",
}
INPUT_LAYOUT_KEYS = "names mean deviation"
FEATURE_KEYS = "kind column steps words decimals reference"
TRIAL_METADATA_KEYS = "model_version first_row converged had_snow simulation_nse"
TRIAL_ARRAY_KEYS = "simulated_m3s scores pit exceedances outlooks chances reliability updated_grades largest_flood"
SCHEME_METADATA_KEYS = {
    "": "format versions model_version seed settings record priors parameter_names posterior trial floods_passed_over "
    "earlier short_record donors arrays_sha256",
    "settings": "held_back_share warm_up_days thresholds_m3s vary snow fixed fixed_from fixed_tuned_until priors "
    "structure attributes flood_marks likelihood sampler max_model_runs floods band_percent single_forecast tolerances",
    "settings.sampler": "method chains draws burn_in start step proposal initial_variance adapt_after epsilon",
    "settings.tolerances": "peak_share peak_time_share peak_time_least_h depth_share depth_least_mm depth_most_mm "
    "hydrograph_share hydrograph_least_share pass_rates nse_limits level_fraction min_level_m "
    "min_level_flow_fraction issue_delay_h timeliness_limits delay_limits_h min_flood_count min_years "
    "min_test_flood_count min_test_years",
    "settings.attributes": "elevation_m slope_percent clay_percent sand_percent",
    "record": f"{TIMELINE_KEYS} area_km2 inflows gauges events in_spells",
    "parameter_names": "sets companion",
    "posterior": "method in_rounds model_runs nan_count fixed nan_examples",
    "trial": TRIAL_METADATA_KEYS,
    "earlier": "trial floods_passed_over",
    "earlier.trial": TRIAL_METADATA_KEYS,
}
SCHEME_ARRAY_KEYS = {
    "": "description groups sets companion sensitivity",
    "record": "rain_mm pet_mm flow_m3s temp_c level_m spread_rain_mm subbasin_rain_mm upstream_m3s gauge_rain_mm "
    "pool_level_m storage_m3 release_m3s",
    "posterior": "burn_in_draws draws rhat ess",
    "likelihood": "counts variances",
    "climate": "rain_mm outlook_weights outlooks outlook_rows pet_mm temp_cycles",
    "profile": "unit_steps mean_flow_m3s max_flow_m3s rain_per_mm storm_mm max_rain_mm mean_pet_mm monthly_rain_mm "
    "signature_names signatures",
    "faults.inputs": INPUT_LAYOUT_KEYS,
    "faults.layers": "classifier.input classifier.0 classifier.1 output",
    "errors": "noise groups min_flow dry_flow scale_deviation",
    "errors.spread": "rain_known rain_unknown",
    "errors.issue_inputs": INPUT_LAYOUT_KEYS,
    "errors.dry_inputs": INPUT_LAYOUT_KEYS,
    "errors.wet_inputs": INPUT_LAYOUT_KEYS,
    "errors.layers": "issue.input issue.0 issue.1 dry.input dry.0 wet.input wet.0 issue_to_dry issue_to_wet dry_to_wet "
    "issue_terms innovation_scale dry_terms dry_scales slopes inflow_noise member_gains wet_outputs",
    "trial": TRIAL_ARRAY_KEYS,
    "floods": "table hydrographs",
    "earlier.trial": TRIAL_ARRAY_KEYS,
    "earlier.floods": "table hydrographs",
    "trace": CHECKPOINT_KEYS[""],
    "trace.series": CHECKPOINT_KEYS["series"],
    "trace.states": CHECKPOINT_KEYS["states"],
}
# Those that a scheme with the likelihood flood_weighted has in place of likelihood.counts and likelihood.variances.
REGIONAL_ARRAY_KEYS = {
    "": "structure_scores",
    "posterior": "names",
    "likelihood": "autocorrelation_steps",
    "marks": "first_rows end_rows peaks_m3s deviations",
    "regional": "names mean covariance",
}
RULES_METADATA_KEYS = {
    "": "format floodfan record question attributes form paths floor with_scheme scheme_sha256 refitted changes "
    "scheme_model_version arrays_sha256",
    "record": f"{TIMELINE_KEYS} target columns pool_columns",
    "question": "lead_steps limits names rain tree max_rules criterion language",
    "attributes": FEATURE_KEYS,
    "changes": "earlier_span earlier_form earlier_count alike inputs_gained inputs_lost class_changed unseen_cases "
    "unseen_crps unseen_persistence_crps",
    "changes.inputs_gained": FEATURE_KEYS,
    "changes.inputs_lost": FEATURE_KEYS,
}
RULES_ARRAY_KEYS = {
    "": "description series evidence candidates",
    "predictor": "lenders",
    "experience": "ranges rule_ranges changes months",
    "rules": "coefficients constants slopes bases errors",
    "validation": "hindcast scores confusion",
}
STATE_KEYS = "format time step_h parameter_names sets water_mm spoiled_steps"
ARCHIVE_COLUMNS = {
    "schemes": "digest description arrays",
    "station": "only name step_s phase_s day_start_s utc_offset_s",
    "identifiers": "kind identifier change",
    "contexts": "digest context",
    "cycles": "number issued made scheme context change present_s until_s notes request summary quantiles "
    "levels verdict model_version forecast members",
    "state": "only scheme change first_label_s trace",
    "variables": "id name kind",
    "changes": "number received action first_end_s",
    "origins": "id station source",
    "revisions": "variable end_s start_s change value basis origin",
    "observations": "change action station variable start time value basis received_utc source",
}
CONTEXT_KEYS = "name utc_offset_s description events"
REQUEST_KEYS = (
    "issued steps rains inflow_m3s wetness percents thresholds_m3s empty_rows_skipped stale_h inflow_label "
    "other_inflows rain_so_far_mm flow_so_far_m3s level_so_far_m elapsed_fraction rulings rating_error"
)
# The keys below these are data: parameter names, libraries, or the documented keys of basin.toml.
DATA_KEYS = {"versions", "priors", "settings.fixed", "settings.priors", "posterior.fixed", "record.description"}


def expand_keys(keys_by_parent):
    return {f"{parent}.{key}".lstrip(".") for parent, keys in keys_by_parent.items() for key in keys.split()}


def collect_keys(value, parent=""):
    """Return the dotted keys of the JSON `value`, including those of objects in lists."""
    keys = set()
    if isinstance(value, list):
        for element in value:
            keys |= collect_keys(element, parent)
    elif isinstance(value, dict) and parent not in DATA_KEYS:
        for name, child in value.items():
            key = f"{parent}.{name}".lstrip(".")
            keys |= {key} | collect_keys(child, key)
    return keys


def collect_table_columns(npz_bytes):
    return {key: array.dtype.names for key, array in decode_npz(npz_bytes).items() if array.dtype.names}


def test_scheme_keys(stored_scheme):
    likelihood = replace(stored_scheme.calibration.likelihood, variances=np.ones(1))  # the only optional array
    scheme = replace(stored_scheme, calibration=replace(stored_scheme.calibration, likelihood=likelihood))
    json_bytes, npz_bytes = pack_scheme(replace(scheme, earlier_trial=scheme.trial))
    assert collect_keys(json.loads(json_bytes)) == expand_keys(SCHEME_METADATA_KEYS)
    assert set(decode_npz(npz_bytes)) == expand_keys(SCHEME_ARRAY_KEYS)


def test_regional_scheme_keys(scheme):
    _, npz_bytes = pack_scheme(replace(scheme, earlier_trial=scheme.trial))
    published_keys = expand_keys(SCHEME_ARRAY_KEYS) - {"likelihood.counts", "likelihood.variances"}
    assert set(decode_npz(npz_bytes)) == published_keys | expand_keys(REGIONAL_ARRAY_KEYS)


def test_new_fit_keeps_table_columns_of_format_1(scheme, stored_scheme_directory):
    _, npz_bytes = pack_scheme(scheme)
    expected = collect_table_columns((stored_scheme_directory / "scheme.npz").read_bytes())
    actual = collect_table_columns(npz_bytes)
    assert {key: tuple(name for name in names if name in actual[key]) for key, names in expected.items()} == expected


def test_rules_keys(format_1_samples, tmp_path):
    rules = read_rules(format_1_samples / "rules")
    changes = RuleChanges(
        earlier_period=(pd.Timestamp("1991-01-01"), pd.Timestamp("1991-12-31")),
        earlier_form="model",
        earlier_rule_count=1,
        matched_rules=[[1, 1]],
        added_features=[rules.predictor.features[1]],
        removed_features=[rules.predictor.features[2]],
        class_change_fraction=0.1,
        new_case_count=366,
        new_case_crps=0.02,
        new_case_persistence_crps=0.03,
    )
    write_rules(replace(rules, changes=changes), tmp_path)
    assert collect_keys(json.loads((tmp_path / "rules.json").read_bytes())) == expand_keys(RULES_METADATA_KEYS)
    assert set(decode_npz((tmp_path / "rules.npz").read_bytes())) == expand_keys(RULES_ARRAY_KEYS)
    assert read_rules(tmp_path).changes == changes


def test_state_keys(format_1_samples, tmp_path):
    write_state(read_state(format_1_samples / "state.npz"), tmp_path / "state.npz")
    assert set(decode_npz((tmp_path / "state.npz").read_bytes())) == set(STATE_KEYS.split())


@pytest.mark.parametrize("file_name", ["new.db", "archive.db"], ids=["created", "migrated"])
def test_archive_keys(samples, file_name):
    path = samples / file_name
    floodfan.load(samples / "scheme").forecast(samples / "river.csv", archive=path)
    with closing(sqlite3.connect(path)) as connection:
        columns = connection.execute(
            "SELECT tables.name || '.' || columns.name FROM sqlite_master AS tables, "
            "pragma_table_info(tables.name) AS columns"
        ).fetchall()
        context, request, members, checkpoints = connection.execute(
            "SELECT contexts.context, request, members, trace FROM contexts, cycles, state ORDER BY number DESC"
        ).fetchone()
    assert {column for (column,) in columns} == expand_keys(ARCHIVE_COLUMNS)
    assert set(json.loads(context)) == set(CONTEXT_KEYS.split())
    assert {*json.loads(request), "rulings", "rating_error"} == set(REQUEST_KEYS.split())  # a migrated one lacks those
    assert set(decode_npz(members)) == {"max_m3s", "low", "high"}
    assert set(decode_npz(checkpoints)) == expand_keys(CHECKPOINT_KEYS)
