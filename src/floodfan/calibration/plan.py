"""The entry to either calibration, published or regional, with all that is decided once for a whole record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from threadpoolctl import threadpool_limits

from floodfan.calibration.data_requirements import is_short_record, resolve_settings
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.calibration.pipeline import Calibration, calibrate, compute_sensitivity
from floodfan.calibration.regional_calibration import (
    RegionalCalibrator,
    Regionalization,
    calibrate_regionally,
    compute_regional_sensitivity,
    list_candidates,
)
from floodfan.calibration.regional_prior import Donor
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import Settings
from floodfan.hydrology.basin_model import get_structure, split_snow_values
from floodfan.utils.progress import Progress


@dataclass(frozen=True, eq=False, kw_only=True)
class CalibrationPlan:
    """What is decided from the whole record, so that the holdout fit tests the same procedure as the final one."""

    settings: Settings  # resolved
    regionalization: Regionalization
    is_short: bool
    seed: int
    cache: EvaluationCache

    @classmethod
    def prepare(
        cls,
        basin: Basin,
        settings: Settings,
        seed: int,
        cache: EvaluationCache,
        donors: Sequence[Donor] = (),
        *,
        for_fit: bool = True,
    ) -> CalibrationPlan:
        settings = resolve_settings(basin, settings, for_fit=for_fit, has_donors=bool(donors))
        return cls(
            settings=settings,
            regionalization=Regionalization.describe_basin(basin, settings, donors),
            is_short=is_short_record(basin, settings),
            seed=seed,
            cache=cache,
        )

    @property
    def is_regional(self) -> bool:
        return self.settings.likelihood == "flood_weighted"

    def build_calibrator(self, record: Basin, floods: Sequence[Flood]) -> RegionalCalibrator:
        return RegionalCalibrator(record, floods, self.settings, self.regionalization)


def calibrate_record(record: Basin, floods: Sequence[Flood], plan: CalibrationPlan, progress: Progress) -> Calibration:
    if not plan.is_regional:
        return calibrate(record, floods, plan.settings, plan.seed, plan.cache, progress)
    with threadpool_limits(1, "blas"):  # the number of BLAS threads could change the last bit of a sum
        calibrator = plan.build_calibrator(record, floods)
        return calibrate_regionally(
            calibrator, is_short=plan.is_short, seed=plan.seed, cache=plan.cache, progress=progress
        )


def rank_basin_parameters(
    basin: Basin, floods: Sequence[Flood], plan: CalibrationPlan, values: Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Return the sensitivity of the structure that has the parameter `values`, with their snow.

    By default the snow is fitted first.
    """
    if not plan.is_regional:
        snow_values = None if values is None else split_snow_values(values)[1]
        return compute_sensitivity(basin, floods, plan.settings, plan.seed, snow_values)
    calibrator = plan.build_calibrator(basin, floods)
    if values is None:
        with threadpool_limits(1, "blas"):
            values = calibrator.find_mode_values(list_candidates(basin, plan.settings, is_short=plan.is_short)[-1])
    return compute_regional_sensitivity(calibrator, get_structure(values), split_snow_values(values)[1], plan.seed)
