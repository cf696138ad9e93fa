import sqlite3
from collections import Counter
from datetime import datetime

import pytest
from assertions import raises_input_error
from bulletin_fixtures import (
    APPROVER,
    AUTHOR,
    accept_drift,
    advance_replay,
    approve_and_issue,
    correct_observation,
    create_draft,
    get_drift,
    issue_bulletin,
)
from console_fixtures import SINGLE, get_station_id, run_due_cycles, set_replay_time
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from floodfan.workspace import stations
from floodfan.workspace.bulletins import documents, life_cycle, records
from floodfan.workspace.models import ConflictError, PermissionDeniedError
from floodfan.workspace.signers import Signer


def test_typed_names_must_differ_and_are_marked(workspace):
    draft = life_cycle.create_draft(workspace, Signer(account="operator", is_authenticated=False), [1])
    approver = Signer(account="operator", is_authenticated=False, typed_name="Approver 1")
    with raises_input_error("issuing.author_required"):
        life_cycle.approve_bulletin(workspace, approver, draft.id, 1)
    with raises_input_error("issuing.approver_is_author"):
        life_cycle.approve_bulletin(workspace, approver, draft.id, 1, author_name="APPROVER_1")
    approved = life_cycle.approve_bulletin(workspace, approver, draft.id, 1, author_name="forecaster_1")
    assert approved.document.signatures[-1].en.endswith("forecaster_1, Approver 1")


def test_stations_of_two_basins_are_refused(workspace):
    with raises_input_error("issuing.several_basins"):
        create_draft(workspace, SINGLE, "Town")


def test_bulletin_is_superseded_station_by_station(workspace):
    first = issue_bulletin(workspace, "Dam", "Town")
    issue_bulletin(workspace, "Town")
    first = records.get_bulletin(workspace, first.id)
    assert (first.status, first.list_marks()[-1].code) == ("issued", "issuing.mark_partly_superseded")
    issue_bulletin(workspace, "Dam")
    assert records.get_bulletin(workspace, first.id).status == "superseded"


def test_numbers_restart_in_a_new_year_and_bulletins_expire(workspace):
    first = issue_bulletin(workspace, "Town")
    set_replay_time(workspace, datetime(2003, 1, 1))
    draft = create_draft(workspace, SINGLE)
    second = approve_and_issue(workspace, draft, accept_drift(workspace, draft))
    assert [(bulletin.year, bulletin.number) for bulletin in (first, second)] == [(2002, 1), (2003, 1)]
    assert records.get_bulletin(workspace, first.id).status == "expired"


def test_forecast_that_goes_stale_after_the_approval_requires_a_printed_reason(workspace):
    draft = create_draft(workspace, SINGLE)
    approved = life_cycle.approve_bulletin(workspace, APPROVER, draft.id, draft.revision)
    outdated_acceptance = accept_drift(workspace, draft)
    advance_replay(workspace, 12)
    for acceptance in None, outdated_acceptance:
        with raises_input_error("issuing.drift_not_accepted"):
            life_cycle.issue_bulletin(workspace, AUTHOR, draft.id, approved.revision, acceptance=acceptance)
    acceptance = accept_drift(workspace, draft)
    issued = life_cycle.issue_bulletin(workspace, AUTHOR, draft.id, approved.revision, acceptance=acceptance)
    assert acceptance.reason in issued.document.warnings[0].zh
    assert (approved.stations[0].color, issued.stations[0].color) == ("plain", "doubt")


def test_update_keeps_an_adjustment_only_without_a_material_change(workspace):
    draft = create_draft(workspace, SINGLE, peak=13.2)
    stations.request_cycle(workspace, draft.basin_id)
    run_due_cycles(workspace)
    drift = get_drift(workspace, draft)
    assert (drift.codes, drift.can_update) == ([], True)
    draft = life_cycle.update_draft(workspace, AUTHOR, draft.id, draft.revision)
    assert draft.content.sections[0].adjustment.peak == 13.2

    correct_observation(workspace, SINGLE, workspace.get_clock().replay_time, 100)
    assert get_drift(workspace, draft).codes == ["issuing.drift_pending"]
    run_due_cycles(workspace)
    assert "issuing.drift_peak" in get_drift(workspace, draft).codes
    with raises_input_error("issuing.drift_not_accepted"):
        approve_and_issue(workspace, draft)
    draft = life_cycle.update_draft(workspace, AUTHOR, draft.id, draft.revision)
    (section,) = draft.content.sections
    assert (section.adjustment.peak, section.previous_adjustment.peak) == (None, 13.2)
    assert get_drift(workspace, draft).codes == []


def test_bulletin_that_was_issued_since_the_draft_is_a_finding(workspace):
    draft = create_draft(workspace, "Dam", "Town")
    issue_bulletin(workspace, "Town")
    assert get_drift(workspace, draft).codes == ["issuing.drift_other_bulletin"]


@pytest.mark.parametrize("table", ["bulletin_supersessions", "audit"])
def test_failure_in_the_middle_of_issuing_leaves_nothing(workspace, table):
    issue_bulletin(workspace, SINGLE)
    draft = create_draft(workspace, SINGLE)
    approved = life_cycle.approve_bulletin(workspace, APPROVER, draft.id, draft.revision)
    connection = workspace.connection
    expected_dump = list(connection.iterdump(filter="bulletin%")), workspace.fetch_one("SELECT count(*) FROM audit")[0]
    connection.execute(f"CREATE TEMP TRIGGER fault BEFORE INSERT ON {table} BEGIN SELECT RAISE(ABORT, 'disk'); END")
    with pytest.raises(sqlite3.IntegrityError, match="disk"):
        life_cycle.issue_bulletin(workspace, AUTHOR, draft.id, approved.revision)
    connection.execute("DROP TRIGGER fault")
    dump = list(connection.iterdump(filter="bulletin%")), workspace.fetch_one("SELECT count(*) FROM audit")[0]
    assert dump == expected_dump
    assert life_cycle.issue_bulletin(workspace, AUTHOR, draft.id, approved.revision).number == 2


def test_triggers_keep_an_issued_bulletin_immutable(workspace):
    issue_bulletin(workspace, SINGLE)
    issue_bulletin(workspace, SINGLE)
    draft = create_draft(workspace, SINGLE)
    life_cycle.approve_bulletin(workspace, APPROVER, draft.id, draft.revision)
    for statement in [
        "UPDATE bulletins SET document = '' WHERE id = 1",
        "DELETE FROM bulletins WHERE id = 2",
        "REPLACE INTO bulletins SELECT 1, basin_id, 'draft', 1, '', NULL, NULL, mode, '', '' FROM bulletins LIMIT 1",
        "UPDATE bulletins SET state = 'issued', year = 2002, number = 4 WHERE id = 3",
        "UPDATE bulletin_stations SET summary = ''",
        "REPLACE INTO bulletin_stations SELECT * FROM bulletin_stations WHERE bulletin_id = 1",
        "DELETE FROM bulletin_stations",
        "DELETE FROM bulletin_supersessions",
        "REPLACE INTO bulletin_supersessions SELECT * FROM bulletin_supersessions",
    ]:
        with pytest.raises(sqlite3.IntegrityError) as raised:
            workspace.connection.execute(statement)
        assert raised.value.sqlite_errorname == "SQLITE_CONSTRAINT_TRIGGER"


def test_life_cycle_matches_a_reference_model(workspace):
    station_id = get_station_id(workspace, SINGLE)
    signers = st.sampled_from([AUTHOR, AUTHOR, APPROVER, Signer(account="approver_2")])
    revision_offsets = st.sampled_from([0, 0, 0, 0, -1])
    outcomes = Counter()
    issued_documents = {}  # all runs share the workspace, so they continue one numbering

    class LifeCycle(RuleBasedStateMachine):
        @initialize()
        def start_draft(self):
            self.id = life_cycle.create_draft(workspace, AUTHOR, [station_id]).id
            self.status = "draft"
            self.revision = 1
            self.authors = {AUTHOR}

        def apply_change(self, change, signer, offset, status, *arguments, error=None, **keywords):
            if offset or self.status in ("issued", "discarded"):
                error = ConflictError
            outcomes[status, error] += 1
            if error:
                with pytest.raises(error):
                    change(workspace, signer, self.id, self.revision + offset, *arguments, **keywords)
                return False
            bulletin = change(workspace, signer, self.id, self.revision, *arguments, **keywords)
            self.status = status
            self.revision += 1
            if status == "issued":
                assert bulletin.number == len(issued_documents) + 1
                issued_documents[self.id] = bulletin.document
            return True

        @rule()
        def request_draft(self):
            if self.status in ("issued", "discarded"):
                self.start_draft()
            assert life_cycle.create_draft(workspace, APPROVER, [station_id]).id == self.id

        @rule(signer=signers, offset=revision_offsets)
        def edit_remark(self, signer, offset):
            remark = f"remark {self.revision}"
            if self.apply_change(life_cycle.edit_draft, signer, offset, "draft", adjustments={}, remark=remark):
                self.authors.add(signer)

        @rule(signer=signers, offset=revision_offsets)
        def approve_draft(self, signer, offset):
            error = PermissionDeniedError if signer in self.authors else None
            error = ConflictError if self.status == "approved" else error
            self.apply_change(life_cycle.approve_bulletin, signer, offset, "approved", error=error)

        @rule(offset=revision_offsets, status=st.sampled_from(["returned", "returned", "discarded"]))
        def reject_draft(self, offset, status):
            change = life_cycle.return_bulletin if status == "returned" else life_cycle.discard_bulletin
            self.apply_change(change, APPROVER, offset, status, "reason")

        @rule(offset=revision_offsets)
        def issue_draft(self, offset):
            if self.status == "issued":
                assert life_cycle.issue_bulletin(workspace, AUTHOR, self.id, self.revision - 1).id == self.id
            else:
                error = None if self.status == "approved" else ConflictError
                self.apply_change(life_cycle.issue_bulletin, AUTHOR, offset, "issued", error=error)

        @invariant()
        def validate_state(self):
            bulletin = records.get_bulletin(workspace, self.id)
            assert (bulletin.status, bulletin.revision) == (self.status, self.revision)
            assert set(bulletin.content.authors) == self.authors
            assert (bulletin.content.approver is not None) == (self.status in ("approved", "issued"))
            assert bulletin.content.approver not in self.authors
            in_force = [entry.id for entry in records.list_bulletins(workspace) if entry.status == "issued"]
            assert in_force == list(issued_documents)[-1:]

        def teardown(self):
            for entry in records.list_bulletins(workspace, "open"):
                life_cycle.discard_bulletin(workspace, AUTHOR, entry.id, entry.revision, "end of the run")

    run_state_machine_as_test(LifeCycle, settings=settings(max_examples=20, stateful_step_count=20, derandomize=True))
    assert outcomes["issued", None] >= 2
    assert outcomes["approved", PermissionDeniedError]
    assert {key: records.get_bulletin(workspace, key).document for key in issued_documents} == issued_documents


def test_basis_of_a_day_from_8_is_its_end(workspace):
    content = create_draft(workspace, SINGLE).content
    forecast = content.sections[0].forecast
    times = {"step_h": 24, "issued": datetime(2027, 6, 7, 8), "basis_time": datetime(2027, 6, 8, 8)}
    forecast = forecast.model_copy(update={"summary": forecast.summary.model_copy(update=times)})
    sections = [content.sections[0].model_copy(update={"forecast": forecast})]
    document = documents.build_document(content.model_copy(update={"sections": sections}), "")
    assert "2027-06-08 08:00" in document.sections[0].period.en
