"""Basins with the ratings of their versions, and the comparison of two versions."""

import json

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.models import Model
from floodfan.workspace.store import Workspace
from floodfan.workspace.version_summaries import StationSummary, VersionRating, get_version_summary
from floodfan.workspace.versions import SchemeVersion, get_version

_SELECT_VERSIONS = """
    SELECT scheme_versions.*, rating, scheme_versions.id IS basins.version_id AS is_published
    FROM scheme_versions JOIN basins ON basins.id = basin_id
        JOIN version_summaries ON version_summaries.version_id = scheme_versions.id
    WHERE basin_id = ? ORDER BY number DESC
"""
_SELECT_BASINS = """
    SELECT basins.id, name, is_system, is_retired, published.number AS published_number,
        latest.number AS latest_number, rating
    FROM basins LEFT JOIN scheme_versions AS published ON published.id = basins.version_id
        JOIN scheme_versions AS latest ON latest.id = (SELECT max(id) FROM scheme_versions WHERE basin_id = basins.id)
        JOIN version_summaries ON version_summaries.version_id = coalesce(published.id, latest.id)
    ORDER BY published.id IS latest.id, name
"""


class RatedVersion(SchemeVersion):
    rating: VersionRating
    is_published: bool


class RatedBasin(Model):
    id: int
    name: str
    is_system: bool
    is_retired: bool
    published_number: int | None
    latest_number: int
    rating: VersionRating  # of the published version, or else of the latest


class StationComparison(Model):
    first: StationSummary
    second: StationSummary
    has_same_test: bool  # otherwise their scores are of different floods, or one has none


class VersionComparison(Model):
    first: SchemeVersion
    second: SchemeVersion
    stations: list[StationComparison]  # those that both have


def list_rated_basins(workspace: Workspace) -> list[RatedBasin]:
    """Return every basin, with those whose latest version is not published first."""
    rows = workspace.fetch_all(_SELECT_BASINS)
    return [RatedBasin(**dict(row) | {"rating": json.loads(row["rating"])}) for row in rows]


def list_rated_versions(workspace: Workspace, basin_id: int) -> list[RatedVersion]:
    """Return the versions of a basin, the latest first."""
    rows = workspace.fetch_all(_SELECT_VERSIONS, basin_id)
    return [RatedVersion(**dict(row) | {"rating": json.loads(row["rating"])}) for row in rows]


def compare_versions(workspace: Workspace, first_id: int, second_id: int) -> VersionComparison:
    first = get_version(workspace, first_id)
    second = get_version(workspace, second_id)
    if first.basin_id != second.basin_id:
        raise InputError(Message("building.different_basins"))
    others = {station.name: station for station in get_version_summary(workspace, second_id).stations}
    stations = [
        StationComparison(first=station, second=other, has_same_test=_has_same_test(station, other))
        for station in get_version_summary(workspace, first_id).stations
        if (other := others.get(station.name))
    ]
    return VersionComparison(first=first, second=second, stations=stations)


def _has_same_test(first: StationSummary, second: StationSummary) -> bool:
    has_same_floods = first.test_flood_count == second.test_flood_count
    return first.test_period is not None and first.test_period == second.test_period and has_same_floods
