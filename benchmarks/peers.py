"""What one would write in place of each command, without floodfan. None writes a report.

`prepare_JOB` reads what it needs, and returns the work and a function that saves the result.
Libraries are imported where they are used, so that each job is charged only for its own.
"""

from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd

AREA_KM2 = 800
LEAD_STEPS = 3, 12, 24
QUANTILES = np.arange(0.05, 1, 0.1)
RANGES = {
    "K": (0.2, 1.8), "B": (0.1, 1), "IM": (0, 0.1), "UM": (5, 40), "LM": (30, 120), "DM": (5, 120), "C": (0.05, 0.25),
    "SM": (5, 150), "EX": (1, 2), "KI": (0.01, 0.6), "KG": (0.01, 0.39), "CI": (0, 0.94), "CG": (0.6, 0.998),
    "CS": (0.01, 0.99), "L": (0, 56),
}  # fmt: skip


def _read_table(name):
    return pd.read_csv(name, index_col="time", parse_dates=True)


def _discard_result(result):
    """Save nothing, for a job whose command writes nothing."""


def _write_csv(result):
    pd.DataFrame(result).to_csv("peer.csv", float_format="%.10g")


def _build_simulator(table, step_h):
    import scalar_model

    weather = table.rain_mm.to_numpy(copy=True), table.pet_mm.to_numpy(copy=True)
    return lambda values: scalar_model.simulate_flow_m3s(
        np.array(values, float), *weather, float(step_h), float(AREA_KM2)
    )


def _build_features(target, rain_mm, known_step_count=0):
    columns = [target, *(target.diff(lag) for lag in (1, 2, 3, 6, 12))]
    columns += [rain_mm.shift(lag) for lag in range(-known_step_count, 6)]
    return np.column_stack([*columns, *(rain_mm.rolling(window).sum() for window in (6, 12, 24, 72, 240))])


def _train_model(features, changes, quantile):
    import lightgbm

    options = {"objective": "quantile", "alpha": quantile, "learning_rate": 0.05, "verbose": -1}
    return lightgbm.train(options, lightgbm.Dataset(features, changes.fillna(0)), 300)


def train_quantile_models(table, rain_modes, leads=LEAD_STEPS):
    sqrt_flow = np.sqrt(table.flow_m3s)
    models = {}
    for rain, lead in product(rain_modes, leads):
        features = _build_features(sqrt_flow, table.rain_mm, lead if rain == "observed" else 0)
        for quantile in QUANTILES:
            models[f"{rain}_{lead}_{quantile:.2f}"] = _train_model(features, -sqrt_flow.diff(-lead), quantile)
    return models


def _build_predictor(rows):
    import lightgbm

    table = _read_table("hourly.csv")
    models = [lightgbm.Booster(model_file=path) for path in Path("..").glob("unknown_*")]

    def predict_flows():
        sqrt_flow = np.sqrt(table.flow_m3s)
        features = _build_features(sqrt_flow, table.rain_mm)[rows]
        return np.column_stack([(sqrt_flow.to_numpy()[rows] + model.predict(features)) ** 2 for model in models])

    return predict_flows


def prepare_check():
    return lambda: _read_table("gauges.csv").describe(), _discard_result


def prepare_check_equivalent():
    """The main tests of `check` on a table of known layout, and the clean table."""

    def measure_longest_run(mask):
        return mask.groupby((~mask).cumsum()).sum().max()

    def check_table():
        table = _read_table("gauges.csv").sort_index()
        findings = {"duplicates": table.index.duplicated().sum()}
        step = table.index.to_series().diff().mode()[0]
        table = table[~table.index.duplicated()].asfreq(step).replace([-9, -99, -999, -9999], np.nan)
        gauges_mm = table.filter(like="rain_")
        findings["impossible"] = (table < 0).sum().sum() + (gauges_mm > 422).sum().sum()
        rain_mm = gauges_mm.mean(axis=1)
        sums_mm = gauges_mm.sum(axis=1)
        other_counts = gauges_mm.count(axis=1) - 1
        for name, gauge_mm in gauges_mm.items():
            others_mm = (sums_mm - gauge_mm) / other_counts
            findings[name] = (
                measure_longest_run((gauge_mm.diff() == 0) & (gauge_mm > 0)),
                others_mm[gauge_mm == 0].groupby((gauge_mm != 0).cumsum()).sum().max(),
                ((gauge_mm > 50) & (gauge_mm > 10 * others_mm.rolling(3, center=True).sum())).sum(),
                gauge_mm.sum() / others_mm.sum(),
            )
        flow_m3s = table.flow_m3s
        findings["gap"] = measure_longest_run(rain_mm.isna())
        findings["flow_flatline"] = measure_longest_run(flow_m3s.diff() == 0)
        findings["flow_spikes"] = (flow_m3s > 10 * np.maximum(flow_m3s.shift(1), flow_m3s.shift(-1))).sum()
        findings["runoff_ratio"] = flow_m3s.sum() * step.total_seconds() / (1000 * AREA_KM2) / rain_mm.sum()
        change = np.log(flow_m3s + flow_m3s.mean() / 10).diff()
        findings["lag"] = max(range(-14, 29), key=lambda lag: change.corr(rain_mm.shift(lag)))
        return table.assign(rain_mm=rain_mm), findings

    return check_table, _discard_result


def prepare_simulate():
    simulate_flow = _build_simulator(_read_table("hourly.csv"), 1)
    parameter_sets = pd.read_csv("sets.csv").to_numpy()
    return lambda: np.column_stack([simulate_flow(values) for values in parameter_sets]), _write_csv


def prepare_fit():
    """One best set by SCE-UA, and quantile models. Like `fit`, it runs for a holdout, and then on the whole record."""
    import spotpy

    class SpotpySetup:
        """The names of the members are those that spotpy requires."""

        def __init__(self, table):
            self.simulation = _build_simulator(table, 6)
            self.evaluation = table.flow_m3s.to_numpy
            self.priors = [spotpy.parameter.Uniform(name, *bounds) for name, bounds in RANGES.items()]

        def parameters(self):
            return spotpy.parameter.generate(self.priors)

        def objectivefunction(self, simulation, evaluation):
            return np.mean((np.sqrt(simulation) - np.sqrt(evaluation)) ** 2)

    def fit_models():
        for period in (table[: int(0.7 * len(table))], table):
            spotpy.algorithms.sceua(SpotpySetup(period), dbformat="ram", save_sim=False, random_state=1).sample(10_000)
            models = train_quantile_models(period, ["unknown", "observed"], leads=(1, 4, 8))
        return models

    def save_models(models):
        for name, model in models.items():
            model.save_model(f"{name}.txt")

    table = _read_table("six_hourly.csv")
    return fit_models, save_models


def prepare_forecast():
    def save_forecast(flows_m3s):
        from matplotlib.figure import Figure

        figure = Figure()
        figure.subplots().plot(LEAD_STEPS, flows_m3s.reshape(len(LEAD_STEPS), -1))
        figure.savefig("peer.svg")
        _write_csv(flows_m3s)

    return _build_predictor(slice(-1, None)), save_forecast


def prepare_hindcast():
    return _build_predictor(slice(None)), _write_csv


def prepare_floods():
    """The credible interval of the parameters alone, at the highest 5% of the flows."""
    table = _read_table("hourly.csv")
    draws = pd.read_csv("../scheme/posterior.csv")[list(RANGES)].to_numpy()[:3000]
    simulate_flow = _build_simulator(table, 1)
    flood_rows = np.flatnonzero(table.flow_m3s > table.flow_m3s.quantile(0.95))

    def compute_interval():
        return np.quantile([simulate_flow(values)[flood_rows] for values in draws], [0.05, 0.5, 0.95], axis=0).T

    return compute_interval, _write_csv


def prepare_rules():
    table = _read_table("lake.csv")
    features = _build_features(table.level_m, table.rain_mm)
    changes = -table.level_m.diff(-3)
    split_row = int(0.7 * len(table))

    def fit_models():
        holdout_models = [_train_model(features[:split_row], changes[:split_row], quantile) for quantile in QUANTILES]
        predictions = np.column_stack([model.predict(features[split_row:]) for model in holdout_models])
        return predictions, [_train_model(features, changes, quantile) for quantile in QUANTILES]

    return fit_models, lambda result: _write_csv(result[0])


def prepare_route():
    """The storage-indication (modified Puls) method at the inflow's step, and a figure of the level."""
    import tomllib

    curve = tomllib.loads(Path("reservoir.toml").read_text("utf-8"))["curve"]
    levels_m, storages_m3, releases_m3s = (np.array(curve[key]) for key in ("level_m", "storage_m3", "max_release_m3s"))
    inflow_m3s = _read_table("inflow.csv").inflow_m3s
    indications_m3s = 2 * storages_m3 / 3600 + releases_m3s

    def route_inflow():
        indications = [np.interp(118, levels_m, indications_m3s)]
        for earlier_m3s, later_m3s in pairwise(inflow_m3s):
            release_m3s = np.interp(indications[-1], indications_m3s, releases_m3s)
            indications.append(indications[-1] - 2 * release_m3s + earlier_m3s + later_m3s)
        columns = {"level_m": levels_m, "storage_m3": storages_m3, "release_m3s": releases_m3s}
        routed = {name: np.interp(indications, indications_m3s, values) for name, values in columns.items()}
        return pd.DataFrame(routed, inflow_m3s.index)

    def save_routing(table):
        from matplotlib.figure import Figure

        figure = Figure()
        figure.subplots().plot(table.level_m)
        figure.savefig("peer.svg")
        _write_csv(table)

    return route_inflow, save_routing


def prepare_export():
    def write_xml():
        pd.read_csv("issued/members.csv").melt("valid").to_xml("peer.xml", index=False, parser="etree")

    return write_xml, _discard_result


def prepare_archive():
    """It reads the forecasts, and grades none."""
    import io
    import sqlite3

    def read_forecasts():
        texts = sqlite3.connect("cycles.db").execute("SELECT quantiles FROM cycles").fetchall()
        return pd.concat(pd.read_csv(io.StringIO(text), parse_dates=["valid"]) for (text,) in texts)

    return read_forecasts, _write_csv


def prepare_archive_equivalent():
    """It grades each forecast's peak, peak time and runoff depth against the latest revision of each flow."""
    import io
    import sqlite3

    def grade_forecasts():
        connection = sqlite3.connect("cycles.db")
        query = "SELECT time, value FROM observations WHERE variable = 'flow_m3s' ORDER BY time, change"
        flow_m3s = pd.read_sql(query, connection, parse_dates="time").groupby("time").value.last()
        rows = []
        for issued, text in connection.execute("SELECT issued, quantiles FROM cycles"):
            forecast_m3s = pd.read_csv(io.StringIO(text), index_col="valid", parse_dates=True).q50
            observed_m3s = flow_m3s.reindex(forecast_m3s.index)
            rows.append({"issued": issued})
            if observed_m3s.notna().all():
                rows[-1] |= {
                    "peak_error": forecast_m3s.max() / observed_m3s.max() - 1,
                    "peak_time_error": forecast_m3s.idxmax() - observed_m3s.idxmax(),
                    "depth_error_mm": (forecast_m3s - observed_m3s).sum() * 3.6 / AREA_KM2,
                }
        return pd.DataFrame(rows)

    return grade_forecasts, _write_csv
