"""The skill of each form of level rules on later years, beside gradient-boosted trees.

python benchmarks/level_rules.py [RECORD.csv ...]

Scores are the RPS over that of the present value plus the spread of past changes. Future rain is unknown. The peer is
scikit-learn's boosted quantile trees on the change, given the same features and cases. Each RECORD has a column
`time`, is fitted on its first 60%, and has class limits at its quantiles there. For those, only the default rules
and the model tree are scored. High water is the cases that start in the highest class.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import time_call
from sklearn.ensemble import HistGradientBoostingRegressor

import floodfan
from floodfan import demo
from floodfan.demo.lake import lake
from floodfan.io.records import read_level_record
from floodfan.level_rules.config import TREE_FORMS
from floodfan.level_rules.predictor import get_future_levels
from floodfan.verification.scores import compute_ranked_probability_score

RECORDS = {
    "synthetic lake, level": (lake(seed=11), [3.2, 3.5, 3.8], "2010-12-31"),
    "Leaf River, flow": (pd.read_csv(demo.RECORD), [20, 60, 245], "1958-09-30"),
}
QUANTILES = np.arange(0.025, 1, 0.05)


def compute_boosting_rps(table, rules):
    record = read_level_record(table, target=None, name=None)
    config = rules.config
    features = rules.predictor.compute_feature_values(record, range(len(record)))
    future_levels = get_future_levels(record, config.lead_steps)
    targets = future_levels - record.level
    rows = np.flatnonzero(~np.isnan(targets))
    training_rows = rows[rows < len(rules.record) - config.lead_steps]
    test_rows = rows[rows >= len(rules.record)]
    models = [HistGradientBoostingRegressor(loss="quantile", quantile=quantile, max_depth=4) for quantile in QUANTILES]
    changes = [
        model.fit(features[training_rows], targets[training_rows]).predict(features[test_rows]) for model in models
    ]
    probabilities = config.compute_class_probabilities(record.level[test_rows, None] + np.column_stack(changes))
    return compute_ranked_probability_score(probabilities, config.classify(future_levels[test_rows])).mean()


def read_record(path):
    table = pd.read_csv(path)
    record = read_level_record(table, target=None, name=None)
    training = record.head(int(0.6 * len(record)))
    limits = np.nanquantile(training.level, [0.5, 0.8, 0.95]).round(2) + 0.005
    return Path(path).parent.name, (table, limits.tolist(), training.times[-1])


def score_default_rules(rules):
    scores = rules.validation.scores.iloc[1]
    high_water = rules.validation.scored_cases.query(f"now >= {rules.config.class_limits[-1]}")
    return {
        "Rules": str(len(rules.table)),
        "In the 90% interval": f"{scores.coverage_90:.0%}",
        "At high water": f"{high_water.observed.between(high_water.q05, high_water.q95).mean():.0%}",
        "`readable`": f"{scores.rps / scores.past_changes_rps:.2f}",
        "`model`": f"{scores.model_tree_rps / scores.past_changes_rps:.2f}",
    }


def score_alternatives(table, options, rules, own_s):
    forms = [form for form in TREE_FORMS if form != "model"]
    scores = {f"`{form}`": floodfan.rules(table, **options, tree=form).validation.scores.rps[1] for form in forms}
    scores["Boosted trees"], peer_s = time_call(compute_boosting_rps, table, rules)
    reference_rps = rules.validation.scores.past_changes_rps[1]
    return {name: f"{rps / reference_rps:.2f}" for name, rps in scores.items()} | {"Speed": f"{peer_s / own_s:.1f}x"}


def main(paths):
    records = dict(map(read_record, paths)) or RECORDS
    for index, (name, lead) in enumerate(product(records, ("1d", "3d", "7d"))):
        table, limits, until = records[name]
        options = {"lead": lead, "classes": limits, "until": until}
        rules, own_s = time_call(floodfan.rules, table, **options)
        cells = {"Record": name, "Lead": lead} | score_default_rules(rules)
        if not paths:
            cells |= score_alternatives(table, options, rules, own_s)
        if index == 0:
            print(f"| {' | '.join(cells)} |\n|---|" + "--:|" * (len(cells) - 1))
        print(f"| {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
