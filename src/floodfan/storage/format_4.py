"""Format 4: the migration of its arrays to format 5, which adds a reservoir's series to the record."""

import numpy as np

from floodfan.storage.container import Arrays


def migrate_record_arrays(arrays: Arrays) -> Arrays:
    """Return the format 5 arrays of a record. No earlier one has a pool."""
    step_count = len(arrays["flow_m3s"])
    return arrays | {key: np.full(step_count, np.nan) for key in ("pool_level_m", "storage_m3", "release_m3s")}
