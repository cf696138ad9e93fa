import pickle
from dataclasses import dataclass, replace

import pandas as pd
import pytest

from floodfan.utils.lazy_table import LazyTable


@dataclass(frozen=True)
class Result:
    table: LazyTable = LazyTable()


@pytest.mark.parametrize("copy_result", [lambda result: result, replace, lambda result: Result(**vars(result))])
def test_structured_array_is_read_as_one_table(copy_result):
    expected = pd.DataFrame({"lead_h": [1.0, 2.0], "cases": [5, 4]})
    result = copy_result(pickle.loads(pickle.dumps(Result(expected.to_records(index=False)))))
    pd.testing.assert_frame_equal(result.table, expected)
    assert result.table is result.table


def test_field_has_no_default():
    with pytest.raises(TypeError):
        Result()
