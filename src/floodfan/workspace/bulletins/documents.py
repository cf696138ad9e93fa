"""What a bulletin holds, and the text that states it. The page and the Word file render the same stored document."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime
from typing import Literal

import numpy as np

from floodfan.reports.formatting import describe_range, describe_short_time, join_sentences
from floodfan.utils.formatting import MISSING_VALUE, to_display_time
from floodfan.utils.messages import Message, using_language
from floodfan.workspace.bulletins.adjustments import (
    Section,
    describe_color,
    describe_quantity,
    describe_value,
    get_severity,
)
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.overview import UNRELIABLE_CONDITIONS
from floodfan.workspace.signers import Signer
from floodfan.workspace.station_forecasts import Color, Fan, TextTable, Values, to_values

type Mode = Literal["operational", "replay", "demo"]


class Override(Model):
    """A decision to approve or to issue a bulletin although its forecast is outdated or unreliable."""

    action: Literal["approve", "issue"]
    drift_key: str
    findings: list[LocalizedText]
    reason: str
    actor: str


class BulletinContent(Model):
    title_name: str  # of its station, or of its river system
    mode: Mode
    sections: list[Section]  # from upstream to downstream
    predecessor_ids: list[int | None]  # for each section, the bulletin that was the latest when it was copied
    remark: str = ""
    authors: list[Signer]
    approver: Signer | None = None
    overrides: list[Override]
    issued_time: datetime | None = None  # on the workspace's clock

    def get_section(self, station_id: int) -> Section:
        return next(section for section in self.sections if section.station_id == station_id)


class SectionSummary(Model):
    station_id: int
    name: str
    color: Color
    badge: LocalizedText  # `color` in words
    lead: LocalizedText
    is_adjusted: bool
    valid_until: datetime
    utc_offset_h: float | None


class TextList(Model):
    heading: LocalizedText
    items: list[LocalizedText]


class DocumentSection(SectionSummary):
    period: LocalizedText
    alert: LocalizedText  # what gives it its colour
    warnings: list[LocalizedText]
    peaks: TextTable  # the second column is what is issued
    adjustment_note: LocalizedText | None
    observed: Values  # of the forecast's first fan
    hydrograph: Values | None  # the issued one, of that fan; None if it is the model's median
    legend: dict[Literal["observed", "issued", "median", "outer", "inner", "rain", "future_rain"], LocalizedText]
    stages: TextTable | None
    lists: list[TextList]


class BulletinDocument(Model):
    """All of a bulletin's text, so that it does not depend on later catalogues, schemes or settings."""

    title: LocalizedText
    subtitle: LocalizedText  # the office, the number and the time
    warnings: list[LocalizedText]
    remark: TextList | None
    sections: list[DocumentSection]  # the most severe colour first
    signatures: list[LocalizedText]


def build_document(content: BulletinContent, office: str, number: int | None = None) -> BulletinDocument:
    """Return the text of `content`. `number` is None until it is issued."""
    subtitle: list[Message | str] = [office] if office else []
    if number and content.issued_time:
        subtitle.append(Message("issuing.number", year=content.issued_time.year, number=number))
        subtitle.append(Message("issuing.issued_at", time=content.issued_time))
    sections = [_build_section(section, content) for section in content.sections]
    remark = TextList(heading=render_text(Message("issuing.remark")), items=[render_text(content.remark)])
    return BulletinDocument(
        title=render_text(Message("bulletin.title", name=content.title_name)),
        subtitle=join_texts(subtitle, " · "),
        warnings=[
            join_texts(
                [
                    Message(f"issuing.override_{override.action}", actor=override.actor),
                    *override.findings,
                    Message("issuing.stated_reason", reason=override.reason),
                ]
            )
            for override in content.overrides
        ],
        remark=remark if content.remark else None,
        sections=sorted(sections, key=lambda section: (-get_severity(section.color), section.color == "plain")),
        signatures=_render_all(_describe_signatures(content)),
    )


def render_text(text: Message | LocalizedText | str) -> LocalizedText:
    return text if isinstance(text, LocalizedText) else LocalizedText.render(text)


def join_texts(texts: Iterable[Message | LocalizedText | str], separator: str = " ") -> LocalizedText:
    """Join sentences, or with `separator` phrases. Chinese has no space between sentences."""
    rendered = _render_all(texts)
    return LocalizedText(
        en=separator.join(text.en for text in rendered),
        zh=(separator if separator.strip() else "").join(text.zh for text in rendered),
    )


def embed_text(code: str, text: LocalizedText, **parameters: object) -> LocalizedText:
    """Return the message `code`, whose parameter `text` is in the same language."""
    with using_language("en"):
        en = str(Message(code, text=text.en, **parameters))
    with using_language("zh"):
        zh = str(Message(code, text=text.zh, **parameters))
    return LocalizedText(en=en, zh=zh)


def to_peak_label(section: Section, time: datetime) -> date:
    return time if section.has_pool else to_display_time(time, section.forecast.summary.step_h)


def _render_all(texts: Iterable[Message | LocalizedText | str]) -> list[LocalizedText]:
    return list(map(render_text, texts))


def _describe_signatures(content: BulletinContent) -> Iterator[Message]:
    if content.authors:
        yield Message("issuing.signed_authors", names=[author.name for author in content.authors])
    if content.approver:
        yield Message("issuing.signed_approver", name=content.approver.name)
    signers = filter(None, [*content.authors, content.approver])
    if typed_names := [signer.name for signer in signers if not signer.is_authenticated]:
        yield Message("issuing.names_not_authenticated", names=typed_names)


def _build_section(section: Section, content: BulletinContent) -> DocumentSection:
    forecast = section.forecast
    summary = forecast.summary
    adjustment = section.adjustment
    is_reshaped = adjustment.changes_hydrograph
    color = section.issued_color
    if color == "plain" and content.overrides:
        color = "doubt"
    is_model_color = color == summary.color and not adjustment.color
    fan = forecast.fans[0]
    is_rated = fan.quantity == "level_m" and all(value is None for value in fan.observed)
    observed = (
        section.convert_from_base("level_m", forecast.find_fan("flow_m3s").observed) if is_rated else fan.observed
    )
    legend = {
        "observed": Message("issuing.rated_level" if is_rated else "console.observed"),
        "issued": Message("issuing.issued_hydrograph"),
        "median": Message("issuing.model_median"),
        "outer": Message("issuing.model_interval", percent=90),
        "inner": Message("issuing.model_interval", percent=50),
        "rain": Message("console.rain_observed"),
        "future_rain": Message("console.rain_median"),
    }
    note = None if adjustment.is_empty else Message("issuing.adjustment_note", reason=adjustment.reason)
    if note and is_reshaped and section.has_pool:
        note = join_sentences(Message("issuing.flows_not_adjusted"), note)
    if note and is_reshaped and len(content.sections) > 1:
        note = join_sentences(Message("issuing.others_not_adjusted"), note)
    lead = render_text(_describe_adjusted_lead(section)) if is_reshaped else forecast.lead
    if section.other_utc_offset_h is not None:
        lead = join_texts([lead, Message("issuing.times_in_zone", utc_offset_h=section.other_utc_offset_h)])
    basis_label = to_display_time(summary.issued, summary.step_h)
    if isinstance(basis_label, datetime):  # a day that starts at 08:00 is labelled 24 hours before its end
        basis_label = summary.basis_time
    return DocumentSection(
        station_id=section.station_id,
        name=section.name,
        color=color,
        badge=summary.badge if is_model_color else render_text(describe_color(color)),
        lead=lead,
        is_adjusted=not adjustment.is_empty,
        valid_until=section.valid_until,
        utc_offset_h=summary.utc_offset_h,
        period=render_text(Message("bulletin.subtitle", horizon_h=summary.horizon_h, time=basis_label)),
        alert=forecast.alert if is_model_color and not is_reshaped else join_texts(_explain_color(section, color)),
        warnings=_render_all(_list_warnings(section)),
        peaks=_build_peak_table(section, color),
        adjustment_note=render_text(note) if note else None,
        observed=to_values(np.array(observed, float)),
        hydrograph=to_values(section.compute_hydrograph(fan.quantity)) if is_reshaped else None,
        legend={key: render_text(label) for key, label in legend.items()},  # type: ignore[misc]
        stages=_build_stage_table(section),
        lists=list(_build_lists(section)),
    )


def _describe_issued_peak(section: Section, fan: Fan) -> Message:
    is_typed = section.adjustment.peak is not None and fan is section.forecast.find_fan(section.adjustment.quantity)
    return describe_value(section.issued_peaks[fan.quantity], fan.quantity, is_exact=is_typed)


def _describe_adjusted_lead(section: Section) -> Message:
    fan = section.forecast.fans[0]
    return Message(
        "issuing.adjusted_lead",
        name=describe_quantity(fan.quantity, section.is_reservoir),
        peak=_describe_issued_peak(section, fan),
        time=section.peak_time and to_peak_label(section, section.peak_time),
    )


def _explain_color(section: Section, color: Color) -> Iterator[Message | LocalizedText]:
    """Yield sentences that hold for the issued peak, in place of the model's."""
    peaks = section.issued_peaks
    reached = section.find_reached_threshold(peaks)
    if reached:
        yield embed_text(
            "issuing.limit_exceeded_now" if reached.is_exceeded else "issuing.limit_reached", reached.label
        )
    higher_thresholds = [
        threshold
        for threshold in section.forecast.thresholds
        if threshold.quantity in peaks and get_severity(threshold) > get_severity(reached)
    ]
    is_peak_stated = section.adjustment.peak is not None or not section.is_indeterminate
    if higher_thresholds and is_peak_stated:
        lowest = min(higher_thresholds, key=get_severity)
        yield embed_text("issuing.limit_not_reached", lowest.label)
    if color == "doubt":
        yield Message("issuing.no_all_clear" if section.forecast.thresholds else "bulletin.no_stages")
    elif section.adjustment.color:
        yield Message("issuing.color_chosen")
    elif get_severity(color) > get_severity(reached):
        yield Message("issuing.color_from_probability")


def _list_warnings(section: Section) -> Iterator[Message | LocalizedText]:
    if section.condition in UNRELIABLE_CONDITIONS:
        yield describe_condition(section, section.condition, section.forecast.summary.observed_until)
    if threshold := section.find_understated_threshold():
        yield embed_text("issuing.color_understated", threshold.label, color=describe_color(threshold.color))


def describe_condition(section: Section, condition: str, observed_until: datetime) -> Message:
    """`condition` is one of UNRELIABLE_CONDITIONS. The text has no age, so it stays true."""
    return Message(f"issuing.condition_{condition}", station=section.name, time=observed_until)


def _build_peak_table(section: Section, color: Color) -> TextTable:
    """Return a row for each peak, its time and, if adjusted, the colour. Only then is the model's value a column."""
    forecast = section.forecast
    unknown = Message("system_reports.peak_indeterminate")
    headers: list[Message | str]
    rows: list[list[Message | LocalizedText | str]] = []
    for fan in forecast.fans:
        low, model, high = (describe_value(value, fan.quantity) for value in dict(fan.peak).values())
        is_adjusted = section.adjustment.peak is not None and fan in section.adjustable_fans
        rows.append(
            [
                describe_quantity(fan.quantity, section.is_reservoir),
                unknown if section.is_indeterminate and not is_adjusted else _describe_issued_peak(section, fan),
                unknown if section.is_indeterminate else model,
                MISSING_VALUE if section.is_indeterminate else describe_range(low, high),
                MISSING_VALUE if fan.latest is None else describe_value(fan.latest, fan.quantity),
            ]
        )
    issued_time, model_time = (
        describe_short_time(to_peak_label(section, time)) if time else unknown
        for time in (section.peak_time, forecast.summary.peak_time)
    )
    time_range = MISSING_VALUE if section.is_indeterminate else forecast.peak_time_range
    rows.insert(len(section.adjustable_fans), [Message("issuing.peak_time"), issued_time, model_time, time_range, ""])
    if section.adjustment.is_empty:
        headers = ["", Message("issuing.forecast"), Message("console.interval", percent=90), Message("issuing.present")]
        return TextTable(headers=_render_all(headers), rows=[_render_all([*row[:2], *row[3:]]) for row in rows])
    rows.append([Message("bulletin.heading_color"), describe_color(color), describe_color(section.model_color), "", ""])
    headers = ["", Message("issuing.issued"), Message("issuing.model"), Message("issuing.model_interval", percent=90)]
    return TextTable(headers=_render_all([*headers, Message("issuing.present")]), rows=list(map(_render_all, rows)))


def _build_stage_table(section: Section) -> TextTable | None:
    if not section.forecast.stages:
        return None
    code = "bulletin.heading_probability" if section.adjustment.is_empty else "issuing.model_probability"
    headers = Message("bulletin.heading_stage"), "", Message("bulletin.heading_color"), Message(code)
    rows = [[stage.name, stage.value, stage.color_name, stage.outcome] for stage in section.forecast.stages]
    return TextTable(headers=_render_all(headers), rows=rows)


def _build_lists(section: Section) -> Iterator[TextList]:
    """The sentences are the model's, and may state its values. The headings say so if it was adjusted."""
    forecast = section.forecast
    outlook = filter(None, [*forecast.threshold_probabilities, forecast.critical_rainfall_text])
    lists = {
        "issuing.list_cautions": forecast.cautions,
        "issuing.list_outlook": [] if section.adjustment.changes_hydrograph else list(outlook),
        "issuing.list_assumptions": [*forecast.overrides, *forecast.assumptions, *forecast.remarks],
    }
    for code, items in lists.items():
        heading = Message(code) if section.adjustment.is_empty else Message("issuing.of_model", heading=Message(code))
        if items:
            yield TextList(heading=render_text(heading), items=items)
