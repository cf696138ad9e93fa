from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import floodfan


@pytest.fixture(scope="session")
def format_3_directory():
    return Path(__file__).parents[2] / "stored" / "format_3" / "scheme"


@pytest.fixture(scope="session")
def format_3_scheme(format_3_directory):
    """Daily and synthetic, with snow, a rating and a warning level. Its sampling has not converged."""
    return floodfan.load(format_3_directory)


@pytest.fixture(scope="session")
def build_graded_scheme(format_3_scheme):
    """Return a converged scheme whose floods are copies of one that passes every item, five in each year.

    The last 15 are the test's. `settings` replace those of the scheme, and `columns` those of the floods.
    """
    scheme = format_3_scheme
    study = scheme.floods()
    posterior = scheme.posterior
    posterior = replace(posterior, rhat=np.ones_like(posterior.rhat), ess=np.full_like(posterior.ess, 1000))
    calibration = replace(scheme.calibration, posterior=posterior)

    def build(flood_count=60, settings=None, **columns):
        indices = np.arange(flood_count)
        table = study.table.iloc[np.zeros(flood_count, int)].reset_index(drop=True)
        table = table.assign(
            flood=[f"flood {index}" for index in indices],
            period=np.where(indices < flood_count - 15, "calibration", "test"),
            start=pd.to_datetime([f"{1900 + index // 5}-06-01" for index in indices]),
        ).assign(**columns)
        new_settings = scheme.settings.model_copy(update=settings)
        floods = replace(study, table=table, settings=new_settings, converged=True)
        trial = replace(scheme.trial, floods=floods, converged=True)
        return replace(scheme, calibration=calibration, trial=trial, settings=new_settings)

    return build
