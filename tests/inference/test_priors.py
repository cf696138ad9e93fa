import numpy as np
from scipy.special import ndtr

from floodfan.inference.priors import compute_normal_cdf


def test_normal_cdf_equals_scipys():
    points = np.r_[np.linspace(-30, 9, 197), -np.inf, np.inf, np.nan].reshape(20, 10).T
    np.testing.assert_allclose(compute_normal_cdf(points), ndtr(points), rtol=1e-12)
