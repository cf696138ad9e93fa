"""The printed rules of the trees, parsed and evaluated independently, compared with the program's forecasts."""

import operator
import re

import numpy as np
import pandas as pd
import pytest

from floodfan.level_rules.config import TREE_FORMS

from .printed_rules import parse_reference_tables

NUMBER = r"[-+]?[\d.]*\d"
CLASS_LIMITS = [3.2, 3.5, 3.8]


def compute_feature(lake, name):
    """Return a feature for every day, given only its English `name`. `lake` has the printed tables as columns."""
    level = lake.level_m
    if name.startswith("normal change"):
        return lake.normal
    if match := re.fullmatch(r"\(level − (norm|[\d.]+ m)\)", name):
        return (level - (lake.norm if match[1] == "norm" else float(match[1][:-2]))).round(6)
    match = re.search(r"(\d+) days", name)
    days = int(match[1]) if match else 1
    if name.startswith("change of level"):
        return level.diff(days).round(6)
    if name.startswith("level over its lowest"):
        return (level - level.rolling(days).min()).round(6)
    if name.startswith("rain in the last"):
        return lake.rain_mm.rolling(days).sum().round(6)
    return {"level": level, "date": pd.Series(lake.index.strftime("%m%d").astype(int), lake.index)}[name]


def evaluate_premise(lake, sentence):
    premise = sentence.partition(", then")[0] if ", then" in sentence else ""
    mask = pd.Series(True, lake.index)
    for name, comparisons in re.findall(r"the (.+?) is (.+?)(?:, and |$)", premise):
        for relation, bound in re.findall(rf"(above|at most|not after|after) ({NUMBER}(?: [A-Z]\w+)?)", comparisons):
            threshold = int(f"{pd.Timestamp(f'{bound} 2000'):%m%d}") if name == "date" else float(bound)
            compare = operator.gt if relation in ("above", "after") else operator.le
            mask &= compare(compute_feature(lake, name), threshold)
    return mask


def evaluate_formula(lake, formula):
    values = pd.Series(float(re.search(NUMBER, formula)[0]), lake.index)
    for sign, coefficient, name in re.findall(rf"([-+]) ({NUMBER}) × \[(.+?), m+\]", formula):
        values += float(sign + coefficient) * compute_feature(lake, name)
    return values


def parse_class_probabilities(sentence):
    conclusion = sentence.split(" days the ")[-1]
    probabilities = np.zeros(len(CLASS_LIMITS) + 1)
    pattern = rf"(below|from|at or above) ({NUMBER}) m[^,]*? of (?:over )?(\d+)%"
    for relation, limit, percent in re.findall(pattern, conclusion):
        probabilities[0 if relation == "below" else CLASS_LIMITS.index(float(limit)) + 1] = int(percent) / 100
    return probabilities


@pytest.mark.parametrize("tree", TREE_FORMS)
def test_printed_rules_reproduce_forecasts(lake, fit_lake_rules, tree):
    rules = fit_lake_rules(tree=tree)
    lake = lake.assign(**parse_reference_tables(rules.verdict.notes, lake.index))
    hindcast = rules.validation.hindcast.set_index("issued")
    sentences = rules.table.english
    matches = np.column_stack([evaluate_premise(lake, sentence)[hindcast.index] for sentence in sentences])
    assert len(sentences) > 2
    assert list(matches.argmax(axis=1) + 1) == list(hindcast.rule)
    assert matches.any(axis=1).all()
    if tree != "class_rules":
        assert (matches.sum(axis=1) == 1).all()

    for day, row in hindcast.drop_duplicates("rule", keep="last").iterrows():
        sentence = sentences[row.rule - 1]
        forecast = rules.forecast(lake[["rain_mm", "level_m"]], at=day, quantiles=[10, 90])
        if tree.startswith("class"):
            assert forecast.probabilities == pytest.approx(parse_class_probabilities(sentence), abs=0.011)
            continue
        pattern = rf"days by (.+) m\. .* that by ({NUMBER}) to ({NUMBER}) m(?:.* times (.+\)))?"
        formula, low, high, scale_formula = re.search(pattern, sentence).groups()
        location = row.now + evaluate_formula(lake, formula)[day]
        scale = evaluate_formula(lake, scale_formula or "1")[day]
        expected = [location + scale * float(low), location + scale * float(high)]
        assert list(forecast.table.loc[0, ["q10", "q90"]]) == pytest.approx(expected, abs=0.0005 * scale + 1e-9)


def test_chinese_class_names_give_chinese_rules_with_same_numbers(fit_lake_rules):
    rules = fit_lake_rules(names="正常，偏高，警戒，保证", tree="class_rules")
    text = str(rules)
    assert text.startswith("1. 若")
    assert "（保证）" in text
    assert not re.search("[a-z]{3}", text)
    for english, chinese in zip(rules.table.english, rules.table.chinese, strict=True):
        assert set(re.findall(r"\d+\.\d+|\d+%", english)) == set(re.findall(r"\d+\.\d+|\d+%", chinese))
