"""How much of a long history a forecast must run: as much as the models' states still depend on.

Every store drains or overflows, so two runs that start in different states converge. How fast depends on the basin, and
snow that never melts prevents it. It is therefore measured on the history itself, by two runs that start years apart.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.simulation.checkpoints import MEMORY_DAYS
from floodfan.simulation.forcing_ensemble import ForcingEnsemble
from floodfan.simulation.members import SET_COUNT, RunoffModel

_START_AGES_YEARS = 4, 6, 9, 14, 21, 32  # each is tested against the next
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6  # in the unit of each store
_CUMULATIVE_ROW_SUFFIX = ".E"  # the evaporation since the cold start, on which nothing depends
_CHUNK_STEPS = 8192


def find_cold_start_row(
    history: Basin,
    models: Sequence[RunoffModel],
    build_forcing: Callable[[Basin], ForcingEnsemble],
    monthly_rain_mm: np.ndarray,
    rows: range,
) -> int | None:
    """Return a row from which a cold start can replace the run through `rows` of `history`, or None.

    The states of `models` must have converged before the earliest step that a forecast at the end of `rows` reads.
    """
    end_row = rows.stop - history.count_steps(days=MEMORY_DAYS)
    start_rows = [rows.stop - history.count_steps(days=365 * years) for years in _START_AGES_YEARS]
    for row, earlier_row in pairwise(start_rows):
        if earlier_row < rows.start:
            break
        forcing = build_forcing(history.select_rows(slice(earlier_row, end_row)))
        if all(_have_runs_converged(model, forcing, monthly_rain_mm, row - earlier_row) for model in models):
            return row
    return None


def _have_runs_converged(
    runoff_model: RunoffModel, forcing: ForcingEnsemble, monthly_rain_mm: np.ndarray, cold_start_row: int
) -> bool:
    """Return whether a run from `cold_start_row` ends in the state of a run through all of `forcing`.

    The latter starts with a full soil, so that a store which neither run changes does not appear to have converged.
    """
    driver = forcing.driver
    cold, saturated = (runoff_model.build_model(driver, SET_COUNT) for _ in range(2))
    saturated.rescale_soil_moisture(saturated.relative_soil_moisture, 1)
    for model, first_row in ((cold, cold_start_row), (saturated, 0)):
        for rows in driver.iterate_chunks([model], first_row, len(driver.basin), _CHUNK_STEPS):
            chunk = forcing.observed.take(rows)
            rain_mm = np.where(np.isnan(chunk.rain_mm), monthly_rain_mm[driver.basin.months[rows] - 1], chunk.rain_mm)
            model.run(chunk._replace(rain_mm=rain_mm[:, None]))
    is_store = [not name.endswith(_CUMULATIVE_ROW_SUFFIX) for name in cold.state_names]
    return np.allclose(cold.state[is_store], saturated.state[is_store], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)
