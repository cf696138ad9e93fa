"""The codec of a scheme: scheme.json for people and programs to read, and scheme.npz for its arrays."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.calibration.regional_prior import Donor
from floodfan.domain.basin import Basin, Event
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.settings import Settings
from floodfan.domain.timeline import Timeline, to_timedelta
from floodfan.fitting.pretrained import Networks, decode_networks, encode_networks
from floodfan.forecasting.flood_study import FloodStudy
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION, FittedScheme, HoldoutEvaluation, SchemeBasis
from floodfan.hydrology.auxiliary_runoff import AuxiliaryRunoffModel
from floodfan.hydrology.basin_model import get_runoff_model, list_parameter_names, validate_parameter_sets
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.snow import includes_snow
from floodfan.postprocessing.error_model import ErrorModel, ErrorNetwork, SpreadFactors
from floodfan.simulation.checkpoints import CheckpointSet
from floodfan.simulation.driver import build_river_network
from floodfan.simulation.forcing_ensemble import Climatology
from floodfan.simulation.members import MemberParameters
from floodfan.simulation.profile import MAX_UNIT_STEPS, BasinProfile
from floodfan.storage import format_1, format_2, format_3, format_4
from floodfan.storage.calibrations import decode_calibration, encode_calibration
from floodfan.storage.container import (
    Arrays,
    Container,
    ContainerBytes,
    Metadata,
    decode_indexed_table,
    validate_agreement,
    validate_consistency,
)
from floodfan.utils.messages import Message

SCHEME_CONTAINER = Container("scheme", Message("storage.scheme"), format=5, builds_tables=False)


class SchemeInputs(NamedTuple):
    """What a scheme was fitted on."""

    record: Basin
    settings: Settings
    is_short: bool


def write_scheme(scheme: FittedScheme, directory: Path, container: Container = SCHEME_CONTAINER) -> None:
    """Write the two files of `scheme` into the existing `directory`, under the names of `container`."""
    container.write_bytes(directory, pack_scheme(scheme))


def pack_scheme(scheme: FittedScheme) -> ContainerBytes:
    """Return the contents of scheme.json and scheme.npz, in the current format."""
    forecaster = scheme.forecaster
    members = forecaster.member_parameters
    calibration_metadata, calibration_arrays = encode_calibration(scheme.calibration)
    holdout_metadata, holdout_arrays = _encode_holdout(scheme.trial) if scheme.trial else ({"trial": None}, {})
    earlier_metadata, earlier_arrays = _encode_holdout(scheme.earlier_trial) if scheme.earlier_trial else (None, {})
    basin_metadata, basin_arrays = encode_basin(forecaster.record)
    metadata = {
        "versions": scheme.versions,
        "model_version": FORECAST_MODEL_VERSION,
        "seed": forecaster.seed,
        "settings": scheme.settings.model_dump(),
        "record": basin_metadata,
        "short_record": forecaster.is_short,
        "donors": [{"name": donor.name, "anomalies": donor.anomalies} for donor in scheme.donors],
        "parameter_names": {"sets": members.xinanjiang.names, "companion": members.auxiliary.names},
        **calibration_metadata,
        **holdout_metadata,
        "earlier": earlier_metadata,
    }
    arrays = {
        **_add_prefix("record", basin_arrays),
        **calibration_arrays,
        "sets": members.xinanjiang.values,
        "companion": members.auxiliary.values,
        **encode_forecast_model(forecaster),
        **holdout_arrays,
        **_add_prefix("earlier", earlier_arrays),
        "sensitivity": scheme.sensitivity.reset_index(),
        **_add_prefix("trace", encode_checkpoints(forecaster.checkpoints) if forecaster.checkpoints else {}),
    }
    return SCHEME_CONTAINER.pack(metadata, arrays)


def encode_forecast_model(forecaster: Forecaster) -> Arrays:
    """Return every array that `fit_forecaster` learns."""
    return {
        **_encode_climatology(forecaster.climatology),
        **_encode_profile(forecaster.profile),
        **encode_networks(Networks(forecaster.fault_classifier, forecaster.error_model.network)),
        **_encode_error_model(forecaster.error_model),
    }


def unpack_scheme(contents: ContainerBytes, path: Path, container: Container = SCHEME_CONTAINER) -> FittedScheme:
    """Decode the `contents` of the files of a scheme that needs no migration. Errors name `path` as their origin."""
    return container.unpack(contents, _decode_scheme, path)


def unpack_scheme_basis(contents: ContainerBytes, path: Path, container: Container = SCHEME_CONTAINER) -> SchemeBasis:
    """Decode all but the forecast model from the `contents` of a scheme's files, in any format."""
    return container.unpack(contents, _decode_basis, path)


def unpack_scheme_inputs(contents: ContainerBytes, path: Path) -> SchemeInputs:
    """Decode only the record and settings from the `contents` of a scheme's files, in any format."""

    def decode(metadata: Metadata, arrays: Arrays) -> SchemeInputs:
        return _decode_inputs(_migrate_metadata(metadata, arrays), arrays)

    # The migration of format 1 takes the parameters' names from the widths of their arrays.
    return SCHEME_CONTAINER.unpack(contents, decode, path, ("record.", "sets", "companion"))


def read_scheme_basis(directory: Path) -> SchemeBasis:
    """Read all but the forecast model of the scheme in `directory`, which therefore needs no migration."""
    return SCHEME_CONTAINER.read(directory, _decode_basis)


def _decode_scheme(metadata: Metadata, arrays: Arrays) -> FittedScheme:
    is_current = metadata["model_version"] == FORECAST_MODEL_VERSION
    validate_consistency(is_current, Message("storage.invalid_value", key="model_version"))
    basis = _decode_basis(metadata, arrays)
    checkpoint_arrays = _select_prefix("trace", arrays)
    networks = decode_networks(arrays)
    forecaster = Forecaster(
        record=basis.record,
        seed=basis.seed,
        is_short=basis.is_short,
        member_parameters=basis.member_parameters,
        climatology=_decode_climatology(arrays),
        profile=_decode_profile(arrays),
        fault_classifier=networks.fault_classifier,
        error_model=_decode_error_model(arrays, networks.error_network),
        checkpoints=decode_checkpoints(checkpoint_arrays) if checkpoint_arrays else None,
    )
    _validate_finite(encode_forecast_model(forecaster))
    return basis.build_scheme(forecaster)


def _migrate_metadata(metadata: Metadata, arrays: Arrays) -> Metadata:
    if metadata["format"] == 1:
        metadata = format_1.migrate_scheme(metadata, arrays)
    if metadata["format"] <= 2:
        metadata = format_2.migrate_scheme(metadata)
    if metadata["format"] <= 3:
        metadata = format_3.migrate_scheme(metadata)
    return metadata


def _decode_inputs(metadata: Metadata, arrays: Arrays) -> SchemeInputs:
    basin_arrays = _select_prefix("record", arrays)
    if metadata["format"] <= 4:
        basin_arrays = format_4.migrate_record_arrays(basin_arrays)
    record = decode_basin(metadata["record"], basin_arrays)
    settings = Settings(**metadata["settings"])
    for key, series in basin_arrays.items():
        validate_consistency(
            len(series) == len(record),
            Message("storage.row_count_mismatch", expected=len(record), key=f"record.{key}", row_count=len(series)),
        )
    return SchemeInputs(record, settings, metadata["short_record"])


def _decode_basis(metadata: Metadata, arrays: Arrays) -> SchemeBasis:
    metadata = _migrate_metadata(metadata, arrays)
    record, settings, is_short = _decode_inputs(metadata, arrays)
    earlier_trial = None
    if metadata["earlier"]:
        earlier_trial = _decode_holdout(metadata["earlier"], _select_prefix("earlier", arrays), record, settings)
    basis = SchemeBasis(
        record=record,
        seed=metadata["seed"],
        settings=settings,
        is_short=is_short,
        donors=tuple(Donor(donor["name"], donor["anomalies"]) for donor in metadata["donors"]),
        calibration=decode_calibration(metadata, arrays, record, settings),
        member_parameters=_decode_member_parameters(metadata, arrays, record),
        sensitivity=decode_indexed_table(arrays["sensitivity"]),
        trial=_decode_holdout(metadata, arrays, record, settings) if metadata["trial"] else None,
        earlier_trial=earlier_trial,
        versions=metadata["versions"],
    )
    if metadata["format"] == 1:
        format_1.validate_scheme(basis, arrays)
    return basis


def _add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{key}": array for key, array in arrays.items()}


def _select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(f"{prefix}."): array for key, array in arrays.items() if key.startswith(f"{prefix}.")}


def encode_messages(messages: Iterable[Message]) -> list[Metadata]:
    """Return the code and parameters of each message, so that it can be rendered in any language."""
    return [message.to_dict() for message in messages]


def decode_messages(values: Iterable[Metadata]) -> tuple[Message, ...]:
    return tuple(map(Message.from_dict, values))


def encode_config(config: BasinConfig) -> Metadata:
    """Return the keys of basin.toml that were set. They are documented, so they need no mapping."""
    return config.model_dump(mode="json", exclude_unset=True)


def decode_config(values: Metadata) -> BasinConfig:
    return BasinConfig(**values)


def encode_timeline(record: Timeline) -> Metadata:
    """Return the keys that a basin and a level record have in common."""
    return {
        "name": record.name,
        "step_h": record.step_h,
        "utc_offset_h": record.utc_offset_h,
        "reading_notes": encode_messages(record.input_notes),
        "times": [record.times[0].isoformat(), record.times[-1].isoformat()],
        "description": encode_config(record.config),
    }


def decode_times(metadata: Metadata) -> pd.DatetimeIndex:
    first_time, last_time = metadata["times"]
    return pd.date_range(first_time, last_time, freq=to_timedelta(metadata["step_h"]), name="time", unit="s")


def encode_basin(basin: Basin) -> tuple[Metadata, Arrays]:
    metadata = encode_timeline(basin) | {
        "area_km2": basin.area_km2,
        "inflows": basin.inflows,
        "gauges": basin.gauges,
        "events": [_encode_event(event) for event in basin.events],
        "in_spells": basin.is_segmented,
    }
    arrays = {
        "rain_mm": basin.rain_mm,
        "pet_mm": basin.pet_mm,
        "flow_m3s": basin.flow_m3s,
        "temp_c": basin.temp_c,
        "level_m": basin.level_m,
        "pool_level_m": basin.pool_level_m,
        "storage_m3": basin.storage_m3,
        "release_m3s": basin.release_m3s,
        "spread_rain_mm": basin.spread_rain_mm,
        "subbasin_rain_mm": basin.subbasin_rain_mm,
        "upstream_m3s": basin.upstream_m3s,
        "gauge_rain_mm": basin.gauge_rain_mm,
    }
    return metadata, arrays


def decode_basin(metadata: Metadata, arrays: Arrays) -> Basin:
    return Basin(
        name=metadata["name"],
        step_h=metadata["step_h"],
        times=decode_times(metadata),
        utc_offset_h=metadata["utc_offset_h"],
        input_notes=decode_messages(metadata["reading_notes"]),
        config=decode_config(metadata["description"]),
        area_km2=metadata["area_km2"],
        rain_mm=arrays["rain_mm"],
        pet_mm=arrays["pet_mm"],
        flow_m3s=arrays["flow_m3s"],
        temp_c=arrays["temp_c"],
        level_m=arrays["level_m"],
        pool_level_m=arrays["pool_level_m"],
        storage_m3=arrays["storage_m3"],
        release_m3s=arrays["release_m3s"],
        spread_rain_mm=arrays["spread_rain_mm"],
        subbasin_rain_mm=arrays["subbasin_rain_mm"],
        upstream_m3s=arrays["upstream_m3s"],
        gauge_rain_mm=arrays["gauge_rain_mm"],
        inflows=tuple(metadata["inflows"]),
        gauges=tuple(metadata["gauges"]),
        events=tuple(Event(name=name, first=first, last=last) for name, first, last in metadata["events"]),
        is_segmented=metadata["in_spells"],
    )


def _encode_event(event: Event) -> list[str]:
    return [event.name, event.first, event.last]


def _decode_member_parameters(metadata: Metadata, arrays: Arrays, record: Basin) -> MemberParameters:
    names = metadata["parameter_names"]
    xinanjiang_sets = ParameterSets(names=tuple(names["sets"]), values=arrays["sets"])
    auxiliary_sets = ParameterSets(names=tuple(names["companion"]), values=arrays["companion"])
    with_snow = includes_snow(xinanjiang_sets)
    for key, parameter_sets, runoff_model in (
        ("sets", xinanjiang_sets, get_runoff_model(xinanjiang_sets.names)),
        ("companion", auxiliary_sets, AuxiliaryRunoffModel),
    ):
        expected_names = list_parameter_names(
            build_river_network(record), with_snow=with_snow, runoff_model=runoff_model
        )
        validate_agreement(set(parameter_sets.names) == set(expected_names), key, "record")
    validate_parameter_sets(xinanjiang_sets)
    _validate_finite({"companion": auxiliary_sets.values})
    return MemberParameters(xinanjiang=xinanjiang_sets, auxiliary=auxiliary_sets)


def _encode_climatology(climatology: Climatology) -> Arrays:
    return {
        "climate.rain_mm": climatology.rain_mm,
        "climate.outlook_weights": climatology.rain_index_weights,
        "climate.outlooks": climatology.sorted_rain_indices,
        "climate.outlook_rows": climatology.rain_index_rows,
        "climate.pet_mm": climatology.pet_mm,
        "climate.temp_cycles": climatology.temp_cycles,
    }


def _decode_climatology(arrays: Arrays) -> Climatology:
    return Climatology(
        rain_mm=arrays["climate.rain_mm"],
        rain_index_weights=arrays["climate.outlook_weights"],
        sorted_rain_indices=arrays["climate.outlooks"],
        rain_index_rows=arrays["climate.outlook_rows"],
        pet_mm=arrays["climate.pet_mm"],
        temp_cycles=arrays["climate.temp_cycles"],
    )


def _encode_profile(profile: BasinProfile) -> Arrays:
    arrays = {
        "unit_steps": profile.unit_steps,
        "mean_flow_m3s": profile.mean_flow_m3s,
        "max_flow_m3s": profile.max_flow_m3s,
        "rain_per_mm": profile.rain_per_mm,
        "storm_mm": profile.storm_mm,
        "max_rain_mm": profile.max_rain_mm,
        "mean_pet_mm": profile.mean_pet_mm,
        "monthly_rain_mm": profile.monthly_rain_mm,
        "signature_names": list(profile.signatures),
        "signatures": list(profile.signatures.values()),
    }
    return _add_prefix("profile", {key: np.asarray(values) for key, values in arrays.items()})


def _decode_profile(arrays: Arrays) -> BasinProfile:
    profile = _select_prefix("profile", arrays)
    unit_steps = int(profile["unit_steps"])
    validate_consistency(1 <= unit_steps <= MAX_UNIT_STEPS, Message("storage.invalid_value", key="profile.unit_steps"))
    return BasinProfile(
        unit_steps=unit_steps,
        mean_flow_m3s=float(profile["mean_flow_m3s"]),
        max_flow_m3s=float(profile["max_flow_m3s"]),
        rain_per_mm=float(profile["rain_per_mm"]),
        storm_mm=float(profile["storm_mm"]),
        max_rain_mm=float(profile["max_rain_mm"]),
        mean_pet_mm=float(profile["mean_pet_mm"]),
        monthly_rain_mm=profile["monthly_rain_mm"],
        signatures=dict(zip(profile["signature_names"].tolist(), profile["signatures"].tolist(), strict=True)),
    )


def _encode_error_model(error_model: ErrorModel) -> Arrays:
    """`encode_networks` has its network."""
    return {
        "errors.spread.rain_known": error_model.spread_factors.rain_known,
        "errors.spread.rain_unknown": error_model.spread_factors.rain_unknown,
        "errors.noise": error_model.noise,
        "errors.groups": error_model.groups,
        "errors.min_flow": np.array(error_model.min_flow),
        "errors.dry_flow": np.array(error_model.dry_flow),
        "errors.scale_deviation": np.array(error_model.scale_deviation),
    }


def _decode_error_model(arrays: Arrays, network: ErrorNetwork) -> ErrorModel:
    member_shape = (len(arrays["sets"]),)
    validate_agreement(arrays["errors.noise"].shape[1:] == member_shape, "errors.noise", "sets")
    validate_agreement(arrays["errors.groups"].shape == member_shape, "errors.groups", "sets")
    return ErrorModel(
        network=network,
        spread_factors=SpreadFactors(arrays["errors.spread.rain_known"], arrays["errors.spread.rain_unknown"]),
        noise=arrays["errors.noise"],
        groups=arrays["errors.groups"],
        min_flow=float(arrays["errors.min_flow"]),
        dry_flow=float(arrays["errors.dry_flow"]),
        scale_deviation=float(arrays.get("errors.scale_deviation", 0)),  # format 3 has none
    )


def encode_checkpoints(checkpoints: CheckpointSet) -> Arrays:
    return {
        "first_row": np.array(checkpoints.first_row),
        "rows": checkpoints.rows,
        "digests": checkpoints.digests,
        **_add_prefix("series", checkpoints.series),
        **_add_prefix("states", checkpoints.states),
    }


def decode_checkpoints(arrays: Arrays) -> CheckpointSet:
    states = _select_prefix("states", arrays)
    _validate_finite(_add_prefix("trace.states", states))
    return CheckpointSet(
        first_row=int(arrays["first_row"]),
        series=_select_prefix("series", arrays),
        rows=arrays["rows"],
        digests=arrays["digests"],
        states=states,
    )


def _encode_holdout(holdout: HoldoutEvaluation) -> tuple[Metadata, Arrays]:
    holdout_metadata = {
        "model_version": holdout.model_version,
        "first_row": holdout.first_row,
        "converged": holdout.converged,
        "had_snow": holdout.had_snow,
        "simulation_nse": None if np.isnan(holdout.simulation_nse) else holdout.simulation_nse,  # JSON has no NaN
    }
    metadata = {"trial": holdout_metadata, "floods_passed_over": encode_messages(holdout.floods.excluded_floods)}
    arrays = {
        "trial.simulated_m3s": holdout.simulated_m3s,
        "trial.scores": holdout.scores,
        "trial.pit": holdout.pit,
        "trial.exceedances": holdout.exceedances,
        "trial.outlooks": holdout.outlooks,
        "trial.chances": holdout.chances,
        "trial.reliability": holdout.reliability,
        "trial.updated_grades": holdout.updated_grades,
        "trial.largest_flood": holdout.largest_flood,
        "floods.table": holdout.floods.table,
        "floods.hydrographs": holdout.floods.hydrographs,
    }
    return metadata, arrays


def _decode_holdout(metadata: Metadata, arrays: Arrays, record: Basin, settings: Settings) -> HoldoutEvaluation:
    holdout_metadata = metadata["trial"]
    simulation_nse = holdout_metadata["simulation_nse"]
    floods = FloodStudy(
        name=record.name,
        step_h=record.step_h,
        settings=settings,
        table=arrays["floods.table"],
        hydrographs=arrays["floods.hydrographs"],
        excluded_floods=decode_messages(metadata["floods_passed_over"]),
        converged=holdout_metadata["converged"],
    )
    return HoldoutEvaluation(
        first_row=holdout_metadata["first_row"],
        converged=holdout_metadata["converged"],
        had_snow=holdout_metadata["had_snow"],
        simulated_m3s=arrays["trial.simulated_m3s"],
        simulation_nse=np.nan if simulation_nse is None else simulation_nse,
        scores=arrays["trial.scores"],
        pit=arrays["trial.pit"],
        exceedances=arrays["trial.exceedances"],
        outlooks=arrays["trial.outlooks"],
        chances=arrays["trial.chances"],
        reliability=arrays["trial.reliability"],
        floods=floods,
        updated_grades=arrays["trial.updated_grades"],
        largest_flood=arrays["trial.largest_flood"],
        model_version=holdout_metadata["model_version"],
    )


def _validate_finite(arrays: Arrays) -> None:
    """Require finite `arrays`, since a NaN would make every probability 0."""
    for key, array in arrays.items():
        validate_consistency(
            array.dtype.kind == "U" or np.isfinite(array).all(), Message("storage.invalid_value", key=key)
        )
