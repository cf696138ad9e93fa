import numpy as np
import pytest

from floodfan.domain.observations import mask_missing_codes


@pytest.mark.parametrize(
    ("values", "expected_count"),
    [
        ([8000, 500, 9999, 9999, 480], 2),  # not far above the record's flood
        ([30_000, 29_000, 9999, 28_000], 1),
        ([8000, 500, 999.9], 1),
        ([9000, 9700, 9999, 10_400], 0),
        ([400, 999.9, 2100], 0),  # a fast rise
    ],
)
def test_positive_code_is_missing_if_it_is_a_jump(values, expected_count):
    masked, count = mask_missing_codes(np.array(values, float), "flow", [])
    assert count == np.isnan(masked).sum() == expected_count
