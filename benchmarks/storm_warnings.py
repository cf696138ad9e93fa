"""Critical rainfall on storms after a scheme's record: its consistency, its cost, and the warnings that it gives.

python benchmarks/storm_warnings.py SCHEME DATA
"""

import sys
import time
from collections import Counter

import numpy as np
import pandas as pd
from scipy.signal import find_peaks

import floodfan
from floodfan.domain.basin import Scenarios
from floodfan.forecasting.critical_rainfall import CriticalRainfallSolver, Threshold
from floodfan.forecasting.storm_search import Storm, StormSimulator
from floodfan.io.records import read_recent_basin
from floodfan.simulation.ensemble import NO_OVERRIDES

STORMS_PER_YEAR = 20
FLOODS_PER_YEAR = 4
SEPARATION_DAYS = 3


def find_largest_rows(values, basin, per_year):
    """Return the rows of the largest independent peaks of `values`, which has a value for some steps of `basin`."""
    rows, _ = find_peaks(np.nan_to_num(values), distance=basin.count_steps(days=SEPARATION_DAYS))
    count = round(per_year * np.isfinite(values).sum() / basin.count_steps(days=365))
    return np.sort(rows[np.argsort(-values[rows])[:count]])


def find_warned_chances(table, rain_mm, step_h):
    """Return, for each chance of `table`, whether `rain_mm` reaches the critical rain of any duration."""
    fallen_mm = [pd.Series(rain_mm).rolling(round(duration_h / step_h)).sum().max() for duration_h in table.duration_h]
    return (table.rain_mm <= fallen_mm).groupby(table.chance).any()


def interpolate_wetness(table, wetness_percent):
    curves = table.groupby(["duration_h", "chance"])
    rain_mm = curves.apply(lambda curve: np.interp(wetness_percent, curve.wetness_percent, curve.rain_mm))
    return rain_mm.rename("rain_mm").reset_index()


def measure_cost(scheme, flow_m3s):
    for _ in range(2):  # the first call compiles
        times_s = [time.process_time()]
        forecast = scheme.forecast(scheme.record, thresholds_m3s=np.multiply(flow_m3s, [0.8, 1, 1.5, 2]))
        times_s.append(time.process_time())
        _ = forecast.critical_rainfall
        times_s.append(time.process_time())
    floodfan.critical_rainfall(scheme, thresholds_m3s=list(forecast.thresholds_m3s))
    forecast_s, current_s, table_s = np.diff([*times_s, time.process_time()])
    print(f"CPU: forecast {forecast_s:.3f} s, its critical rainfall {current_s:.3f} s, table {table_s:.1f} s")


def main(scheme_directory, data_path):
    scheme = floodfan.load(scheme_directory)
    record = scheme.record
    basin = read_recent_basin(data_path, record)
    flow_m3s = float(record.flow_m3s[find_largest_rows(record.flow_m3s, record, FLOODS_PER_YEAR)].min())
    measure_cost(scheme, flow_m3s)

    day_steps = basin.count_steps(days=1)
    daily_mm = pd.Series(basin.rain_mm).rolling(day_steps).sum().where(basin.times > record.times[-1]).to_numpy()
    wetness_table = floodfan.critical_rainfall(scheme, thresholds_m3s=[flow_m3s]).table.query("stage.isna()")
    checkpoints = None
    outcomes = Counter()
    chance_errors = []
    for row in find_largest_rows(daily_mm, basin, STORMS_PER_YEAR) - day_steps:
        observed_m3s = basin.flow_m3s[row : row + 1 + SEPARATION_DAYS * day_steps]
        if np.isnan(observed_m3s).any() or observed_m3s[0] > flow_m3s:
            continue
        is_flood = bool(observed_m3s.max() > flow_m3s)
        engine = scheme.forecaster.create_engine(basin.head(row + 1), first_issue_row=row, checkpoints=checkpoints)
        checkpoints = engine.build_checkpoints()
        wetness_percent = 100 * engine.open_loop.compute_relative_soil_moisture(engine.spin_up_step_count + row)
        simulator = StormSimulator(engine, row, NO_OVERRIDES)
        current = CriticalRainfallSolver(scheme.forecaster, simulator).compute_table((Threshold(None, None, flow_m3s),))
        for cell in current[current.rain_mm > 0].itertuples():
            storm = Storm(cell.rain_mm, round(cell.duration_h / basin.step_h))
            members_m3s = simulator.simulate_storms([storm], round(cell.horizon_h / basin.step_h))[0]
            chance_errors.append(abs((members_m3s.max(axis=0) > flow_m3s).mean() - cell.chance))
        tables = {"table": interpolate_wetness(wetness_table, wetness_percent), "current": current}
        rain_mm = basin.rain_mm[row + 1 : row + 1 + day_steps]
        warnings = {source: find_warned_chances(table, rain_mm, basin.step_h) for source, table in tables.items()}
        # The limit of any rain criterion: a forecast that is given the storm's own time pattern.
        leads = np.arange(1, len(observed_m3s))
        future = Scenarios(np.pad(rain_mm, (0, len(leads) - day_steps))[None])
        [batch] = engine.issue_forecasts(np.array([row]), leads, future)
        forecast_chance = (batch.flow_m3s[0].max(axis=0) > flow_m3s).mean()
        warnings["hyetograph"] = {chance: forecast_chance >= chance for chance in current.chance}
        for source, warned in warnings.items():
            for chance, is_warned in warned.items():
                outcomes[source, chance, is_flood, is_warned] += 1

    print(f"Chance error, {len(chance_errors)} cells: mean {np.mean(chance_errors):.3f}, max {max(chance_errors):.3f}")
    print(f"Threshold {flow_m3s:.3g} m³/s")
    print("| Source | Chance | Hits | Misses | False alarms | Storms |\n|---|--:|--:|--:|--:|--:|")
    for source, chance in sorted({key[:2] for key in outcomes}):
        counts = [
            outcomes[source, chance, is_flood, is_warned] for is_flood in (True, False) for is_warned in (True, False)
        ]
        print(f"| {source} | {chance:.0%} | {counts[0]} | {counts[1]} | {counts[2]} | {sum(counts)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
