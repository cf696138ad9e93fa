import numpy as np

import floodfan
from floodfan import demo


def test_shipped_scheme_is_current_and_was_fitted_on_the_bundled_record():
    """If this fails, run `python -m floodfan.demo.scheme_data`."""
    scheme = floodfan.load(demo.SCHEME)
    basin = floodfan.read_basin(demo.RECORD, area_km2=demo.AREA_KM2).until(demo.FITTED_UNTIL)
    assert not scheme.is_migrated
    assert scheme.posterior.converged
    np.testing.assert_array_equal(scheme.record.flow_m3s, basin.flow_m3s)
