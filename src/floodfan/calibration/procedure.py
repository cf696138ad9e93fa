"""Which calibration a record and its settings get: a published one in the textbook's ranges, or the regional one."""

from floodfan.domain.basin import Basin
from floodfan.domain.settings import Settings
from floodfan.hydrology.basin_model import STRUCTURES, get_structure, list_parameter_names
from floodfan.hydrology.extended_xinanjiang import EXTENSION_NAMES
from floodfan.inference.protocols import DEFAULT_METHOD
from floodfan.inference.sampling import DEFAULT_CHAIN_COUNT
from floodfan.simulation.driver import build_river_network
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

# The limit on R-hat sets the length of each chain, so fewer chains take less time.
_REGIONAL_CHAIN_COUNT = 4


def resolve_procedure(
    basin: Basin, settings: Settings, *, for_fit: bool, is_long_enough: bool, has_donors: bool = False
) -> Settings:
    """Return `settings` with a `likelihood`, and with a `structure` that is "auto" only if the fit is to choose it.

    Settings that name a parameter, a sampling method or the textbook model follow a published procedure, so they get
    the likelihood `effective` if the record `is_long_enough` for it. So does `calibrate`, which is not `for_fit`.
    """
    structure = _resolve_structure(settings, for_fit=for_fit)
    regional_settings = {
        "flood_marks": bool(settings.flood_marks),
        "attributes": any(value is not None for _, value in settings.attributes),
        "donors": has_donors,
        'structure = "extended"': structure == "extended" and not settings.fixed.keys() >= set(EXTENSION_NAMES),
    }
    regional_setting = next((name for name, is_set in regional_settings.items() if is_set), None)
    likelihood = settings.likelihood
    if for_fit and structure != "auto" and _is_complete(basin, settings, structure):
        likelihood = "flood_weighted"  # nothing is sampled, so it only ranks the parameters
    elif likelihood is None:
        is_published = structure != "auto" and (is_long_enough or not for_fit) and not regional_setting
        likelihood = "effective" if is_published else "flood_weighted"
    elif likelihood != "flood_weighted" and regional_setting:
        raise InputError(Message("calibration.needs_flood_weighted", setting=regional_setting, likelihood=likelihood))
    sampler = settings.sampler
    if sampler.chains is None:
        chain_count = _REGIONAL_CHAIN_COUNT if likelihood == "flood_weighted" else DEFAULT_CHAIN_COUNT
        sampler = sampler.model_copy(update={"chains": chain_count})
    return settings.model_copy(update={"structure": structure, "likelihood": likelihood, "sampler": sampler})


def _resolve_structure(settings: Settings, *, for_fit: bool) -> str:
    named_structure = get_structure(settings.named_parameters)
    if settings.structure == "textbook" and named_structure == "extended":
        name = min(settings.named_parameters & set(EXTENSION_NAMES))
        raise InputError(Message("calibration.not_in_textbook", name=name))
    if settings.structure != "auto":
        return settings.structure
    is_customized = settings.named_parameters or settings.sampler.method != DEFAULT_METHOD
    has_published_likelihood = settings.likelihood not in (None, "flood_weighted")
    return named_structure if is_customized or has_published_likelihood or not for_fit else "auto"


def _is_complete(basin: Basin, settings: Settings, structure: str) -> bool:
    names = list_parameter_names(build_river_network(basin), runoff_model=STRUCTURES[structure])
    return settings.fixed.keys() >= set(names)
