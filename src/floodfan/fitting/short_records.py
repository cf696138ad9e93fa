"""The members and the error model of a basin whose flow record is short, or absent."""

import numpy as np
from threadpoolctl import threadpool_limits

from floodfan.assimilation.analysis import GROUP_COUNT
from floodfan.assimilation.assimilator import Assimilator
from floodfan.calibration.regional_calibration import RegionalCalibrator
from floodfan.calibration.regional_prior import AUXILIARY
from floodfan.calibration.structure_selection import Candidate
from floodfan.fitting.pretrained import Networks
from floodfan.hydrology.auxiliary_runoff import AuxiliaryRunoffModel
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.snow import includes_snow
from floodfan.postprocessing.error_model import SPREAD_CLASS_COUNT, ErrorModel, SpreadFactors
from floodfan.postprocessing.members import Spread
from floodfan.postprocessing.spread_calibration import draw_member_variates
from floodfan.simulation.members import SET_COUNT, MemberParameters
from floodfan.simulation.representative_sets import move_representatives_first

# Set so that the 90% intervals hold in the basins of the pool.
_UNGAUGED_SCALE_DEVIATION = 0.42
_UNGAUGED_WIDENING = 0.3
_HALF_VARIANCE_DAYS = 150


def select_short_record_members(
    calibrator: RegionalCalibrator, xinanjiang_sets: ParameterSets, seed: int
) -> MemberParameters:
    """Return `xinanjiang_sets` and the auxiliary model's, each starting with the sets that represent its posterior.

    A short record leaves uncertain the parameters that the sampler held at their mode, so the sets differ in those.
    """
    with threadpool_limits(1, "blas"):
        xinanjiang_sets = calibrator.release_held_parameters(xinanjiang_sets, seed)
        auxiliary_sets = calibrator.draw_approximately(Candidate(AUXILIARY, includes_snow(xinanjiang_sets)), seed)
        auxiliary_sets = move_representatives_first(calibrator.basin, auxiliary_sets, AuxiliaryRunoffModel)
        xinanjiang_sets = move_representatives_first(calibrator.basin, xinanjiang_sets)
    return MemberParameters(xinanjiang_sets, auxiliary_sets.select_members(slice(SET_COUNT)))


def build_short_record_error_model(
    assimilator: Assimilator, networks: Networks, scored_mask: np.ndarray, member_count: int
) -> ErrorModel:
    """Return the pre-trained error model, with the spread that uncertain parameters add.

    That variance falls with the amount of flow, as a parameter's does. Adapting the network to a year overfits it.
    """
    variance_fraction = _HALF_VARIANCE_DAYS / (_HALF_VARIANCE_DAYS + count_equivalent_days(assimilator, scored_mask))
    variates = draw_member_variates(member_count, GROUP_COUNT, np.random.default_rng(assimilator.seed))
    # With a latest flow, the uncertain scale acts only on a rise. So the noise of those classes is widened too.
    widening = np.r_[np.full(SPREAD_CLASS_COUNT - 1, 1 + _UNGAUGED_WIDENING * variance_fraction**0.5), 1]
    factors = np.array(Spread(lower=widening, upper=widening, rain=np.ones(SPREAD_CLASS_COUNT)))
    return ErrorModel(
        network=networks.error_network,
        spread_factors=SpreadFactors(factors, factors),
        noise=variates.noise,
        groups=variates.groups,
        min_flow=0.0,
        scale_deviation=_UNGAUGED_SCALE_DEVIATION * variance_fraction**0.5,
    )


def count_equivalent_days(assimilator: Assimilator, scored_mask: np.ndarray) -> float:
    """Return the days of mean flow that have the volume of the scored steps. A dry season says little of floods."""
    record = assimilator.record
    return float(record.flow_m3s[scored_mask].sum() / assimilator.profile.mean_flow_m3s * record.step_h / 24)
