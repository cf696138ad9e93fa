"""How the operational forecast has moved away from the copy in a draft, or has become unreliable."""

import hashlib
from collections.abc import Iterator
from datetime import timedelta

from floodfan.domain.staleness import compute_max_age_h
from floodfan.utils.messages import Message
from floodfan.workspace.bulletins.adjustments import LEVEL_QUANTITIES, Section, describe_color, describe_value
from floodfan.workspace.bulletins.documents import BulletinContent, describe_condition, to_peak_label
from floodfan.workspace.bulletins.records import find_latest_bulletin
from floodfan.workspace.forecasts import find_forecast
from floodfan.workspace.models import ConflictError, LocalizedText, Model
from floodfan.workspace.overview import UNRELIABLE_CONDITIONS, get_station_state
from floodfan.workspace.stations import get_basin
from floodfan.workspace.store import Workspace

# A material change. Those of a peak are half of the usual permissible error of a flow, and its minimum for a level.
_MAX_LEVEL_CHANGE_M = 0.1
_MAX_FLOW_CHANGE_FRACTION = 0.1
_MAX_STORAGE_CHANGE_FRACTION = 0.01
_MAX_TIME_CHANGE_H = 3
_MIN_FLOW_CHANGE_M3S = 0.05


class Drift(Model):
    findings: list[LocalizedText]  # unless it is empty, approval and issue require a reason
    codes: list[str]  # of `findings`
    key: str  # identifies `findings`. A reason applies only to the key that it is given with
    can_update: bool  # whether there is a later forecast or condition, even if it differs little


def copy_section(workspace: Workspace, station_id: int) -> Section:
    """Return the station's operational forecast and its condition, without an adjustment."""
    state = get_station_state(workspace, station_id)
    if (forecast := find_forecast(workspace, station_id)) is None:
        raise ConflictError(Message("issuing.no_forecast", station=state.name))
    return Section(
        station_id=station_id,
        name=state.name,
        is_reservoir=state.is_reservoir,
        condition=state.condition,
        other_utc_offset_h=state.other_utc_offset_h,
        forecast=forecast,
    )


def assess_drift(workspace: Workspace, basin_id: int, content: BulletinContent) -> Drift:
    """Compare the draft `content` with the present."""
    basin = get_basin(workspace, basin_id)
    clock = workspace.get_clock()
    findings = [Message("issuing.drift_pending")] if basin.is_cycle_due and basin.is_urgent else []
    can_update = False
    for section, predecessor_id in zip(content.sections, content.predecessor_ids, strict=True):
        current = copy_section(workspace, section.station_id)
        summary = section.forecast.summary
        age = clock.get_station_time(summary.utc_offset_h) - summary.observed_until
        if current.condition in UNRELIABLE_CONDITIONS:
            findings.append(describe_condition(section, current.condition, current.forecast.summary.observed_until))
        elif section.condition in UNRELIABLE_CONDITIONS or age > timedelta(hours=compute_max_age_h(summary.step_h)):
            findings.append(Message("issuing.drift_old", station=section.name, time=summary.observed_until))
        findings += list_material_changes(section, current)
        latest = find_latest_bulletin(workspace, section.station_id)
        if latest and latest.id != predecessor_id:
            findings.append(Message("issuing.drift_other_bulletin", station=section.name, bulletin=latest.describe()))
            can_update = True
        can_update |= (current.condition, current.forecast) != (section.condition, section.forecast)
    texts = list(map(LocalizedText.render, findings))
    key = hashlib.sha256("\n".join(text.en for text in texts).encode()).hexdigest()[:16]
    return Drift(findings=texts, codes=[finding.code for finding in findings], key=key, can_update=can_update)


def list_material_changes(section: Section, current: Section) -> Iterator[Message]:
    """Yield how the model's forecast in `current` differs from that in `section`."""
    station = section.name
    old = section.forecast
    new = current.forecast
    if old.summary.color != new.summary.color:
        old_color, new_color = (describe_color(forecast.summary.color) for forecast in (old, new))
        yield Message("issuing.drift_color", station=station, old=old_color, new=new_color)
    new_peaks = current.model_peaks
    for quantity, old_peak in section.model_peaks.items():
        if quantity in LEVEL_QUANTITIES:
            max_change = _MAX_LEVEL_CHANGE_M
        elif quantity == "storage_million_m3":
            max_change = _MAX_STORAGE_CHANGE_FRACTION * old_peak
        else:
            max_change = max(_MAX_FLOW_CHANGE_FRACTION * old_peak, _MIN_FLOW_CHANGE_M3S)
        if abs(new_peaks.get(quantity, old_peak) - old_peak) > max_change:
            old_value, new_value = (describe_value(value, quantity) for value in (old_peak, new_peaks[quantity]))
            yield Message("issuing.drift_peak", station=station, old=old_value, new=new_value)
            break
    old_time = old.summary.peak_time
    new_time = new.summary.peak_time
    # Without a rise, the highest value is the first, so its time moves with every cycle.
    is_rising = "rising" in (old.summary.trend, new.summary.trend)
    max_shift = timedelta(hours=max(_MAX_TIME_CHANGE_H, old.summary.step_h))
    if old_time and new_time and is_rising and abs(new_time - old_time) > max_shift:
        old_label, new_label = (to_peak_label(section, time) for time in (old_time, new_time))
        yield Message("issuing.drift_time", station=station, old=old_label, new=new_label)
    if set(new.summary.warning_codes) - {*old.summary.warning_codes, "stale_data"}:
        yield Message("issuing.drift_warnings", station=station)
    old_basis, new_basis = (
        (
            forecast.adopted_id,
            [fan.quantity for fan in forecast.fans],
            [(threshold.color, threshold.value) for threshold in forecast.thresholds],
        )
        for forecast in (old, new)
    )
    if old_basis != new_basis:
        yield Message("issuing.drift_assumptions", station=station)
