"""The changes of a bulletin: draft, edit, update, approve, return, discard and issue.

Each is one transaction with its audit event, and raises ConflictError unless it names the bulletin's revision.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.bulletins.adjustments import (
    Adjustment,
    Section,
    describe_color,
    describe_quantity,
    describe_value,
)
from floodfan.workspace.bulletins.documents import (
    BulletinContent,
    Mode,
    Override,
    SectionSummary,
    build_document,
    to_peak_label,
)
from floodfan.workspace.bulletins.drift import assess_drift, copy_section, list_material_changes
from floodfan.workspace.bulletins.records import (
    Bulletin,
    find_latest_bulletin,
    get_bulletin,
    get_last_number,
    list_bulletins,
    list_history,
    record_bulletin_event,
)
from floodfan.workspace.models import ConflictError, Model, PermissionDeniedError, Reason
from floodfan.workspace.signers import Signer
from floodfan.workspace.stations import get_basin, get_station
from floodfan.workspace.store import Workspace, get_utc_time

MAX_SECTION_COUNT = 30
MAX_REMARK_LENGTH = 2000

Remark = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_REMARK_LENGTH)]


class DriftAcceptance(Model):
    key: str = Field(max_length=64)  # that of the `Drift` that was read
    reason: Reason


def get_mode(workspace: Workspace) -> Mode:
    return "demo" if workspace.settings.is_demo else "replay" if workspace.get_clock().replay_time else "operational"


def create_draft(workspace: Workspace, signer: Signer, station_ids: Sequence[int]) -> Bulletin:
    """Copy the operational forecasts of stations of one basin. If just those have an open bulletin, return that."""
    station_ids = sorted(set(station_ids))  # from upstream to downstream
    if not 1 <= len(station_ids) <= MAX_SECTION_COUNT:
        raise InputError(Message("issuing.station_count", max_count=MAX_SECTION_COUNT))
    with workspace.transaction() as connection:
        basin_id, *other_ids = {get_station(workspace, station_id).basin_id for station_id in station_ids}
        if other_ids:
            raise InputError(Message("issuing.several_basins"))
        for entry in list_bulletins(workspace, "open", station_id=station_ids[0]):
            if sorted(station.station_id for station in entry.stations) == station_ids:
                return get_bulletin(workspace, entry.id)
        sections = [copy_section(workspace, station_id) for station_id in station_ids]
        content = BulletinContent(
            title_name=sections[0].name if len(sections) == 1 else get_basin(workspace, basin_id).name,
            mode=get_mode(workspace),
            sections=sections,
            predecessor_ids=_list_predecessor_ids(workspace, sections),
            authors=[signer] if signer.name else [],
            overrides=[],
        )
        (bulletin_id,) = connection.execute(
            "INSERT INTO bulletins VALUES (NULL, ?, 'draft', 0, '', NULL, NULL, '', '', '') RETURNING id", [basin_id]
        ).fetchone()
        bulletin = _save_bulletin(workspace, bulletin_id, "draft", content)
        record_bulletin_event(workspace, signer.actor, bulletin, _describe_event("issuing.audit_drafted", bulletin))
    return bulletin


def edit_draft(
    workspace: Workspace,
    signer: Signer,
    bulletin_id: int,
    revision: int,
    *,
    adjustments: Mapping[int, Adjustment],
    remark: str = "",
) -> Bulletin:
    """Replace the remark, and all `adjustments`, which are by station id. A change voids an approval."""
    signer.require_name()
    with _open_for_change(workspace, bulletin_id, revision) as bulletin:
        old = bulletin.content
        if adjustments.keys() - {section.station_id for section in old.sections}:
            raise InputError(Message("issuing.station_not_in_bulletin"))
        sections = []
        for old_section in old.sections:
            adjustment = adjustments.get(old_section.station_id, Adjustment())
            section = old_section.model_copy(
                update={"adjustment": _normalize_adjustment(old_section, adjustment), "previous_adjustment": None}
            )
            section.validate_adjustment()
            if section.adjustment != old_section.adjustment:
                message = _describe_event(
                    "issuing.audit_adjusted", bulletin, station=section.name, changes=_list_changes(section)
                )
                reason = section.adjustment.reason or ""
                record_bulletin_event(
                    workspace, signer.actor, bulletin, message, station_id=section.station_id, reason=reason
                )
            sections.append(section)
        if remark != old.remark:
            code = "issuing.audit_remark" if remark else "issuing.audit_remark_removed"
            record_bulletin_event(workspace, signer.actor, bulletin, _describe_event(code, bulletin, remark=remark))
        if (sections, remark) == (old.sections, old.remark):
            return bulletin
        return _save_new_version(workspace, signer, bulletin, sections=sections, remark=remark)


def update_draft(workspace: Workspace, signer: Signer, bulletin_id: int, revision: int) -> Bulletin:
    """Copy the operational forecasts again, which voids an approval.

    An adjustment was judged against the earlier forecast. It is suspended if that has changed materially.
    """
    signer.require_name()
    with _open_for_change(workspace, bulletin_id, revision) as bulletin:
        sections = [_update_section(workspace, section) for section in bulletin.content.sections]
        record_bulletin_event(workspace, signer.actor, bulletin, _describe_event("issuing.audit_updated", bulletin))
        predecessor_ids = _list_predecessor_ids(workspace, sections)
        return _save_new_version(
            workspace, signer, bulletin, sections=sections, predecessor_ids=predecessor_ids, mode=get_mode(workspace)
        )


def approve_bulletin(
    workspace: Workspace,
    signer: Signer,
    bulletin_id: int,
    revision: int,
    *,
    author_name: str | None = None,
    acceptance: DriftAcceptance | None = None,
) -> Bulletin:
    """Approve `revision`, as someone other than its authors. `author_name` is required if it has no named author."""
    signer.require_name()
    with _open_for_change(workspace, bulletin_id, revision) as bulletin:
        content = bulletin.content
        if bulletin.status == "approved":
            raise ConflictError(Message("issuing.already_approved"))
        if not content.authors and not author_name:
            raise InputError(Message("issuing.author_required"))
        authors = content.authors or [Signer(account=signer.account, is_authenticated=False, typed_name=author_name)]
        if any(map(signer.has_same_name, authors)):
            raise PermissionDeniedError(Message("issuing.approver_is_author", name=signer.name))
        overrides = _accept_drift(workspace, signer, bulletin, "approve", acceptance)
        content = content.model_copy(update={"authors": authors, "approver": signer, "overrides": overrides})
        message = _describe_event("issuing.audit_approved", bulletin, revision=revision)
        record_bulletin_event(workspace, signer.actor, bulletin, message)
        return _save_bulletin(workspace, bulletin_id, "approved", content)


def return_bulletin(workspace: Workspace, signer: Signer, bulletin_id: int, revision: int, reason: str) -> Bulletin:
    """Return a bulletin to its authors, without any approval that it had."""
    with _open_for_change(workspace, bulletin_id, revision) as bulletin:
        message = _describe_event("issuing.audit_returned", bulletin)
        record_bulletin_event(workspace, signer.actor, bulletin, message, reason=reason)
        return _save_bulletin(workspace, bulletin_id, "returned", _remove_approval(bulletin.content))


def discard_bulletin(workspace: Workspace, signer: Signer, bulletin_id: int, revision: int, reason: str) -> Bulletin:
    """Close a bulletin without issuing it. It is kept, and takes no number."""
    with _open_for_change(workspace, bulletin_id, revision) as bulletin:
        message = _describe_event("issuing.audit_discarded", bulletin)
        record_bulletin_event(workspace, signer.actor, bulletin, message, reason=reason)
        return _save_bulletin(workspace, bulletin_id, "discarded", _remove_approval(bulletin.content))


def issue_bulletin(
    workspace: Workspace, signer: Signer, bulletin_id: int, revision: int, *, acceptance: DriftAcceptance | None = None
) -> Bulletin:
    """Number an approved bulletin, and supersede the latest one of each of its stations. A repeat changes nothing."""
    with workspace.transaction() as connection:
        bulletin = get_bulletin(workspace, bulletin_id)
        if bulletin.number and bulletin.revision == revision + 1:
            return bulletin
        _validate_changeable(workspace, bulletin, revision)
        if bulletin.status != "approved":
            raise ConflictError(Message("issuing.not_approved"))
        issued_time = workspace.get_clock().get_station_time().replace(second=0, microsecond=0)
        changes = {
            "overrides": _accept_drift(workspace, signer, bulletin, "issue", acceptance),
            "issued_time": issued_time,
            "mode": get_mode(workspace) if bulletin.mode == "operational" else bulletin.mode,
        }
        predecessors = [find_latest_bulletin(workspace, station.station_id) for station in bulletin.stations]
        workspace.validate_restored()
        number = get_last_number(workspace, issued_time.year) + 1
        issued = _save_bulletin(workspace, bulletin_id, "issued", bulletin.content.model_copy(update=changes), number)
        for station, predecessor in zip(bulletin.stations, predecessors, strict=True):
            station_id = station.station_id
            message = Message(
                "issuing.audit_issued", bulletin=issued.describe(), draft=bulletin.describe(), station=station.name
            )
            record_bulletin_event(workspace, signer.actor, issued, message, station_id=station_id)
            if predecessor:
                values = predecessor.id, station_id, bulletin_id
                connection.execute("INSERT INTO bulletin_supersessions VALUES (?, ?, ?)", values)
                message = Message(
                    "issuing.audit_superseded",
                    bulletin=predecessor.describe(),
                    successor=issued.describe(),
                    station=station.name,
                )
                record_bulletin_event(workspace, signer.actor, predecessor, message, station_id=station_id)
    return issued


@contextmanager
def _open_for_change(workspace: Workspace, bulletin_id: int, revision: int) -> Iterator[Bulletin]:
    with workspace.transaction():
        bulletin = get_bulletin(workspace, bulletin_id)
        _validate_changeable(workspace, bulletin, revision)
        yield bulletin


def _validate_changeable(workspace: Workspace, bulletin: Bulletin, revision: int) -> None:
    if not bulletin.is_open:
        raise ConflictError(Message("issuing.closed", bulletin=bulletin.describe()))
    if bulletin.revision != revision:
        actor = list_history(workspace, bulletin.id)[0].actor
        raise ConflictError(Message("issuing.revision_conflict", actor=actor, actual=bulletin.revision, given=revision))


def _save_bulletin(
    workspace: Workspace, bulletin_id: int, state: str, content: BulletinContent, number: int | None = None
) -> Bulletin:
    """Store the next revision, with its text. The stations come first, since an issued bulletin is immutable."""
    connection = workspace.connection
    document = build_document(content, workspace.settings.office, number)
    for section in document.sections:
        summary = section.model_dump_json(include=set(SectionSummary.model_fields))
        values = bulletin_id, section.station_id, section.valid_until.isoformat(), summary
        connection.execute("REPLACE INTO bulletin_stations VALUES (?, ?, ?, ?)", values)
    connection.execute(
        "UPDATE bulletins SET state = ?, revision = revision + 1, changed_utc = ?, year = ?, number = ?, mode = ?, "
        "content = ?, document = ? WHERE id = ?",
        [
            *(state, get_utc_time().isoformat(), content.issued_time and content.issued_time.year, number),
            *(content.mode, content.model_dump_json(), document.model_dump_json(), bulletin_id),
        ],
    )
    return get_bulletin(workspace, bulletin_id)


def _save_new_version(workspace: Workspace, author: Signer, bulletin: Bulletin, **changes: Any) -> Bulletin:
    authors = bulletin.content.authors
    if not any(map(author.has_same_name, authors)):
        changes["authors"] = [*authors, author]
    if bulletin.status == "approved":
        record_bulletin_event(workspace, author.actor, bulletin, _describe_event("issuing.audit_voided", bulletin))
    return _save_bulletin(
        workspace, bulletin.id, "draft", _remove_approval(bulletin.content).model_copy(update=changes)
    )


def _remove_approval(content: BulletinContent) -> BulletinContent:
    return content.model_copy(update={"approver": None, "overrides": []})


def _list_predecessor_ids(workspace: Workspace, sections: list[Section]) -> list[int | None]:
    entries = (find_latest_bulletin(workspace, section.station_id) for section in sections)
    return [entry.id if entry else None for entry in entries]


def _normalize_adjustment(section: Section, adjustment: Adjustment) -> Adjustment:
    """Return `adjustment` without the fields that have no effect, and with the quantity of its peak named."""
    if adjustment.is_empty:
        return Adjustment()
    quantity = None if adjustment.peak is None else adjustment.quantity or section.forecast.fans[0].quantity
    peak_time = adjustment.peak_time and adjustment.peak_time.replace(second=0, microsecond=0)
    values = adjustment.model_dump(include=set(Adjustment.model_fields))
    return Adjustment.model_validate(values | {"quantity": quantity, "peak_time": peak_time})


def _update_section(workspace: Workspace, section: Section) -> Section:
    current = copy_section(workspace, section.station_id)
    if section.adjustment.is_empty:
        return current.model_copy(update={"previous_adjustment": section.previous_adjustment})
    suspended = current.model_copy(update={"previous_adjustment": section.adjustment})
    adjusted = current.model_copy(update={"adjustment": section.adjustment})
    try:
        adjusted.validate_adjustment()
    except InputError:
        return suspended
    return suspended if any(list_material_changes(section, current)) else adjusted


def _accept_drift(
    workspace: Workspace,
    signer: Signer,
    bulletin: Bulletin,
    action: Literal["approve", "issue"],
    acceptance: DriftAcceptance | None,
) -> list[Override]:
    """Return the bulletin's overrides, with one for any drift that they do not cover."""
    overrides = bulletin.content.overrides
    drift = assess_drift(workspace, bulletin.basin_id, bulletin.content)
    if not drift.findings or drift.key in (override.drift_key for override in overrides):
        return overrides
    findings = [str(finding) for finding in drift.findings]
    if acceptance is None or acceptance.key != drift.key:
        raise ConflictError(Message("issuing.drift_not_accepted", findings=" ".join(findings)))
    message = _describe_event("issuing.audit_drift_accepted", bulletin)
    record_bulletin_event(workspace, signer.actor, bulletin, message, reason=acceptance.reason)
    override = Override(
        action=action,
        drift_key=drift.key,
        findings=drift.findings,
        reason=acceptance.reason,
        actor=signer.name or signer.account,
    )
    return [*overrides, override]


def _describe_event(code: str, bulletin: Bulletin, **parameters: Any) -> Message:
    return Message(code, bulletin=bulletin.describe(), name=bulletin.content.title_name, **parameters)


def _list_changes(section: Section) -> list[Message]:
    """Return each value of the adjustment, beside the model's."""
    adjustment = section.adjustment
    changes = []
    if adjustment.peak is not None and (quantity := adjustment.quantity):
        name = describe_quantity(quantity, section.is_reservoir)
        model = describe_value(section.model_peaks[quantity], quantity)
        changes.append((name, describe_value(adjustment.peak, quantity, is_exact=True), model))
    if adjustment.peak_time:
        issued, model = (
            Message("reports.short_time", time=to_peak_label(section, time)) if time else Message("reports.unknown")
            for time in (adjustment.peak_time, section.forecast.summary.peak_time)
        )
        changes.append((Message("issuing.peak_time"), issued, model))
    if adjustment.color:
        name = Message("bulletin.heading_color")
        changes.append((name, describe_color(adjustment.color), describe_color(section.model_color)))
    messages = [Message("issuing.change", name=name, issued=issued, model=model) for name, issued, model in changes]
    return messages or [Message("issuing.no_adjustment")]
