import pickle
import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error

from floodfan import C45Classifier
from floodfan.trees.c45.criteria import C45Options, build_confidence
from floodfan.trees.c45.tree import fit_tree
from floodfan.trees.dataset import Dataset
from floodfan.trees.rules.candidates import BitsetIndex, build_candidates
from floodfan.trees.rules.extraction import extract_rules
from floodfan.trees.rules.selection import compute_condition_bits, select_rules

from .reference_c45 import compute_description_length, generalize_path, match_rows
from .sample_tables import generate_dataset, generate_lake_table


def grow_candidates(dataset):
    tree = fit_tree(dataset, C45Options(prune=False))
    bitsets = BitsetIndex(dataset, tree)
    return tree, bitsets, build_candidates(tree, bitsets, build_confidence(0.25), tree.label[tree.leaves])


def find_first_match(rules, table):
    return np.argmax([match_rows(conditions, table) for conditions in rules], axis=0)


@pytest.mark.parametrize("seed", range(4))
def test_candidates_match_reference(seed):
    dataset = generate_dataset(seed, 300, missing=0.05 * seed)
    tree, _, candidates = grow_candidates(dataset)
    expected_rates = {}
    for path, label in zip(tree.iter_paths(), tree.label[tree.leaves], strict=True):
        if result := generalize_path(path, dataset.labels == label, dataset.table):
            conditions, error_rate = result
            expected_rates[conditions, label] = error_rate
    rates = {(frozenset(rule.conditions), rule.label): rule.error_rate for rule in candidates}
    assert rates == pytest.approx(expected_rates)


@pytest.mark.parametrize(("max_candidate_count", "is_exhaustive"), [(8, True), (40, False)])
def test_selected_rules_minimize_description_length(max_candidate_count, is_exhaustive):
    dataset = generate_dataset(1, 1500, missing=0.03)
    _, bitsets, candidates = grow_candidates(dataset)
    rules = [rule for rule in candidates if rule.label == 0][::-2][:max_candidate_count]
    condition_bits = compute_condition_bits(bitsets.columns, dataset.category_counts, 1500)
    selected = set(select_rules(rules, bitsets, condition_bits, np.random.default_rng(0)))

    def compute_bits(subset):
        conditions = [rule.conditions for rule in subset]
        return compute_description_length(conditions, dataset.labels == 0, dataset.table, dataset.category_counts)

    if is_exhaustive:
        alternatives = [subset for size in range(len(rules) + 1) for subset in combinations(rules, size)]
    else:
        assert len(rules) > 20
        alternatives = [selected ^ {rule} for rule in rules]
    assert 1 < len(selected) < len(rules)
    assert compute_bits(selected) <= min(map(compute_bits, alternatives)) + 1e-6


def test_every_rule_fires_and_none_reduces_accuracy():
    dataset = generate_dataset(2, 4000, missing=0.05, noise=1.5)
    rule_set = extract_rules(dataset, C45Options())
    conditions = rule_set.conditions
    fired_rules = rule_set.find_fired_rules(dataset.table)
    assert np.array_equal(fired_rules, find_first_match(conditions, dataset.table))
    assert np.array_equal(rule_set.class_counts, pd.crosstab(fired_rules, dataset.labels))
    correct_count = np.sum(rule_set.labels[fired_rules] == dataset.labels)
    for index in range(len(conditions) - 1):
        fired_without_rule = find_first_match(conditions[:index] + conditions[index + 1 :], dataset.table)
        assert np.sum(np.delete(rule_set.labels, index)[fired_without_rule] == dataset.labels) <= correct_count


def test_printed_rules_reproduce_predictions():
    training_table, training_classes = generate_lake_table(1, 3000)
    test_table, test_classes = generate_lake_table(2, 500, missing=0.1)
    model = C45Classifier().fit(training_table, training_classes)
    rules = pickle.loads(pickle.dumps(model.extract_rules(training_table, training_classes)))
    lines = str(rules).splitlines()

    def evaluate_condition(row, condition):
        name, kind, value = re.fullmatch(r"(.+) (<=|>|=) (.+)", condition).groups()
        if kind == "=":
            return str(row[name]) == value
        return row[name] <= float(value) if kind == "<=" else row[name] > float(value)

    def predict_from_text(row):
        for line in lines:
            conditions, label = re.fullmatch(r"(?:if (.+) then|otherwise) (\w+) \(.+\)", line).groups()
            if not conditions or all(evaluate_condition(row, condition) for condition in conditions.split(" and ")):
                return label

    table = pd.concat([test_table, training_table])  # the training rows contain the thresholds themselves
    assert rules.predict(table).tolist() == [predict_from_text(row) for row in table.to_dict("records")]
    assert np.mean(rules.predict(test_table) == test_classes) > 0.75


@pytest.mark.parametrize("max_rules", [None, 3])
@pytest.mark.parametrize("class_size", [1, 12])
def test_rare_class_keeps_rule(class_size, max_rules):
    dataset = generate_dataset(3, 3000)
    labels = dataset.labels.copy()
    labels[np.flatnonzero(dataset.table[:, 0] > 0.5)[:class_size]] = 3  # a small minority even in that region
    dataset = Dataset.from_arrays(dataset.table, labels, category_counts=dataset.category_counts)
    assert 3 not in fit_tree(dataset, C45Options()).label
    rule_set = extract_rules(dataset, C45Options(), max_rules=max_rules)
    predictions = rule_set.labels[rule_set.find_fired_rules(dataset.table)]
    assert set(labels[predictions == labels]) == {0, 1, 2, 3}
    assert np.mean(predictions == 3) < 0.05


def test_max_rules_trades_accuracy_for_size():
    table, classes = generate_lake_table(3, 5000)
    model = C45Classifier().fit(table, classes)
    rule_sets = [model.extract_rules(table, classes, max_rules=max_rules) for max_rules in (2, 6, None)]
    accuracies = [np.mean(rules.predict(table) == classes) for rules in rule_sets]
    assert len(rule_sets[0]) == 2
    assert len(rule_sets[1]) == 6 < len(rule_sets[2])
    assert 0.6 < accuracies[0] < accuracies[1] < accuracies[2]


def test_rules_are_independent_of_thread_count(set_thread_count):
    dataset = generate_dataset(4, 6000)
    rule_sets = []
    for thread_count in (1, 3):
        set_thread_count(thread_count)
        rule_sets.append(vars(extract_rules(dataset, C45Options(), seed=5)))
    np.testing.assert_equal(*rule_sets)


def test_extract_rules_rejects_invalid_arguments(monkeypatch):
    table, classes = generate_lake_table(4, 300)
    model = C45Classifier().fit(table, classes)
    with raises_input_error("trees.max_rules_too_small", minimum=2):
        model.extract_rules(table, classes, max_rules=1)
    with raises_input_error("trees.classes_differ"):
        model.extract_rules(table, classes == "low")
    monkeypatch.setattr("floodfan.trees.rules.candidates.MAX_LEAF_ROW_PRODUCT", 1000)
    with raises_input_error("trees.too_many_leaves", limit=1000):
        model.extract_rules(table, classes)
