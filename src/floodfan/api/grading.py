"""The grading of one parameter set."""

from collections.abc import Sequence
from functools import lru_cache

from floodfan.api.arguments import validate_basin
from floodfan.api.schemes import Floods
from floodfan.domain.basin import Basin
from floodfan.forecasting.flood_study import study_parameter_set
from floodfan.io.parameter_tables import ParameterSource, read_parameter_sets
from floodfan.io.settings import SettingsSource, read_settings
from floodfan.io.tables.parsing import TableSource
from floodfan.preprocessing.faults import remove_flow_spikes
from floodfan.simulation.driver import select_basin_parameters as select_basin_parameters
from floodfan.utils.errors import InputError, warn_of_unused_input
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import Time

_USED_SETTINGS = "floods", "fixed_tuned_until", "tolerances", "warm_up_days"
_PARAMETER_SETTINGS = "fixed", "vary", "priors"
# The same basin then reaches the caches of its floods and its rating, when only the parameters change.
_remove_spikes_once = lru_cache(maxsize=1)(remove_flow_spikes)


def grade(
    basin: Basin,
    parameters: ParameterSource,
    *,
    floods: int | TableSource | Sequence[tuple[Time, Time]] | None = None,
    tuned_until: Time | None = None,
    settings: SettingsSource = None,
) -> Floods:
    """Simulate the floods of `basin` with one parameter set, and grade them: see `table`, `grades` and `hydrographs`.

    `parameters` is one set, in any form that `simulate` takes. `floods` is the number to find, or the start and end of
    each. Floods that start after `tuned_until`, the end of the record that the parameters were tuned on, are test
    floods; without it, none is. Of `settings`, the tolerances, the warm-up and the defaults of those two are used.
    """
    basin = validate_basin(basin)
    parameter_table = read_parameter_sets(parameters)
    if len(parameter_table) != 1:
        raise InputError(Message("grading.one_set_required", set_count=len(parameter_table)))
    given_settings = read_settings(settings, step_h=basin.step_h)
    if unused_names := [name for name in _PARAMETER_SETTINGS if getattr(given_settings, name)]:
        warn_of_unused_input(Message("grading.settings_unused", names=unused_names))
    values = {name: getattr(given_settings, name) for name in _USED_SETTINGS}
    if floods is not None:
        values["floods"] = floods
    if tuned_until is not None:
        values["fixed_tuned_until"] = basin.find_last_time(tuned_until)
    study = study_parameter_set(
        _remove_spikes_once(basin),
        select_basin_parameters(basin, parameter_table),
        read_settings(values, step_h=basin.step_h),
    )
    return Floods(**vars(study))
