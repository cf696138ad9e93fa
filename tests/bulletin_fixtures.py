"""Helpers for the tests of bulletins, on the workspace of console_fixtures.py."""

from datetime import timedelta

from console_fixtures import get_station_id, set_replay_time

from floodfan.workspace import observations
from floodfan.workspace.bulletins import life_cycle
from floodfan.workspace.bulletins.adjustments import Adjustment
from floodfan.workspace.bulletins.drift import assess_drift
from floodfan.workspace.bulletins.life_cycle import DriftAcceptance
from floodfan.workspace.signers import Signer

AUTHOR = Signer(account="forecaster_1")
APPROVER = Signer(account="approver_1")


def create_draft(workspace, *names, **adjustment):
    """Draft a bulletin for the stations `names`. `adjustment` applies to the first."""
    station_ids = [get_station_id(workspace, name) for name in names]
    draft = life_cycle.create_draft(workspace, AUTHOR, station_ids)
    adjustments = {station_ids[0]: Adjustment(**adjustment, reason="radar")}
    return life_cycle.edit_draft(workspace, AUTHOR, draft.id, draft.revision, adjustments=adjustments)


def get_drift(workspace, draft):
    return assess_drift(workspace, draft.basin_id, draft.content)


def accept_drift(workspace, draft):
    return DriftAcceptance(key=get_drift(workspace, draft).key, reason="confirmed by telephone")


def approve_and_issue(workspace, draft, acceptance=None):
    approved = life_cycle.approve_bulletin(workspace, APPROVER, draft.id, draft.revision, acceptance=acceptance)
    return life_cycle.issue_bulletin(workspace, AUTHOR, draft.id, approved.revision)


def issue_bulletin(workspace, *names, **adjustment):
    return approve_and_issue(workspace, create_draft(workspace, *names, **adjustment))


def advance_replay(workspace, hours):
    set_replay_time(workspace, workspace.get_clock().replay_time + timedelta(hours=hours))


def correct_observation(workspace, name, time, value, series="flow_m3s"):
    request = observations.EditRequest(action="correct", series=series, time=time, value=value, reason="gauged")
    return observations.edit_observation(workspace, "forecaster_1", get_station_id(workspace, name), request)
