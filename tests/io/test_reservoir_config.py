import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from reservoir_samples import build_curve

from floodfan.io.reservoir_config import read_reservoir

CURVE = pd.DataFrame(build_curve())
FOOT_M = 0.3048
ACRE_FOOT_M3 = 1233.48183754752


@pytest.fixture
def read_curve(tmp_path):
    def write_and_read(text, settings="", encoding="utf-8"):
        (tmp_path / "curve.csv").write_text(text, encoding)
        (tmp_path / "reservoir.toml").write_text(f'name = "Synthetic"\ncurve = "curve.csv"\n{settings}', "utf-8")
        return read_reservoir(tmp_path / "reservoir.toml")

    return write_and_read


@pytest.mark.parametrize(
    ("headers", "units"),
    [
        (["level_m", "storage_m3", "outflow_m3s"], [1, 1, 1]),
        (["库水位(m)", "库容（万m³）", "泄流能力(m³/s)"], [1, 1e4, 1]),
        (["水位Z", "库容V(亿立方米)", "下泄流量q"], [1, 1e8, 1]),
        (["水位/m", "库容/万m3", "泄量/(m3/s)"], [1, 1e4, 1]),
        (["Level (m, NAVD88)", "Storage (10^6 m3)", "Capacity (m3/s)"], [1, 1e6, 1]),
        (["Level [cm]", "Volume [10⁴ m³]", "Discharge [l/s]"], [0.01, 1e4, 0.001]),
        (["Elevation (ft)", "Capacity (acre-ft)", "Release (cfs)"], [FOOT_M, ACRE_FOOT_M3, FOOT_M**3]),
        (["stage_ft", "stor_acft", "discharge_cfs"], [FOOT_M, ACRE_FOOT_M3, FOOT_M**3]),
        (["RZ", "W", "OTQ"], [1, 1e6, 1]),
    ],
)
def test_stated_units_are_converted(read_curve, headers, units):
    curve = read_curve((CURVE / units).to_csv(index=False, header=headers)).curve
    np.testing.assert_allclose(pd.DataFrame(curve.model_dump()), CURVE)


def test_descending_table_with_a_unit_in_its_title_and_blank_low_releases(read_curve):
    table = (CURVE / [1, 1e4, 1]).assign(max_release_m3s=CURVE.max_release_m3s.replace(0, np.nan))[::-1]
    text = table.to_csv(index=False, header=["水位", "库容", "泄量"], sep=";", decimal=",")
    curve = read_curve(f"水位库容关系表（总库容0.36亿m³） 单位：万立方米\n\n{text}", encoding="gb18030").curve
    np.testing.assert_allclose(pd.DataFrame(curve.model_dump()), CURVE)


def test_outlet_table_is_read_beside_the_settings(read_curve, tmp_path):
    (tmp_path / "weir.csv").write_text("level_m,release_m3s\n106,0\n112,600\n", "utf-8")
    reservoir = read_curve(CURVE.to_csv(index=False), 'spillway = "weir.csv"')
    assert reservoir.compute_spill_m3s(reservoir.level_to_storage(109)) == pytest.approx(300)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("level_m,depth\n100,0\n110,5\n", "table_invalid"),
        ("level_m,storage (barrels)\n100,0\n110,5e7\n", "storage_unit_unknown"),
        ("level_m,storage_m3\n100,0\n105,\n110,5e7\n", "cell_empty"),
        ("level_m,storage_m3,spillway flow,outlet flow\n100,0,0,0\n110,5e7,9,3\n", "column_repeated"),
    ],
)
def test_unusable_table_is_refused_by_its_cause(read_curve, text, code):
    with raises_input_error(f"reservoirs.{code}"):
        read_curve(text)
