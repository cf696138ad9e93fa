"""The codecs of an archive's cells: arrays as NPZ, quantile tables as CSV, and all else as JSON."""

import io
import json
from base64 import b64decode, b64encode
from collections.abc import Iterable
from hashlib import sha256
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin, Scenarios
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.release_limits import DownstreamPoint, RecommendedRelease
from floodfan.domain.release_policies import FreeRelease, ReleasePlan, ReleasePolicy, RuleRelease
from floodfan.domain.suspect_values import Ruling
from floodfan.forecasting.request import ForecastRequest, RainAssumption, UpstreamDoubt
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION, FittedScheme, SchemeBasis
from floodfan.simulation.checkpoints import CheckpointSet
from floodfan.simulation.ensemble import Coupling
from floodfan.storage import format_1, format_4
from floodfan.storage.container import decode_npz
from floodfan.storage.schemes import (
    decode_basin,
    decode_checkpoints,
    decode_config,
    decode_messages,
    encode_checkpoints,
    encode_config,
    encode_forecast_model,
    encode_messages,
)
from floodfan.utils.messages import Message

_MAX_MEMBER_CODE = 4095


class BasinContext(NamedTuple):
    """What a cycle knew of its basin, other than the observations."""

    name: str
    utc_offset_s: int | None
    config: BasinConfig
    events: dict[str, tuple[int, int]]  # the first and last label of each, in seconds since 1970


def compute_scheme_digest(scheme: FittedScheme) -> str:
    """Return the SHA-256 that identifies `scheme` in an archive, with all of its forecast model."""
    versions = FORECAST_MODEL_VERSION, scheme.trial and scheme.trial.model_version
    digest = sha256(repr((compute_basis_digest(scheme.basis), versions)).encode())
    for key, array in sorted(encode_forecast_model(scheme.forecaster).items()):
        digest.update(key.encode())
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()


def compute_basis_digest(basis: SchemeBasis) -> str:
    """Return the SHA-256 that identifies a fit. It is the same in every format, and before and after a migration."""
    record = basis.record
    metadata = (
        basis.seed,
        record.name,
        record.area_km2,
        record.times[0].isoformat(),
        record.times[-1].isoformat(),
        record.config.model_dump_json(exclude=None if record.config.reservoir else {"reservoir"}),  # as in format 4
        basis.settings.model_dump_json(),
    )
    digest = sha256(repr(metadata).encode())
    for parameter_sets in (basis.member_parameters.xinanjiang, basis.member_parameters.auxiliary):
        digest.update(parameter_sets.values.tobytes())
    return digest.hexdigest()


def encode_context(context: BasinContext) -> str:
    values = {
        "name": context.name,
        "utc_offset_s": context.utc_offset_s,
        "description": encode_config(context.config),
        "events": context.events,
    }
    return json.dumps(values, ensure_ascii=False)


def decode_context(text: str) -> BasinContext:
    values = json.loads(text)
    return BasinContext(
        name=values["name"],
        utc_offset_s=values["utc_offset_s"],
        config=decode_config(values["description"]),
        events={name: (first_s, last_s) for name, (first_s, last_s) in values["events"].items()},
    )


def encode_notes(notes: Iterable[Message]) -> str:
    return json.dumps(encode_messages(notes), ensure_ascii=False)


def decode_notes(text: str) -> tuple[Message, ...]:
    return decode_messages(json.loads(text))


def encode_quantiles(table: pd.DataFrame) -> str:
    return table.to_csv(index=False, lineterminator="\n", float_format="%.10g")


def decode_quantiles(text: str) -> pd.DataFrame:
    return pd.read_csv(io.StringIO(text), parse_dates=["issued", "valid"], date_format="ISO8601")


def decode_central_forecast(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the valid times of a quantile table in seconds since 1970, and its median, or else its mean, in m³/s."""
    header, *lines = text.splitlines()
    names = header.split(",")
    indices = names.index("valid"), names.index("q50" if "q50" in names else "mean")
    valid_times, flow_m3s = np.loadtxt(lines, "M8[s],f8", delimiter=",", usecols=indices, unpack=True, ndmin=1)
    return valid_times.astype(np.int64), flow_m3s


def pack_members(members_m3s: np.ndarray) -> bytes:
    """Compress the (lead, member) flows. Each changes by at most 1/4095 of the highest, and low flows by far less.

    Their square roots are quantised to 12 bits. The differences between leads are stored, with the sign in the lowest
    bit, as a plane of low bytes and one of high bytes. The latter is nearly all 0.
    """
    max_m3s = float(members_m3s.max())
    codes = np.rint(_MAX_MEMBER_CODE * np.sqrt(members_m3s.clip(0) / (max_m3s or 1))).astype(int)
    differences = np.diff(codes, axis=0, prepend=0)
    high_bytes, low_bytes = np.divmod(2 * np.abs(differences) + (differences < 0), 256)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, max_m3s=max_m3s, low=low_bytes.astype(np.uint8), high=high_bytes.astype(np.uint8))
    return buffer.getvalue()


def unpack_members(content: bytes) -> np.ndarray:
    """Return the (lead, member) flows in m³/s."""
    arrays = decode_npz(content)
    magnitudes, sign_bits = np.divmod(256 * arrays["high"].astype(int) + arrays["low"], 2)
    codes = np.where(sign_bits, -magnitudes, magnitudes).cumsum(axis=0)
    return arrays["max_m3s"] * (codes / _MAX_MEMBER_CODE) ** 2


def pack_checkpoints(checkpoints: CheckpointSet) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **encode_checkpoints(checkpoints))
    return buffer.getvalue()


def unpack_checkpoints(content: bytes) -> CheckpointSet:
    return decode_checkpoints(decode_npz(content))


def decode_format_1_basin(content: bytes) -> Basin:
    """Decode the column readings of a format 1 archive: an NPZ file, with the metadata as JSON in the array about."""
    arrays = decode_npz(content)
    metadata = format_1.migrate_record(json.loads(arrays["about"].item()))
    return decode_basin(metadata, format_4.migrate_record_arrays(arrays))


def migrate_format_1_request(text: str) -> str:
    return json.dumps(format_1.migrate_request(json.loads(text)))


def encode_request(request: ForecastRequest) -> str:
    values = {
        "issued": request.issued.isoformat(),
        "steps": request.step_count,
        "rains": [_encode_rain(rain) for rain in request.rain_assumptions],
        "inflow_m3s": request.inflow_m3s,
        "wetness": request.relative_soil_moisture,
        "percents": request.percents,
        "thresholds_m3s": request.thresholds_m3s,
        "empty_rows_skipped": request.skipped_row_count,
        "stale_h": request.stale_h,
        "inflow_label": request.inflow_label,
        "other_inflows": request.other_inflows,
        "rain_so_far_mm": request.rain_so_far_mm,
        "flow_so_far_m3s": request.flow_so_far_m3s,
        "level_so_far_m": request.level_so_far_m,
        "elapsed_fraction": request.elapsed_fraction,
        "rulings": _encode_rulings(request.rulings),
    }
    if request.is_inflow_sampled:
        values["inflow_sampled"] = True
    if request.has_rating_error:
        values["rating_error"] = True
    if request.is_replay:
        values["replay"] = True
    if request.releases:
        values["releases"] = [{"label": label, **_encode_release(policy)} for label, policy in request.releases.items()]
    if point := request.downstream:
        arrays = {"kernel": point.kernel, "other_flow_m3s": point.other_flow_m3s}
        values["downstream"] = {
            "name": point.name,
            "tail_fraction": point.tail_fraction,
            "arrays": _encode_arrays(arrays),
        }
    if request.rain_assumptions[0].coupling.noise is not None:
        values["couplings"] = [_encode_coupling(rain.coupling) for rain in request.rain_assumptions]
        values["upstream_doubts"] = request.upstream_doubts
    return json.dumps(values, default=np.ndarray.tolist)


def decode_request(text: str) -> ForecastRequest:
    values = json.loads(text)
    rains = [_decode_rain(rain) for rain in values["rains"]]
    for index, coupling in enumerate(values.get("couplings", [])):
        rains[index] = rains[index]._replace(coupling=_decode_coupling(coupling))
    return ForecastRequest(
        issued=pd.Timestamp(values["issued"]),
        step_count=values["steps"],
        rain_assumptions=tuple(rains),
        inflow_m3s=_decode_optional_array(values["inflow_m3s"]),
        relative_soil_moisture=values["wetness"],
        percents=values["percents"],
        thresholds_m3s=values["thresholds_m3s"],
        skipped_row_count=values["empty_rows_skipped"],
        stale_h=values["stale_h"],
        inflow_label=values["inflow_label"],
        other_inflows=tuple((label, np.array(plan, float)) for label, plan in values["other_inflows"]),
        is_inflow_sampled=values.get("inflow_sampled", False),
        has_rating_error=values.get("rating_error", False),
        is_replay=values.get("replay", False),
        rain_so_far_mm=values["rain_so_far_mm"],
        flow_so_far_m3s=values["flow_so_far_m3s"],
        level_so_far_m=values["level_so_far_m"],
        elapsed_fraction=values["elapsed_fraction"],
        rulings=decode_rulings(text),
        releases={entry["label"]: _decode_release(entry) for entry in values.get("releases", [])},
        downstream=_decode_downstream_point(values["downstream"]) if "downstream" in values else None,
        upstream_doubts=tuple(UpstreamDoubt(*doubt) for doubt in values.get("upstream_doubts", [])),
    )


def decode_rulings(request_text: str) -> tuple[Ruling, ...]:
    """Return the rulings of an encoded request. One from before there were rulings lacks the key."""
    return tuple(
        Ruling(action, series, pd.Timestamp(time), value)
        for action, series, values in json.loads(request_text).get("rulings", [])
        for time, value in values.items()
    )


def _encode_rulings(rulings: Iterable[Ruling]) -> list[Any]:
    return [
        [action, series, {ruling.time.isoformat(): ruling.value for ruling in group}]
        for (action, series), group in groupby(rulings, lambda ruling: (ruling.action, ruling.series))
    ]


def _encode_rain(rain: RainAssumption) -> list[Any]:
    future = rain.future if isinstance(rain.future, str) else _encode_scenarios(rain.future)
    values = [rain.label, rain.kind, future, rain.padded_step_count, rain.ignored_rain_mm]
    return [*values, rain.table_member_count] if rain.table_member_count else values


def _decode_rain(values: list[Any]) -> RainAssumption:
    label, kind, future, padded_step_count, ignored_rain_mm, *optional = values
    if isinstance(future, list):
        future = _decode_scenarios(future)
    return RainAssumption(
        label=label,
        kind=kind,
        future=future,
        padded_step_count=padded_step_count,
        ignored_rain_mm=ignored_rain_mm,
        table_member_count=optional[0] if optional else 0,
    )


def _encode_release(policy: ReleasePolicy | RecommendedRelease) -> dict[str, Any]:
    match policy:
        case ReleasePlan():
            return {"kind": "plan", "starts_s": policy.starts_s, "release_m3s": policy.release_m3s}
        case RecommendedRelease():
            raise ValueError("a recommended release must be stored as the plan that it gave")
    return {"kind": "free" if isinstance(policy, FreeRelease) else "rules"}


def _decode_release(values: dict[str, Any]) -> ReleasePolicy:
    if values["kind"] == "plan":
        return ReleasePlan(np.array(values["starts_s"], float), np.array(values["release_m3s"], float))
    return FreeRelease() if values["kind"] == "free" else RuleRelease()


def _decode_downstream_point(values: dict[str, Any]) -> DownstreamPoint:
    arrays = decode_npz(b64decode(values["arrays"]))
    return DownstreamPoint(arrays["kernel"], arrays["other_flow_m3s"], values["tail_fraction"], values["name"])


def _encode_arrays(arrays: dict[str, Any]) -> str:
    """Return an NPZ file in Base64."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return b64encode(buffer.getvalue()).decode()


def _encode_coupling(coupling: Coupling) -> str:
    """The members' inflow is rounded as by `pack_members`, and all else is exact."""
    arrays: dict[str, Any] = {
        "noise": coupling.noise,
        "rain_mm": coupling.rain_mm,
        "reference_m3s": coupling.reference_m3s,
    }
    if coupling.inflow_m3s is not None:
        arrays["inflow_m3s"] = np.frombuffer(pack_members(coupling.inflow_m3s[0]), np.uint8)
    return _encode_arrays({key: array for key, array in arrays.items() if array is not None})


def _decode_coupling(text: str) -> Coupling:
    arrays = decode_npz(b64decode(text))
    return Coupling(
        noise=arrays["noise"],
        rain_mm=arrays.get("rain_mm"),
        reference_m3s=arrays.get("reference_m3s"),
        inflow_m3s=unpack_members(arrays["inflow_m3s"].tobytes())[None] if "inflow_m3s" in arrays else None,
    )


def _encode_scenarios(scenarios: Scenarios) -> list[Any]:
    return [scenarios.rain_mm, scenarios.temp_c, scenarios.upstream_m3s]


def _decode_scenarios(values: list[Any]) -> Scenarios:
    rain_mm, temp_c, upstream_m3s = values
    return Scenarios(
        rain_mm=np.array(rain_mm, float),
        temp_c=_decode_optional_array(temp_c),
        upstream_m3s=_decode_optional_array(upstream_m3s),
    )


def _decode_optional_array(values: list[Any] | None) -> np.ndarray | None:
    return None if values is None else np.array(values, float)
