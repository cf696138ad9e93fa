import numpy as np
import pandas as pd
import pytest

import floodfan
from floodfan import demo
from floodfan.demo.lake import lake as generate_lake


@pytest.fixture(scope="session")
def lake():
    """A synthetic daily lake record, 1991 to 2010."""
    return generate_lake(years=20, seed=3)


@pytest.fixture(scope="session")
def fit_lake_rules(lake):
    def fit_with_defaults(data=lake, **options):
        return floodfan.rules(data, **{"lead": "3d", "classes": [3.2, 3.5, 3.8], "until": "2003-12-31"} | options)

    return fit_with_defaults


@pytest.fixture(scope="session")
def rules(fit_lake_rules):
    return fit_lake_rules()


@pytest.fixture(scope="session")
def known_rain_rules(fit_lake_rules):
    return fit_lake_rules(rain="observed", tree="model")


@pytest.fixture(scope="session")
def flood_day(lake):
    """The day after the heaviest rain of the validation period."""
    return lake.index[lake.index.get_loc(lake.rain_mm["2004":].idxmax()) + 1]


@pytest.fixture(scope="session")
def reservoir():
    """A synthetic daily reservoir with no rain or level. Its release draws it toward a seasonal target storage."""
    rng = np.random.default_rng(5)
    times = pd.date_range("2001-01-01", "2008-12-31", name="time")
    season = np.sin(2 * np.pi * times.day_of_year.to_numpy() / 365)
    storms = rng.exponential(900, len(times)) * (rng.random(len(times)) < 0.06 + 0.04 * season)
    inflow_m3s = (40 + pd.Series(storms).ewm(alpha=0.2).mean()).to_numpy().round(1)
    target_m3 = np.where(times.month.isin([6, 7, 8]), 6e8, 8e8)
    rows = []
    storage_m3 = 7e8
    for inflow, target in zip(inflow_m3s, target_m3, strict=True):
        outflow_m3s = round((30 + max(storage_m3 - target, 0) / 1e6) * rng.lognormal(0, 0.1), 1)
        storage_m3 = round(storage_m3 + (inflow - outflow_m3s) * 86400, -4)
        rows.append((inflow, outflow_m3s, storage_m3))
    return pd.DataFrame(rows, times, ["inflow_m3s", "outflow_m3s", "storage_m3"])


@pytest.fixture(scope="session")
def reservoir_rules(reservoir):
    return floodfan.rules(reservoir, lead="3d", classes=[8e8, 9e8], until="2005-12-31")


@pytest.fixture(scope="session")
def river():
    """The real Leaf River. Its later years have a flood of 2.4 times the highest before."""
    return pd.read_csv(demo.RECORD, index_col="time", parse_dates=True)[["rain_mm", "flow_m3s"]]


@pytest.fixture(scope="session")
def river_rules(river):
    return floodfan.rules(river, lead="1d", classes=[20, 60, 245], until="1958-09-30")
