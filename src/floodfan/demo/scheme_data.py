"""The generator of the Leaf River scheme that `floodfan demo` ships, so that its first bulletin waits for no fit.

`python -m floodfan.demo.scheme_data` rewrites it. Run that after a change of `fit` or of the forecast model.
"""

import floodfan
from floodfan.demo import AREA_KM2, FITTED_UNTIL, RECORD, SCHEME
from floodfan.storage.schemes import write_scheme


def write_leaf_river_scheme() -> None:
    """Fit with the default settings and seed, and store the result unchanged."""
    basin = floodfan.read_basin(RECORD, area_km2=AREA_KM2, name="Leaf River")
    scheme = floodfan.fit(basin.until(FITTED_UNTIL))
    SCHEME.mkdir(exist_ok=True)
    write_scheme(scheme, SCHEME)


if __name__ == "__main__":
    write_leaf_river_scheme()
