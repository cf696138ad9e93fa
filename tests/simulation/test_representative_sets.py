from itertools import combinations

import numpy as np
import pytest

from floodfan.simulation.representative_sets import select_subset


@pytest.mark.parametrize("seed", range(5))
def test_subset_is_among_the_best_of_all(seed):
    vectors = np.random.default_rng(seed).standard_normal((20, 6))
    subset = select_subset(vectors @ vectors.T, 4)
    lengths = np.linalg.norm(vectors[np.array(list(combinations(range(20), 4)))].sum(1), axis=1)
    assert len(set(subset)) == 4
    assert np.linalg.norm(vectors[subset].sum(0)) <= np.quantile(lengths, 0.002) + 1e-9
