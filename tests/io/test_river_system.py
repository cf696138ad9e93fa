import numpy as np
import pytest
from assertions import raises_input_error
from hypothesis import given
from hypothesis import strategies as st

import floodfan
from floodfan.demo.river import DEMO_STATIONS, format_system, generate_river
from floodfan.domain.river_system import MAX_STATION_COUNT, Topology
from floodfan.hydrology.reach import ReachLayer
from floodfan.io.river_system import read_system_config
from floodfan.io.system_options import assign_options, assign_rain

TOPOLOGY = Topology.from_links("river", [("A", []), ("呈村", []), ("C", ["A", "呈村"])])
SYSTEM_TOML = format_system("river", DEMO_STATIONS)


@pytest.fixture(scope="module")
def tables():
    return generate_river(DEMO_STATIONS, days=30, step_h=3)


@pytest.fixture
def write_system(tmp_path, tables):
    def write_files(text=SYSTEM_TOML, **replaced_tables):
        for name, table in (tables | replaced_tables).items():
            table.to_csv(tmp_path / f"{name}.csv")
        (tmp_path / "system.toml").write_text(text, "utf-8-sig")
        return tmp_path / "system.toml"

    return write_files


@given(st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=30), st.randoms())
def test_every_station_directly_follows_its_whole_branch(fractions, random):
    downstream = {index + 1: int(fraction * (index + 1)) for index, fraction in enumerate(fractions)}
    links = [(str(n), [str(m) for m in downstream if downstream[m] == n]) for n in range(len(fractions) + 1)]
    random.shuffle(links)
    topology = Topology.from_links("river", links)
    assert len(topology.stations) == len(links)
    for index, station in enumerate(topology.stations):
        branch = topology.list_branch(station)
        assert list(topology.stations[index + 1 - len(branch) : index + 1]) == branch
        assert set(topology.upstream[station]) <= set(branch)


def test_longest_chain_needs_no_recursion():
    links = [(str(index), [str(index - 1)] if index else []) for index in range(MAX_STATION_COUNT * 4)]
    assert Topology.from_links("river", links[::-1]).stations == tuple(name for name, _ in links)


@pytest.mark.parametrize(
    ("links", "code", "parameters"),
    [
        ([("A", ["C"]), ("B", ["A"]), ("C", ["B"]), ("D", [])], "cycle", {"path": "A → B → C → A"}),
        ([("A", ["A"])], "cycle", {"path": "A → A"}),
        ([("A", []), ("B", ["Z"])], "upstream_unknown", {"station": "B", "name": "Z"}),
        ([("A", []), ("a", [])], "station_repeated", {"station": "a"}),
        ([("A", []), ("B", ["A"]), ("C", ["B", "A"])], "counted_twice", {"station": "A", "first": "B", "second": "C"}),
        ([("A", []), ("B", ["A", "a"])], "counted_twice", {"station": "A"}),
    ],
)
def test_invalid_topology_is_refused_by_name(links, code, parameters):
    with raises_input_error(f"systems.{code}", **parameters):
        Topology.from_links("river", links)


def test_paths_are_relative_to_the_file_and_a_reservoir_has_its_keys(write_system, tables, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path.parent)
    system = floodfan.read_system(write_system().relative_to(tmp_path.parent))
    assert list(system.basins) == ["Dam", "Tributary", "Town"]
    assert system.basins["Dam"].config.reservoir.levels_m["flood_limit"] == 120
    assert system.basins["Dam"].config.levels_m == {}
    np.testing.assert_array_equal(system.basins["Town"].flow_m3s, tables["Town"].flow_m3s)


def test_entry_overrides_its_basin_toml_which_overrides_the_top(write_system, tmp_path):
    (tmp_path / "town").mkdir()
    (tmp_path / "town/basin.toml").write_text('files = ["../Town.csv"]\nlatitude = 31\nflows_m3s = { warning = 5 }')
    text = "latitude = 30\n" + SYSTEM_TOML.replace("Town.csv", "town/basin.toml") + "flows_m3s = { warning = 300 }"
    basins = floodfan.read_system(write_system(text)).basins
    assert basins["Tributary"].config.latitude == 30
    assert basins["Town"].config.latitude == 31
    assert basins["Town"].config.flows_m3s == {"warning": 300}


def test_stations_share_the_database_at_the_top(write_system, tmp_path):
    text = 'database.url = "rwdb.db"\n[[stations]]\nname = "A"\ndatabase = { river = "1", rain = ["2"] }'
    database = read_system_config(write_system(text)).stations["A"].database
    assert (database.url, database.river) == (str(tmp_path / "rwdb.db"), "1")


def test_reach_states_its_routing_or_only_its_loss(write_system):
    text = """[[reaches]]\nfrom = "dam"\nto = "Town"\nlag_h = 3\nKE = 2\nXE = 0.2\nsegments = 4
    [[reaches]]\nfrom = "Tributary"\nto = "Town"\nloss_percent = 5"""
    reaches = read_system_config(write_system(SYSTEM_TOML + text)).reaches
    assert reaches == {"Dam": (ReachLayer(0, 3, 2, 0.2, 4), None), "Tributary": (None, 0.05)}


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (SYSTEM_TOML + '[[reaches]]\nfrom = "Dam"\nto = "Tributary"', "systems.reach_unlinked"),
        (SYSTEM_TOML + '[[reaches]]\nfrom = "Weir"\nto = "Town"', "systems.station_unknown"),
        (SYSTEM_TOML + '[[reaches]]\nfrom = "Dam"\nto = "Town"\n' * 2, "systems.reach_repeated"),
        (SYSTEM_TOML + '[[reaches]]\nfrom = "Dam"\nto = "Town"\nKE = 21600', "systems.reach_too_slow"),
        (SYSTEM_TOML + '[[reaches]]\nfrom = "Dam"\nto = "Town"\nXE = 0.3', "systems.reach_without_ke"),
        (SYSTEM_TOML + "area_km = 3", "utils.unknown_setting"),
        (SYSTEM_TOML.replace('upstream = ["Dam', 'upstraem = ["Dam'), "utils.unknown_setting"),
        (SYSTEM_TOML.replace('data = "Town.csv"', ""), "systems.data_missing"),
        (SYSTEM_TOML.replace("Town.csv", "City.csv"), "formats.file_unreadable"),
        (SYSTEM_TOML.replace("area_km2 = 300", ""), "records.area_missing"),
        (SYSTEM_TOML.replace('name = "Town"', 'name = "Town: bridge"'), "systems.name_invalid"),
        ("area_km2 = 5\n" + SYSTEM_TOML, "systems.key_of_station"),
        ("stations = []", "systems.station_count_invalid"),
        ('files = ["Town.csv"]', "systems.system_required"),
    ],
)
def test_invalid_system_is_refused(write_system, text, code):
    with raises_input_error(code):
        floodfan.read_system(write_system(text))


@pytest.mark.parametrize("column", ["upstream_m3s", "upstream_dam_m3s"])
def test_inflow_that_the_system_routes_is_not_counted_twice(write_system, tables, column):
    with raises_input_error("systems.inflow_counted_twice", origin="Town", column=column):
        floodfan.read_system(write_system(Town=tables["Town"].assign(**{column: 5.0})))


def test_inflow_from_outside_the_system_is_kept(write_system, tables):
    system = floodfan.read_system(write_system(Town=tables["Town"].assign(upstream_canal_m3s=5.0)))
    assert system.basins["Town"].own_inflows == ("canal",)


def test_stations_must_have_one_step_unless_the_top_sets_it(write_system, tables):
    coarse = generate_river(DEMO_STATIONS, days=30, step_h=6)["Town"]
    with raises_input_error("systems.steps_differ", station="Town", other="Dam"):
        floodfan.read_system(write_system(Town=coarse))
    system = floodfan.read_system(write_system('step = "6h"\n' + SYSTEM_TOML, Town=coarse))
    assert {basin.step_h for basin in system.basins.values()} == {6}


def test_stations_must_have_one_clock(write_system):
    text = format_system("river", DEMO_STATIONS, {"Tributary": 'zone = "+08:00"', "Town": 'zone = "+02:00"'})
    with raises_input_error("systems.clocks_differ", station="Town", other="Tributary"):
        floodfan.read_system(write_system(text))


def test_system_is_refused_where_one_basin_is_required(write_system):
    with raises_input_error("systems.basin_required"):
        floodfan.read_basin(write_system())


def test_options_start_with_their_station_unless_only_one_can_have_them():
    options = assign_options(["a:flow@2020-07-01 08:00", "呈村：rain@2020-07-02"], TOPOLOGY, TOPOLOGY.stations, "")
    assert options == {"A": ["flow@2020-07-01 08:00"], "呈村": ["rain@2020-07-02"], "C": []}
    assert assign_options("800/6h,200", TOPOLOGY, ["C"], "")["C"] == ["800/6h,200"]
    with raises_input_error("systems.option_without_station"):
        assign_options("flow@2020-07-01 08:00", TOPOLOGY, TOPOLOGY.stations, "")


def test_rain_is_assigned_to_all_or_by_station(tmp_path):
    assert set(assign_rain("80mm/24h", TOPOLOGY).values()) == {"80mm/24h"}
    expected = {"A": "30mm/6h,50mm/6h", "呈村": "none", "C": "none"}
    assert assign_rain("A:30mm/6h,50mm/6h;*:none", TOPOLOGY) == expected
    assert assign_rain({"a": "30mm/6h,50mm/6h", "*": "none"}, TOPOLOGY) == expected
    for name in ("a.csv", "呈村.xlsx", "C.txt", "notes.txt"):
        (tmp_path / name).touch()
    assert assign_rain(tmp_path, TOPOLOGY)["呈村"] == str(tmp_path / "呈村.xlsx")


@pytest.mark.parametrize(
    ("rain", "code"),
    [("A:80mm/24h", "rain_missing"), ("A:none;a:none;*:none", "rain_repeated"), ("A:none;Z:none", "station_unknown")],
)
def test_incomplete_rain_by_station_is_refused(rain, code):
    with raises_input_error(f"systems.{code}"):
        assign_rain(rain, TOPOLOGY)


def test_windows_path_of_a_rain_table_is_not_a_station():
    assert set(assign_rain(r"C:\rain\forecast.csv", TOPOLOGY).values()) == {r"C:\rain\forecast.csv"}
