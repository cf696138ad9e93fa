"""The inputs of a run of the General Adapter of Delft-FEWS: its run file, and the role of each series in it."""

import html
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args
from xml.etree.ElementTree import Element
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pydantic import Field

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig, CatchmentConfig, FileConfig, TableLayout
from floodfan.domain.forecast_options import RainKeyword, RainOption
from floodfan.domain.observations import RawSeries, SourceData
from floodfan.domain.timeline import HOUR_S
from floodfan.domain.variables import Variable
from floodfan.io.basin_config import read_basin_config
from floodfan.io.data_files import expand_paths
from floodfan.io.files import read_bytes
from floodfan.io.formats.pi_xml import (
    MAX_LISTED_LABEL_COUNT,
    ZONE_TAGS,
    PiSeries,
    convert_pi_series,
    count_shared_events,
    decode_xml,
    get_child,
    get_standard_offset_s,
    has_forecast_id,
    identify_series,
    is_pi_series_file,
    iterate_elements,
    parse_element_time,
    parse_pi_zone,
    read_pi_series,
    translate_parse_errors,
)
from floodfan.io.records import is_basin_config
from floodfan.io.tables.series import TableReader
from floodfan.io.what_if import parse_rain_option
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text
from floodfan.utils.validation import StrictModel, validate_model

FALLBACK_DIAGNOSTICS_NAME = "floodfan_diagnostics.xml"
_OUTPUT_TAGS = "outputTimeSeriesFile", "outputNetcdfFile"
_SUPPORTED_TAGS = "inputTimeSeriesFile", "outputDiagnosticFile", *_OUTPUT_TAGS
_FORCING_TAGS = "inputNetcdfFile", "inputMapStackFile"  # these may hold rain, so a run without them would be wrong
_FORECAST_KINDS = "rain", "temp", "upstream"
_PATH_ELEMENT_PATTERN = re.compile(
    r"<(?:\w+:)?(?P<tag>workDir|(?:input|output)\w+File)\s*>(?:<!\[CDATA\[(?P<cdata>.*?)]]>|(?P<text>[^<]*))</"
)
_COMMENT_PATTERN = re.compile(r"(?s)<!--.*?(-->|$)")

type _RainSelector = str | Path | None
"""The property rain: an existing file, a keyword, totals or a series id. None if it is unset."""


class RunProperties(StrictModel):
    """The properties of a run file, as it spells them."""

    scheme: str
    station: str | None = None
    data: str | None = None
    rain: str | None = None
    quantiles: str | None = None
    out: str | None = None
    archive: str | None = None
    allow_stale: bool = Field(default=False, strict=False)  # every value of a run file is text


@dataclass(frozen=True)
class FewsRun:
    """A run file. `time0` and `end` are aware, in the run's zone."""

    path: Path
    work_directory: Path  # the base of relative paths
    time0: pd.Timestamp
    end: pd.Timestamp
    input_paths: list[Path]
    output_paths: list[Path]
    unsupported_files: list[tuple[str, Path]]  # every other input and output file, with its tag
    properties: RunProperties

    @property
    def utc_offset_h(self) -> float:
        """The offset of standard time, in a zone with daylight saving."""
        return get_standard_offset_s(self.time0) / HOUR_S

    @property
    def scheme_directory(self) -> Path:
        return self.work_directory / self.properties.scheme

    @property
    def data_path(self) -> Path | None:
        return self._resolve_path(self.properties.data)

    @property
    def output_directory(self) -> Path | None:
        return self._resolve_path(self.properties.out)

    @property
    def archive_path(self) -> Path | None:
        return self._resolve_path(self.properties.archive)

    def _resolve_path(self, text: str | None) -> Path | None:
        return None if text is None else self.work_directory / text


class ForecastSeries(NamedTuple):
    raw: RawSeries  # its `station_code` is the locationId
    member: str


class RunInputs(NamedTuple):
    observation_source: Path | BasinConfig
    rain: RainOption | None  # None to use the rain after time0 in the input files
    forecasts: list[ForecastSeries]  # of rain, temperature and inflow
    warnings: list[Message]


class _InputSeries(NamedTuple):
    path: Path
    series: PiSeries
    variable: Variable | None  # None if the id is unknown
    is_forecast: bool

    @property
    def kind(self) -> str | None:
        return self.variable.kind if self.variable else None

    @property
    def quantity(self) -> str | None:
        """The kind, or for an inflow its name."""
        return self.variable.name if self.variable and self.kind == "upstream" else self.kind

    @property
    def series_id(self) -> tuple[str, frozenset[str]]:
        """The parameter and the qualifiers, without the location."""
        return self.series.parameter, frozenset(self.series.qualifiers)

    @property
    def utc_times_s(self) -> np.ndarray:
        return self.series.times_s - (self.series.offset_s or 0)

    def has_values_until(self, time: pd.Timestamp) -> bool:
        return bool(np.any(self.utc_times_s <= time.timestamp(), where=~np.isnan(self.series.values)))

    def has_values_after(self, time: pd.Timestamp) -> bool:
        return bool(np.any(self.utc_times_s > time.timestamp(), where=~np.isnan(self.series.values)))

    def is_selected_by(self, rain: _RainSelector) -> bool:
        """Return whether `rain` is unset, or names the file or the id of this series."""
        return rain in (None, self.path, self.series.parameter, self.series.label)


# The run file


def read_run_file(path: Path) -> FewsRun:
    """Read the file that the adapter's exportRunFileActivity writes."""
    with translate_parse_errors(path):
        *_, root = iterate_elements(path)
        if root.tag != "Run":
            raise InputError(Message("fews.not_run_file", path=path))
        work_directory = path.parent / root.findtext("workDir", "").strip()
        files = [
            (element.tag, work_directory / text)
            for element in root
            if element.tag.startswith(("input", "output")) and (text := (element.text or "").strip())
        ]
        output_paths = [file for tag, file in files if tag in _OUTPUT_TAGS]
        if not output_paths:
            raise InputError(Message("fews.output_missing", path=path))
        zone_elements = [element for element in root if element.tag in ZONE_TAGS] or [get_child(root, "timeZone")]
        zone = parse_pi_zone(zone_elements[-1])

        def parse_time(tag: str) -> pd.Timestamp:
            return pd.Timestamp(parse_element_time(get_child(root, tag)).replace(tzinfo=zone))

        return FewsRun(
            path=path,
            work_directory=work_directory,
            time0=parse_time("time0"),
            end=parse_time("endDateTime"),
            input_paths=list(dict.fromkeys(file.resolve() for tag, file in files if tag == "inputTimeSeriesFile")),
            output_paths=output_paths,
            unsupported_files=[(tag, file) for tag, file in files if tag not in _SUPPORTED_TAGS],
            properties=_parse_properties(root, path),
        )


def find_diagnostics_path(path: Path) -> Path:
    """Return the outputDiagnosticFile of the run file at `path`, which may be malformed."""
    files = _search_files(path)
    if (diagnostics_path := dict(files).get("outputDiagnosticFile")) is None:
        read_run_file(path)  # a malformed file is the likelier cause
        raise InputError(Message("fews.diagnostics_missing", path=path))
    other_paths = [path, *(file for tag, file in files if tag != "outputDiagnosticFile")]
    if diagnostics_path.resolve() in map(Path.resolve, other_paths):
        raise InputError(Message("fews.diagnostics_path_conflict", path=diagnostics_path))
    return diagnostics_path


def find_output_paths(path: Path) -> list[Path]:
    """Return the files of series that the run file at `path` names as outputs, and not also as inputs."""
    files = _search_files(path)
    input_paths = [file.resolve() for tag, file in files if tag.startswith("input")]
    return [file for tag, file in files if tag in _OUTPUT_TAGS and file.resolve() not in input_paths]


def _search_files(path: Path) -> list[tuple[str, Path]]:
    """Return the tag and path of each file in the run file at `path`. It is not parsed, as it may be malformed."""
    content = read_bytes(path)
    try:
        text = decode_xml(path, content)
    except InputError, UnicodeError, LookupError:
        text = content.decode(errors="replace")
    path_elements = [
        (match["tag"], (match["cdata"] or html.unescape(match["text"] or "")).strip())
        for match in _PATH_ELEMENT_PATTERN.finditer(_COMMENT_PATTERN.sub("", text))
    ]
    work_directory = path.parent / dict(path_elements).get("workDir", "")
    return [(tag, work_directory / name) for tag, name in path_elements if name and tag != "workDir"]


def _parse_properties(root: Element, path: Path) -> RunProperties:
    """An empty value leaves its property unset, as an empty global property of Delft-FEWS does."""
    entries = [element.attrib for element in root.iterfind("properties/*") if element.tag != "description"]
    if repeated := [key for key, count in Counter(entry["key"] for entry in entries).items() if count > 1]:
        raise InputError(Message("fews.property_repeated", path=path, key=repeated[0]))
    if invalid := [entry["key"] for entry in entries if "value" not in entry]:
        raise InputError(Message("fews.property_without_value", path=path, key=invalid[0]))
    values = {entry["key"]: entry["value"].strip() for entry in entries if entry["value"].strip()}
    return validate_model(RunProperties, values, Message("fews.properties", path=path))


# The input series


def read_inputs(run: FewsRun, fitted: Basin) -> RunInputs:
    """Classify each input series of `run` as observed, forecast or unused. `fitted` is the scheme's record."""
    data_path = run.data_path
    data_config = read_basin_config(data_path) if data_path and is_basin_config(data_path) else BasinConfig()
    config = fitted.config.override_with(data_config)
    columns = fitted.config.columns | data_config.drop_source_settings().columns
    layout = TableLayout(columns=columns, station=config.station)
    reader = TableReader(layout, fitted.area_km2, keep_unknown_columns=False, has_pool=fitted.has_pool)
    observed_paths = _list_data_files(data_path, data_config) if data_path else run.input_paths
    warnings = _check_unsupported_files(run, observed_paths)

    rain = _resolve_rain_selector(run)
    inputs = _read_input_series(run, rain, reader)
    forecasts = [item for item in inputs if item.is_forecast and item.has_values_after(run.time0)]
    forecasts += _find_observed_ensembles(inputs, run.time0)
    rains = [item for item in forecasts if item.kind == "rain" and item.is_selected_by(rain)]
    selected = _select_rain_forecast(rains, run, config.station)
    # Unless the property rain selects input series, it is an option like --rain.
    rain_option = None if any(item.is_selected_by(rain) for item in inputs) else rain
    if not (isinstance(rain_option, Path) or rain_option == "observed"):  # those supply temperature and inflow too
        selected += [item for item in forecasts if item.kind in ("temp", "upstream")]

    warnings += [
        Message("fews.file_unused", path=path)
        for path in run.input_paths
        if path not in (*observed_paths, rain) and not is_pi_series_file(path)
    ]
    warnings += _describe_unused_series(inputs, selected, observed_paths)
    warnings += _describe_unweighted_gauges(inputs, selected, config)
    return RunInputs(
        observation_source=data_path or _build_observation_config(run, fitted, inputs, rain_option),
        rain=None if rain_option is None else parse_rain_option(rain_option, config),
        forecasts=[
            ForecastSeries(convert_pi_series(path, series, variable, reader, SourceData()), series.member)
            for path, series, variable, _ in selected
            if variable
        ],
        warnings=warnings,
    )


def _list_data_files(data_path: Path, config: BasinConfig) -> list[Path]:
    files = config.files if is_basin_config(data_path) else [FileConfig(path=data_path.name)]
    return [path.resolve() for file in files for path in expand_paths(file, data_path.parent)]


def _check_unsupported_files(run: FewsRun, observed_paths: list[Path]) -> list[Message]:
    """Raise InputError for a file that may hold forcing data, and return a warning for each other one."""
    warnings = []
    for tag, path in run.unsupported_files:
        if path.resolve() in observed_paths:
            continue
        if tag in _FORCING_TAGS:
            raise InputError(Message("fews.forcing_file_unsupported", run_path=run.path, tag=tag, path=path))
        if tag.startswith("input"):
            warnings.append(Message("fews.file_not_read", tag=tag, path=path))
        else:
            warnings.append(Message("fews.file_not_written", tag=tag, path=path))
    return warnings


def _resolve_rain_selector(run: FewsRun) -> _RainSelector:
    rain = run.properties.rain
    if rain is None:
        return None
    path = run.work_directory / rain
    if path.is_file():
        return path.resolve()
    return rain.lower() if rain.lower() in get_args(RainKeyword) else rain


def _read_input_series(run: FewsRun, rain: _RainSelector, reader: TableReader) -> list[_InputSeries]:
    paths = dict.fromkeys([*run.input_paths, rain] if isinstance(rain, Path) else run.input_paths)
    inputs = [
        _InputSeries(path, *(identify_series(series, reader) or (series, None, False)))
        for path in filter(is_pi_series_file, paths)
        for series in read_pi_series(path, run.time0.tzinfo)
    ]
    return _mark_continuations(_mark_selected_rain(inputs, rain, run), run.time0)


def _mark_selected_rain(inputs: list[_InputSeries], rain: _RainSelector, run: FewsRun) -> list[_InputSeries]:
    """Mark as forecast the series that `rain` names, whatever their id, unless the observations need them."""
    selected = [item for item in inputs if rain is not None and item.is_selected_by(rain)]
    if not selected or any(item.kind == "rain" and item.is_forecast for item in selected):
        return inputs
    kinds = {item.kind for item in selected}
    has_other_rain = any(item.kind == "rain" and not (item.is_forecast or item.is_selected_by(rain)) for item in inputs)
    is_needed = "flow" in kinds or "level" in kinds or "pool_level" in kinds or ("rain" in kinds and not has_other_rain)
    if is_needed and selected[0].path in run.input_paths:
        return inputs
    default_variable = Variable("rain") if isinstance(rain, str) else None
    return [
        item._replace(variable=item.variable or default_variable, is_forecast=True)
        if item.is_selected_by(rain)
        else item
        for item in inputs
    ]


def _mark_continuations(inputs: list[_InputSeries], time0: pd.Timestamp) -> list[_InputSeries]:
    """Mark as forecast a series with an observed id that only continues another, such as P beside P.obs.

    A forecast of flow at the location of an inflow becomes a forecast of that inflow.
    """
    observed = [
        item
        for item in inputs
        if not (item.is_forecast or has_forecast_id(item.series)) and item.has_values_until(time0)
    ]
    observed_ids = {(item.series_id, bool(item.series.member)) for item in observed}
    observed_quantities = {item.quantity for item in observed}
    inflows_by_location = {item.series.location: item.variable for item in observed if item.kind == "upstream"}

    def mark_series(item: _InputSeries) -> _InputSeries:
        if item.is_forecast and item.kind == "flow":
            return item._replace(variable=inflows_by_location.get(item.series.location, item.variable))
        is_continuation = (
            item.kind in _FORECAST_KINDS
            and item.quantity in observed_quantities
            and (item.series_id, bool(item.series.member)) not in observed_ids
            and item.has_values_after(time0)
        )
        return item._replace(is_forecast=True) if is_continuation else item

    return list(map(mark_series, inputs))


def _find_observed_ensembles(inputs: list[_InputSeries], time0: pd.Timestamp) -> list[_InputSeries]:
    """Return the rain members that share the observations up to time0, and have a forecast each after it."""
    members_by_label = defaultdict(list)
    for item in inputs:
        if item.kind == "rain" and item.series.member and not item.is_forecast:
            members_by_label[item.series.label].append(item)
    ensembles = [members for members in members_by_label.values() if len(members) > 1]
    for members in ensembles:
        first = members[0]
        observed_count = np.count_nonzero(first.utc_times_s <= time0.timestamp())
        if count_shared_events([member.series for member in members]) < observed_count:
            raise InputError(Message("fews.members_differ_before_time0", label=first.series.label, path=first.path))
    return [member for members in ensembles for member in members if member.has_values_after(time0)]


def _select_rain_forecast(rains: list[_InputSeries], run: FewsRun, station: str | None) -> list[_InputSeries]:
    """Return the series of one rain forecast. An ensemble takes precedence over a single series of the same id."""
    rains = [item for item in rains if item.series.location == station] or rains
    labels_by_id = {item.series_id: item.series.label for item in rains}
    if len(labels_by_id) > 1:
        raise InputError(
            Message(
                "fews.rain_forecast_ambiguous",
                path=run.path,
                forecast_count=len(labels_by_id),
                labels=list(labels_by_id.values())[:MAX_LISTED_LABEL_COUNT],
                parameter=rains[0].series.parameter,
            )
        )
    rains = [item for item in rains if item.series.member] or rains
    counts = Counter((item.series.label, item.series.member) for item in rains)
    if repeated := [label for (label, _), count in counts.items() if count > 1]:
        raise InputError(Message("fews.series_repeated", path=run.path, label=repeated[0]))
    return rains


def _describe_unused_series(
    inputs: list[_InputSeries], selected: list[_InputSeries], observed_paths: list[Path]
) -> list[Message]:
    """A series that [columns] sets to "unused" needs no warning."""
    selected_ids = set(map(id, selected))
    labels_by_reason: dict[Message, dict[str, None]] = defaultdict(dict)
    for item in inputs:
        if id(item) in selected_ids or item.kind == "unused":
            continue
        if item.variable is None:
            reason = Message("fews.reason_id_unknown")
        elif not item.is_forecast:
            if item.path in observed_paths:
                continue
            reason = Message("fews.reason_not_observation_file")
        elif item.kind not in _FORECAST_KINDS:
            reason = Message("fews.reason_kind_unsupported")
        else:
            reason = Message("fews.reason_superseded")
        labels_by_reason[reason][item.series.label] = None
    return [
        Message("fews.series_unused", labels=list(labels), reason=reason) for reason, labels in labels_by_reason.items()
    ]


def _describe_unweighted_gauges(
    inputs: list[_InputSeries], selected: list[_InputSeries], config: BasinConfig
) -> list[Message]:
    catchments: list[CatchmentConfig] = [*config.subbasins] or [config]
    if not all(catchment.weights for catchment in catchments):
        return []
    weighted_names = {normalize_text(name) for catchment in catchments for name in catchment.weights}
    gauges = [item for item in inputs if item.kind == "rain" and not item.is_forecast]
    forecasts = [item for item in selected if item.kind == "rain"]
    locations = {normalize_text(item.series.location) for item in forecasts}
    if len(locations) > 1 and locations != {normalize_text(subbasin.name) for subbasin in config.subbasins}:
        gauges += forecasts
    labels = dict.fromkeys(
        series.label
        for _, series, variable, _ in gauges
        if variable
        and (variable.station or not variable.is_explicit)
        and normalize_text(variable.station or series.location) not in weighted_names
    )
    return (
        [Message("fews.series_unused", labels=list(labels), reason=Message("fews.reason_no_weight"))] if labels else []
    )


def _build_observation_config(
    run: FewsRun, fitted: Basin, inputs: list[_InputSeries], rain: _RainSelector
) -> BasinConfig:
    """Return the input files, in the run's zone, without their forecast series and without the scenario file `rain`."""
    if fitted.config.rain_shift_h:
        raise InputError(Message("fews.rain_shift_unconfirmed"))
    zone = run.time0.tzinfo.key if isinstance(run.time0.tzinfo, ZoneInfo) else f"{run.time0:%:z}"
    files = []
    for path in run.input_paths:
        file_inputs = [item for item in inputs if item.path == path]
        observed_labels = {item.series.label for item in file_inputs if not item.is_forecast}
        if path != rain and (observed_labels or not is_pi_series_file(path)):
            forecast_labels = sorted({item.series.label for item in file_inputs} - observed_labels)
            files.append(FileConfig(path=str(path), zone=zone, columns=dict.fromkeys(forecast_labels, "unused")))
    if not files:
        raise InputError(Message("fews.observations_missing", path=run.path))
    return BasinConfig(files=files)
