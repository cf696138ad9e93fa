"""The text of a test for lasting changes in a record."""

from floodfan.preprocessing.drift import Drift, DriftTest, Finding
from floodfan.reports.formatting import join_sentences
from floodfan.utils.messages import Message
from floodfan.verification.change_points import MIN_PERIOD_COUNT, PERIODS_PER_YEAR


def describe_drift(test: DriftTest) -> list[Message]:
    """Return each change that was found, or else that none was, or that the record could not be tested."""
    if test.changes:
        return find_drift_cautions(test)
    if "volume" in test.tested_indicators:
        return [Message("drift.none_found")]
    return [Message("drift.untested", years=MIN_PERIOD_COUNT // PERIODS_PER_YEAR + 1)]


def find_drift_cautions(test: DriftTest) -> list[Message]:
    """Return a caution for each change: when it began, its evidence, its likely kind, and what to do."""
    return [_describe_change(change) for change in test.changes]


def _describe_change(change: Drift) -> Message:
    summary = Message(
        "drift.change",
        time=change.time,
        earliest=change.earliest,
        latest=change.latest,
        findings=[_describe_finding(finding) for finding in change.findings],
    )
    return join_sentences(summary, Message(f"drift.kind_{change.kind}"), Message("drift.remedy"))


def _describe_finding(finding: Finding) -> Message:
    direction = "rose" if finding.size > 0 else "fell"
    return Message(
        f"drift.finding_{finding.indicator}",
        direction=Message(f"drift.direction_{direction}"),
        size=abs(finding.size),
        gauge=finding.gauge,
    )
