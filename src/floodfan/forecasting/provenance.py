"""What a scheme rests on: its structure, its prior, and how much flow was observed."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True, eq=False, kw_only=True)
class Provenance:
    structure: str  # "textbook" or "extended"
    structure_scores: pd.DataFrame  # a row for each candidate of the cross-validation; empty if none was made
    prior: str  # "ranges", "regional" or "donors"
    donor_names: tuple[str, ...]
    attribute_names: tuple[str, ...]  # the optional attributes that the settings give
    unfamiliar_attributes: tuple[str, ...]  # outside the range of the basins that the regional prior learned from
    gauged_day_count: int
    flood_mark_count: int
    is_short: bool  # the flow record is too short to outweigh the prior, or to adapt the error model to
