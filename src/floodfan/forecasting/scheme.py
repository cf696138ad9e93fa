"""A fitted scheme and its holdout evaluation, as plain data."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from floodfan.calibration.basin_attributes import compute_attributes
from floodfan.calibration.data_requirements import count_gauged_days
from floodfan.calibration.pipeline import Calibration
from floodfan.calibration.regional_prior import Donor, load_regional_model
from floodfan.domain.basin import Basin
from floodfan.domain.settings import Settings
from floodfan.forecasting.flood_study import FloodStudy
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.provenance import Provenance
from floodfan.hydrology.basin_model import PARAMETERS, get_structure
from floodfan.hydrology.snow import includes_snow
from floodfan.inference.posterior import Posterior
from floodfan.simulation.members import MemberParameters
from floodfan.utils.lazy_table import LazyTable, get_columns

FORECAST_MODEL_VERSION = 2
"""The version of quality control, assimilation and the error model together. It is stored with all that they produce.

Increment it when a stored scheme would forecast differently. Stored schemes are then migrated, their scores are
labelled as those of an earlier model, and archived forecasts are returned from storage instead of being recomputed.
"""


@dataclass(frozen=True, eq=False, repr=False)
class HoldoutEvaluation:
    """The scores, on the rest of the record, of a fit on the rows before `first_row`."""

    first_row: int
    converged: bool
    had_snow: bool
    simulated_m3s: np.ndarray  # from `first_row` on, without updating from observed flow
    simulation_nse: float
    floods: FloodStudy  # of the calibration and the test period
    scores: LazyTable = LazyTable()  # a row for each rain assumption, lead and subset
    pit: LazyTable = LazyTable()  # the same rows
    exceedances: LazyTable = LazyTable()  # a row for each rain assumption, threshold and lead
    # The coverage of peak, peak time and volume: a row for each rain assumption and subset.
    outlooks: LazyTable = LazyTable()
    chances: LazyTable = LazyTable()  # Brier scores: a row for each rain assumption and threshold
    reliability: LazyTable = LazyTable()  # those rows, for each probability bin
    # A row for each rain assumption and lead, for the scheme and for persistence.
    updated_grades: LazyTable = LazyTable()
    largest_flood: LazyTable = LazyTable()  # hindcast rows around it at one lead, for each rain assumption
    model_version: int = FORECAST_MODEL_VERSION  # of the forecast model that was scored

    def __repr__(self) -> str:
        subject = f" of the earlier forecast model {self.model_version}" if self.is_outdated else ""
        return (
            f"<Test{subject} on {len(self.simulated_m3s):,} held-back steps: see scores, outlooks, chances and floods>"
        )

    @property
    def max_lead_h(self) -> float:
        """The longest lead time in `scores`."""
        (leads_h,) = get_columns(self, "scores", "lead_h")
        return max(leads_h.tolist(), default=np.nan)

    @property
    def is_outdated(self) -> bool:
        """Whether these are the scores of an earlier forecast model than the one that issues forecasts."""
        return self.model_version < FORECAST_MODEL_VERSION


@dataclass(frozen=True, eq=False, kw_only=True)
class SchemeBasis:
    """The parts of a scheme that remain valid when the forecast model changes. The fields are `FittedScheme`'s."""

    record: Basin
    seed: int
    member_parameters: MemberParameters
    settings: Settings
    calibration: Calibration
    sensitivity: pd.DataFrame
    trial: HoldoutEvaluation | None
    earlier_trial: HoldoutEvaluation | None
    is_short: bool
    donors: tuple[Donor, ...]
    versions: dict[str, str]

    def build_scheme(self, forecaster: Forecaster) -> FittedScheme:
        """Return the scheme that forecasts with `forecaster`, which has this record, seed and member parameters."""
        return FittedScheme(
            settings=self.settings,
            calibration=self.calibration,
            sensitivity=self.sensitivity,
            forecaster=forecaster,
            trial=self.trial,
            versions=self.versions,
            earlier_trial=self.earlier_trial,
            donors=self.donors,
        )


@dataclass(frozen=True, eq=False, repr=False)
class FittedScheme:
    """Everything that `fit` produces. `trial` is from the holdout fit, and the other fields from the final one."""

    settings: Settings
    calibration: Calibration
    sensitivity: pd.DataFrame  # a row for each parameter except those of snow, the most influential first
    forecaster: Forecaster
    trial: HoldoutEvaluation | None  # None if the record has too little flow to hold any back
    versions: dict[str, str]
    earlier_trial: HoldoutEvaluation | None = None  # of an earlier forecast model, once `trial` has been recomputed
    donors: tuple[Donor, ...] = ()

    def __repr__(self) -> str:
        return f"<Scheme for {self.record.name}, fitted on {self.record.period}>"

    @property
    def basis(self) -> SchemeBasis:
        return SchemeBasis(
            record=self.record,
            seed=self.forecaster.seed,
            member_parameters=self.forecaster.member_parameters,
            settings=self.settings,
            calibration=self.calibration,
            sensitivity=self.sensitivity,
            trial=self.trial,
            earlier_trial=self.earlier_trial,
            is_short=self.forecaster.is_short,
            donors=self.donors,
            versions=self.versions,
        )

    @property
    def posterior(self) -> Posterior:
        return self.calibration.posterior

    @property
    def parameters(self) -> pd.DataFrame:
        """A row for each parameter: the posterior's summary, and a `value` that is the median or the fixed one."""
        names = [name for name in PARAMETERS if name in self.forecaster.member_parameters.xinanjiang.names]
        table = self.posterior.summary(self.settings.band_percent).reindex(names)
        table.insert(0, "value", table["median"].fillna(dict(self.posterior.fixed)))
        table.insert(1, "unit", [PARAMETERS[name].unit for name in names])
        table.insert(2, "source", [self._get_parameter_source(name) for name in names])
        return table

    @property
    def is_migrated(self) -> bool:
        """Whether it was fitted with an earlier forecast model."""
        return self.has_outdated_trial or self.earlier_trial is not None

    @property
    def has_outdated_trial(self) -> bool:
        return self.trial is not None and self.trial.is_outdated

    @cached_property
    def provenance(self) -> Provenance:
        is_regional = bool(self.calibration.moments.names)
        attributes = compute_attributes(self.record, self.settings.attributes)
        return Provenance(
            structure=get_structure(self.forecaster.member_parameters.xinanjiang.names),
            structure_scores=self.calibration.structure_scores,
            prior="donors" if self.donors else "regional" if is_regional else "ranges",
            donor_names=tuple(donor.name for donor in self.donors),
            attribute_names=tuple(name for name, value in self.settings.attributes if value is not None),
            unfamiliar_attributes=load_regional_model().find_unfamiliar_attributes(attributes) if is_regional else (),
            gauged_day_count=count_gauged_days(self.record),
            flood_mark_count=len(self.settings.flood_marks),
            is_short=self.forecaster.is_short,
        )

    @property
    def reference_record(self) -> Basin:
        return self.forecaster.reference_record

    @property
    def has_snow(self) -> bool:
        return includes_snow(self.forecaster.member_parameters.xinanjiang)

    @property
    def record(self) -> Basin:
        return self.forecaster.record

    def _get_parameter_source(self, name: str) -> str:
        if name in self.posterior.names:
            return "sampled"
        return "given" if name in self.settings.fixed else "optimised"
