"""Format 1: its migration to format 2, and the cross-checks of a scheme that format 2 replaces by a checksum.

A migration takes the stored keys of format 1 and returns those of format 2, so the decoders know only the current
format. Format 1 has notes as English sentences, and parameter arrays without column names.

A format 1 scheme.npz has no copy of scheme.json to compare with. Each cross-check therefore tests a value of the
metadata against what the arrays imply, with a tolerance far above the rounding differences between processors.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from floodfan.calibration.objectives import Likelihood
from floodfan.domain.basin import Basin
from floodfan.forecasting.scheme import HoldoutEvaluation, SchemeBasis
from floodfan.hydrology.basin_model import build_parameter_sets
from floodfan.hydrology.snow import includes_snow
from floodfan.preprocessing.areal_rain import build_gauge_weighting
from floodfan.simulation.driver import Driver, build_river_network, list_sampleable_names
from floodfan.storage.container import Arrays, InconsistencyError, Metadata, validate_agreement, validate_consistency
from floodfan.utils.messages import Message
from floodfan.verification.scores import compute_nse

# Format 1 was written with these values, whatever later versions use.
_XINANJIANG_NAMES = "K", "B", "IM", "UM", "LM", "DM", "C", "SM", "EX", "KI", "KG", "CI", "CG", "CS", "L"
_AUXILIARY_NAMES = (
    "rain_factor",
    "evaporation_factor",
    "soil_mm",
    "bypass_fraction",
    "intensity_mm",
    "seepage_per_day",
    "hillslope_h",
    "slow_fraction",
    "slow_h",
    "direct_fraction",
    "direct_h",
    "main_mm",
    "CS",
    "L",
)
_REACH_NAMES = "KE", "XE"
_SNOW_NAMES = "TT", "TM", "TB", "DDF", "SUN", "SCF", "TLAG", "COVER"
_SPIN_UP_DAYS = 365
_MAX_LEAD_DAYS = 30
_MEMBER_COUNT = 256
_MEAN_RAIN_ROW = 0  # of trace.course
_HACK_EXPONENT = 0.6  # the prior's maximum lag in hours is the area in km² to this power, within the limits below
_MIN_LAG_H = 6
_MIN_LAG_STEP_COUNT = 4
_MAX_LAG_H = 2400
_MIN_TRAVEL_TIME_H = 24  # the prior's maximum for all reaches together
_MIN_REACH_STEP_COUNT = 2
_REFERENCE_INDEX_SUMS = {64: 8_192, 4000: 515_866, 16_000: 2_112_170}  # by draw count, of the members for seed 1

_RELATIVE_TOLERANCE = 1e-6


def migrate_scheme(metadata: Metadata, arrays: Arrays) -> Metadata:
    """Return the format 2 metadata of a scheme. Its arrays are the same in both formats."""
    return metadata | {
        "record": migrate_record(metadata["record"]),
        "posterior": {"nan_examples": []} | metadata["posterior"],
        "floods_passed_over": migrate_notes(metadata["floods_passed_over"]),
        "parameter_names": {
            "sets": _infer_parameter_names(arrays, "sets", _XINANJIANG_NAMES),
            "companion": _infer_parameter_names(arrays, "companion", _AUXILIARY_NAMES),
        },
    }


def migrate_rules(metadata: Metadata) -> Metadata:
    """Return the format 2 metadata of level rules. Their arrays are the same in both formats."""
    changes = metadata["changes"]
    return metadata | {
        "record": migrate_record(metadata["record"]),
        "changes": changes and changes | {"earlier_span": changes["earlier_span"].split(" to ")},
    }


def migrate_state(arrays: Arrays) -> Arrays:
    """Return the format 2 arrays of a simulation's state."""
    return arrays | {"parameter_names": np.array(_infer_parameter_names(arrays, "sets", _XINANJIANG_NAMES))}


def migrate_record(metadata: Metadata) -> Metadata:
    """Return the format 2 metadata of a basin or a level record."""
    return metadata | {"reading_notes": migrate_notes(metadata["reading_notes"])}


def migrate_request(values: Metadata) -> Metadata:
    """Return the format 2 keys of an archived forecast request."""
    defaults: Metadata = {
        "inflow_label": "",
        "other_inflows": [],
        "rain_so_far_mm": None,
        "flow_so_far_m3s": None,
        "level_so_far_m": None,
        "elapsed_fraction": 0,
    }
    return defaults | values


def migrate_notes(sentences: Iterable[str]) -> list[dict[str, Any]]:
    """Return English sentences as stored messages, which render unchanged in every language."""
    return [Message.from_text(sentence).to_dict() for sentence in sentences]


def _infer_parameter_names(arrays: Arrays, key: str, runoff_names: tuple[str, ...]) -> list[str]:
    """Return the column names of `arrays[key]`. Each combination of reaches and snow has a different width."""
    for optional_names in ((), _REACH_NAMES, _SNOW_NAMES, _REACH_NAMES + _SNOW_NAMES):
        names = runoff_names + optional_names
        if arrays[key].shape[1:] == (len(names),):
            return list(names)
    raise InconsistencyError(Message("storage.invalid_value", key=key))


def validate_scheme(scheme: SchemeBasis, arrays: Arrays) -> None:
    """Raise `InconsistencyError` if the metadata of the format 1 `scheme` contradict its stored `arrays`."""
    _validate_times(scheme, arrays)
    _validate_area(scheme, arrays)
    _validate_holdout_score(scheme)
    _validate_column_counts(scheme.record)
    _validate_rain_weights(scheme.record)
    _validate_parameters(scheme)
    _validate_sampler(scheme)
    _validate_likelihood(scheme)
    _validate_seed(scheme)
    _validate_reach_count(scheme)
    _validate_river_network(scheme, arrays)


def _get_holdout(scheme: SchemeBasis) -> HoldoutEvaluation:
    if scheme.trial is None:  # every scheme of format 1 has one
        raise InconsistencyError(Message("storage.invalid_value", key="trial"))
    return scheme.trial


def _is_close(actual: np.ndarray | float, expected: np.ndarray | float) -> bool:
    return bool(np.allclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=1e-9))


def _validate_number(key: str, value: float, expected: float, source: str) -> None:
    """Require the `value` of the stored `key` to be `expected`, which is derived from the stored key `source`."""
    message = Message("storage.number_mismatch", key=key, value=value, expected=expected, source=source)
    validate_consistency(_is_close(value, expected), message)


def _validate_times(scheme: SchemeBasis, arrays: Arrays) -> None:
    record = scheme.record
    holdout = _get_holdout(scheme)
    lead_count = len(arrays["errors.ranks"])
    _validate_number("record.step_h", record.step_h, 24 * _MAX_LEAD_DAYS / lead_count, "errors.ranks")
    first_row = len(record) - len(holdout.simulated_m3s)
    _validate_number("trial.first_row", holdout.first_row, first_row, "trial.simulated_m3s")
    is_continuous = np.isfinite(holdout.simulated_m3s).all()
    validate_agreement(record.is_segmented or is_continuous, "record.in_spells", "trial.simulated_m3s")

    flow_m3s = pd.Series(record.flow_m3s, record.times)
    for source, table, time_column in (
        ("trial.largest_flood", holdout.largest_flood, "valid"),
        ("floods.hydrographs", holdout.floods.hydrographs, "time"),
    ):
        if len(table):
            rows = table.dropna(subset="observed")
            record_m3s = flow_m3s.reindex(rows[time_column]).to_numpy()
            validate_agreement(_is_close(record_m3s, rows.observed.to_numpy()), "record.times", source)


def _validate_area(scheme: SchemeBasis, arrays: Arrays) -> None:
    record = scheme.record
    subbasins = record.config.subbasins
    areas_km2 = {
        "record.description.area_km2": record.config.area_km2,
        "record.description.subbasins": sum(subbasin.area_km2 for subbasin in subbasins) if subbasins else None,
        "trace.course": _infer_area_from_checkpoints(record, arrays) if "trace.course" in arrays else None,
        "floods.table": _infer_area_from_floods(record, _get_holdout(scheme).floods.table),
    }
    for source, area_km2 in areas_km2.items():
        if area_km2 is not None:
            _validate_number("record.area_km2", record.area_km2, area_km2, source)


def _infer_area_from_floods(record: Basin, floods: pd.DataFrame) -> float | None:
    """A flood's runoff depth is its volume over the area. Return None if every flood has a gap in its flow."""
    flow_m3s = pd.Series(record.flow_m3s, record.times)
    for flood in floods.itertuples():
        depth_mm = flow_m3s[flood.start : flood.end].sum(skipna=False) / record.m3s_per_mm
        if depth_mm > 0:
            return float(record.area_km2 * depth_mm / flood.observed_depth_mm)
    return None


def _infer_area_from_checkpoints(record: Basin, arrays: Arrays) -> float | None:
    """The checkpoints hold the latest rain as a discharge over the mean flow. Return None if all of it is 0."""
    scaled_rain = arrays["trace.course"][_MEAN_RAIN_ROW]
    rows = int(arrays["trace.first_row"]) - record.count_steps(days=_SPIN_UP_DAYS) + np.arange(len(scaled_rain))
    validate_agreement((rows < len(record)).all(), "record.times", "trace.first_row")
    rain_mm = np.where(rows >= 0, record.rain_mm[rows.clip(0)], 0)
    wet_mask = (rain_mm > 0) & (scaled_rain > 0)
    if not wet_mask.any():
        return None
    m3s_per_mm = np.median(scaled_rain[wet_mask] / rain_mm[wet_mask]) * np.nanmean(record.flow_m3s)
    return float(record.area_km2 * m3s_per_mm / record.m3s_per_mm)


def _validate_holdout_score(scheme: SchemeBasis) -> None:
    """The NSE distinguishes fits with the same settings and times. It is recomputed only if no input has a gap."""
    record = scheme.record
    holdout = _get_holdout(scheme)
    if np.isfinite(record.rain_mm).all() and np.isfinite(record.upstream_m3s).all():
        nse = compute_nse(holdout.simulated_m3s, record.flow_m3s[holdout.first_row :])
        if not np.isnan(nse):
            _validate_number("trial.simulation_nse", holdout.simulation_nse, nse, "trial.simulated_m3s")


def _validate_column_counts(record: Basin) -> None:
    for key, entries, source, array in (
        ("record.description.subbasins", record.config.subbasins, "record.subbasin_rain_mm", record.subbasin_rain_mm),
        ("record.inflows", record.inflows, "record.upstream_m3s", record.upstream_m3s),
        ("record.gauges", record.gauges, "record.gauge_rain_mm", record.gauge_rain_mm),
    ):
        validate_agreement(len(entries) == array.shape[1], key, source)


def _validate_rain_weights(record: Basin) -> None:
    """In most wet steps, each area's rain is the weighted mean of its gauges or sub-basins."""

    def is_weighted_mean(mean_mm: np.ndarray, columns_mm: np.ndarray, weights: np.ndarray) -> bool:
        wet_mask = (record.rain_mm > 0) & (mean_mm > 0) & np.isfinite(columns_mm).all(axis=1)
        matches = np.isclose(columns_mm[wet_mask] @ weights, mean_mm[wet_mask], rtol=_RELATIVE_TOLERANCE, atol=1e-6)
        return not wet_mask.any() or bool(matches.mean() > 0.5)

    subbasins = record.config.subbasins
    if subbasins:
        area_fractions = np.array(build_river_network(record).area_fractions)
        is_consistent = is_weighted_mean(record.rain_mm, record.subbasin_rain_mm, area_fractions)
        validate_agreement(is_consistent, "record.description.subbasins", "record.rain_mm")
    areas = zip(subbasins, record.subbasin_rain_mm.T, strict=True) if subbasins else [(record.config, record.rain_mm)]
    for area, mean_mm in areas:
        if area.weights and record.gauges:
            weights = build_gauge_weighting(area, list(record.gauges), record.config.places).weights
            is_consistent = is_weighted_mean(mean_mm, record.gauge_rain_mm, weights)
            validate_agreement(is_consistent, "weights", "record.gauge_rain_mm")


def _validate_parameters(scheme: SchemeBasis) -> None:
    posterior = scheme.calibration.posterior
    settings = scheme.settings
    members = scheme.member_parameters.xinanjiang
    sampled_names = settings.select_sampled_names(list_sampleable_names(scheme.record))
    validate_agreement(len(sampled_names) == posterior.draws.shape[-1], "settings.vary", "posterior.draws")
    validate_agreement(sorted([*sampled_names, *posterior.fixed]) == sorted(members.names), "posterior.fixed", "sets")
    validate_agreement(settings.snow in (None, includes_snow(members)), "settings.snow", "sets")
    for key, fixed_values in (("posterior.fixed", posterior.fixed), ("settings.fixed", settings.fixed)):
        for name, value in fixed_values.items():
            is_fixed = name in members.names and _is_close(members.get_column(name), value)
            validate_agreement(is_fixed, f"{key}.{name}", "sets")

    has_one_prior_each = set(scheme.calibration.prior_ranges) == set(sampled_names) - set(settings.priors)
    validate_agreement(has_one_prior_each, "settings.priors", "priors")
    draws = posterior.pooled_draws
    interior_draws = draws + _RELATIVE_TOLERANCE * (draws.mean(axis=0) - draws)  # a draw may round onto a bound
    validate_agreement(np.isfinite(posterior.prior.log_density(interior_draws)).all(), "priors", "posterior.draws")


def _validate_sampler(scheme: SchemeBasis) -> None:
    posterior = scheme.calibration.posterior
    sampler = scheme.settings.sampler
    chain_count, retained_count, _ = posterior.draws.shape
    burn_in_count = posterior.burn_in_draws.shape[1]
    draw_count = None if posterior.has_adaptive_length else burn_in_count + retained_count
    validate_agreement(sampler.method == posterior.method, "settings.sampler.method", "posterior.method")
    validate_agreement(sampler.chains == chain_count, "settings.sampler.chains", "posterior.draws")
    validate_agreement(sampler.draws == draw_count, "settings.sampler.draws", "posterior.draws")
    validate_agreement(sampler.burn_in in (None, burn_in_count), "settings.sampler.burn_in", "posterior.burn_in_draws")


def _validate_likelihood(scheme: SchemeBasis) -> None:
    likelihood = scheme.calibration.likelihood
    if not isinstance(likelihood, Likelihood):
        raise InconsistencyError(Message("storage.invalid_value", key="settings.likelihood"))
    needs_variances = scheme.settings.likelihood == "floods_gaussian"
    has_variances = likelihood.variances is not None
    validate_agreement(has_variances == needs_variances, "settings.likelihood", "likelihood.variances")
    if scheme.settings.is_per_flood:
        counts_match = np.array_equal(likelihood.effective_counts, likelihood.squared_errors.counts)
    else:
        counts_match = len(likelihood.effective_counts) <= 1
    validate_agreement(counts_match, "settings.likelihood", "likelihood.counts")


def _draw_member_indices(draw_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(draw_count, _MEMBER_COUNT, replace=draw_count < _MEMBER_COUNT)


def _validate_seed(scheme: SchemeBasis) -> None:
    """The seed selected the members from the draws. The check is skipped if NumPy has changed that random stream."""
    if any(_draw_member_indices(count, 1).sum() != total for count, total in _REFERENCE_INDEX_SUMS.items()):
        return
    posterior = scheme.calibration.posterior
    draws = posterior.pooled_draws
    member_draws = draws[_draw_member_indices(len(draws), scheme.seed)]
    expected_sets = build_parameter_sets(posterior.names, member_draws, posterior.fixed)
    members = scheme.member_parameters.xinanjiang
    validate_agreement(_is_close(members.values, expected_sets.values), "seed", "sets")


def _validate_reach_count(scheme: SchemeBasis) -> None:
    """The upper bound of the default prior of KE depends on the number of reaches."""
    record = scheme.record
    travel_time_range = scheme.calibration.prior_ranges.get("KE")
    if travel_time_range is None:
        return
    area_lag_h = math.ceil(record.area_km2**_HACK_EXPONENT)
    max_lag_h = min(max(_MIN_LAG_H, _MIN_LAG_STEP_COUNT * record.step_h, area_lag_h), _MAX_LAG_H)
    reach_time_h = max(_MIN_TRAVEL_TIME_H, max_lag_h) / build_river_network(record).reach_count
    expected_high = max(reach_time_h, _MIN_REACH_STEP_COUNT * record.step_h)
    validate_agreement(_is_close(travel_time_range.high, expected_high), "reaches", "priors.KE")


def _validate_river_network(scheme: SchemeBasis, arrays: Arrays) -> None:
    """Run the model from one checkpoint to the next, where every input in between was observed."""
    record = scheme.record
    if len(arrays.get("trace.rows", ())) == 0:  # a record that ends between segments has no checkpoint
        return
    contradiction = Message("storage.river_network_mismatch")
    driver = Driver(record)
    members = scheme.member_parameters.xinanjiang
    stored_states = arrays["trace.xinanjiang"]  # (checkpoint, state row, member)
    validate_consistency(driver.build_model(members).state.shape == stored_states.shape[1:], contradiction)
    if not record.is_routed and not record.config.subbasins:
        return
    inputs = [record.rain_mm, record.pet_mm, record.upstream_m3s]
    if includes_snow(members):
        inputs.append(record.temp_c)
    observed_mask = np.isfinite(np.column_stack(inputs)).all(axis=1) & ~record.inter_segment_mask
    rows = arrays["trace.rows"] - record.count_steps(days=_SPIN_UP_DAYS)
    states = dict(zip(rows.tolist(), stored_states, strict=True))
    for first_row, end_row in pairwise(sorted(states)):
        # The steps at both ends count too, because the model is restarted at the start of a segment.
        if first_row > 0 and observed_mask[first_row - 1 : end_row].all():
            model = driver.build_model(members, state=states[first_row])
            model.run(driver.forcing.take(slice(first_row, end_row)))
            validate_consistency(np.allclose(model.state, states[end_row], rtol=1e-5, atol=1e-6), contradiction)
