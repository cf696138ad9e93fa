from dataclasses import replace
from math import inf, nextafter

import numpy as np
import pytest
from assertions import raises_input_error
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier

from floodfan.trees.c45.criteria import C45Options, build_confidence, estimate_errors
from floodfan.trees.c45.encoding import encode_dataset, get_label
from floodfan.trees.c45.tree import C45Tree, fit_tree
from floodfan.trees.compilation import approximate_log2
from floodfan.trees.dataset import Dataset
from floodfan.trees.structure import simplify_conditions

from .reference_c45 import ReferenceTree, match_rows
from .sample_tables import generate_dataset


def fit_and_compare_with_reference(dataset, **options):
    tree = fit_tree(dataset, C45Options(**options))
    reference = ReferenceTree(dataset, **options)
    expected_weights = [reference.sum_by_class(leaf.rows) for leaf in reference.list_leaves(reference.root)]
    np.testing.assert_allclose(tree.class_weights[tree.leaves], expected_weights, atol=1e-8)
    table = generate_dataset(99, 40, dataset.category_counts, missing=0.2, decimals=2).table
    expected_probabilities = [reference.predict_probabilities(row) for row in table]
    np.testing.assert_allclose(tree.predict_probabilities(table), expected_probabilities, atol=1e-9)
    return tree


@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    row_count=st.integers(2, 90),
    category_counts=st.lists(st.sampled_from([0, 0, 0, 2, 4, 12]), min_size=1, max_size=4),
    missing=st.sampled_from([0, 0.1, 0.4]),
    weighted=st.booleans(),
    decimals=st.sampled_from([0, 1, 6]),
    class_count=st.integers(2, 4),
    prune=st.booleans(),
)
def test_tree_matches_reference(seed, row_count, category_counts, missing, weighted, decimals, class_count, prune):
    dataset = generate_dataset(seed, row_count, category_counts, missing, weighted, decimals, class_count)
    fit_and_compare_with_reference(dataset, prune=prune)


@pytest.mark.parametrize("missing", [0, 0.1])
def test_subtree_raising_matches_reference(missing):
    datasets = [generate_dataset(seed, 200, (0, 2, 2, 3, 0), missing, noise=1.2) for seed in range(4)]
    with_raising, without_raising = (
        [fit_and_compare_with_reference(dataset, subtree_raising=is_enabled).leaf_count for dataset in datasets]
        for is_enabled in (True, False)
    )
    assert with_raising != without_raising


@pytest.mark.parametrize(("criterion", "missing"), [("gain", 0.1), ("gini", 0.1), ("mdl", 0)])
def test_other_criteria_match_reference(criterion, missing):
    dataset = generate_dataset(1, 200, missing=missing, noise=0.3)
    assert fit_and_compare_with_reference(dataset, criterion=criterion, prune=False).leaf_count > 5


def test_large_table_matches_reference():
    """The thresholds of a column exceed one chunk, and blocks are compacted several times."""
    dataset = generate_dataset(1, 600, (0, 3), missing=0.1, decimals=4, noise=0.3)
    assert fit_and_compare_with_reference(dataset).leaf_count > 5


def test_tree_matches_reference_with_32_bit_indices(monkeypatch):
    monkeypatch.setattr("floodfan.trees.c45.encoding._select_index_type", lambda count: np.uint32)
    assert fit_and_compare_with_reference(generate_dataset(2, 200, missing=0.1, noise=0.3)).leaf_count > 5


@pytest.mark.parametrize("row_count", [3000, 2**16, 2**16 + 1])
def test_entries_are_sorted_distinct_pairs_of_value_and_class(row_count):
    edge_values = [0.0, np.nan, -np.nan, 5e-324, -1.7e308, 1.7e308, 1, np.nextafter(1, 2)]
    rng = np.random.default_rng(0)
    table = np.column_stack([np.resize(edge_values, row_count), rng.normal(size=row_count), np.full(row_count, np.nan)])
    labels = rng.integers(3, size=row_count)
    entries, block = encode_dataset(Dataset.from_arrays(table, labels))
    for column, (values, row_entries) in enumerate(zip(np.nan_to_num(table.T, nan=np.inf), block.bins, strict=True)):
        assert block.bin_counts[column] == len(set(zip(values.tolist(), labels.tolist(), strict=True)))
        assert np.array_equal(values[row_entries.argsort()], np.sort(values))
        assert np.array_equal(row_entries >= entries.missing_starts[column], np.isinf(values))
        keys = entries.keys[entries.key_offsets[column] :][row_entries]
        assert np.array_equal(get_label(keys, entries.label_bits), labels)


@pytest.mark.parametrize(("minority_weight", "expected_leaf_count"), [(0.99, 1), (1.0, 1), (1.01, 2)])
def test_split_is_kept_once_minority_class_can_win_smallest_leaf(minority_weight, expected_leaf_count):
    weights = [minority_weight, 2 - minority_weight] + [5] * 4
    dataset = Dataset.from_arrays([[0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 0, 0], weights=weights)
    assert fit_and_compare_with_reference(dataset, prune=False).leaf_count == expected_leaf_count


@pytest.mark.parametrize(("known_count", "expected_leaf_count"), [(3, 1), (4, 2)])
def test_threshold_requires_minimum_count_of_known_rows(known_count, expected_leaf_count):
    table = np.c_[[0, 1, 0, 1][:known_count] + [np.nan] * 3]
    dataset = Dataset.from_arrays(table, np.arange(len(table)) % 2, weights=np.full(len(table), 3))
    assert fit_and_compare_with_reference(dataset, prune=False).leaf_count == expected_leaf_count


@settings(max_examples=200)
@given(threshold=st.floats(allow_nan=False, allow_infinity=False), values=st.lists(st.floats(), max_size=5))
def test_prediction_compares_values_as_floats(threshold, values):
    tree = C45Tree(
        column=np.array([0, -1, -1]),
        threshold=np.array([threshold, np.nan, np.nan]),
        branch_count=np.array([2, 0, 0]),
        branch_fraction=np.array([1, 0.75, 0.25]),
        class_weights=np.array([[3.0, 1], [3, 0], [0, 1]]),
    )
    values = np.array(
        [*values, threshold, -threshold, 0.0, -0.0, nextafter(threshold, inf), nextafter(threshold, -inf)]
    )
    expected = np.where(np.isnan(values), 0.25, values > threshold)
    assert np.array_equal(tree.predict_probabilities(values[:, None])[:, 1], expected)


def test_approximate_log2_matches_numpy():
    numbers = np.r_[np.geomspace(1e-7, 1e19, 999), np.linspace(0.7, 1.5, 999)]
    np.testing.assert_allclose(list(map(approximate_log2, numbers)), np.log2(numbers), rtol=3e-16, atol=2e-15)
    assert approximate_log2(1.0) == 0


@pytest.mark.parametrize("number", [0.0, -1e-17])
def test_approximate_log2_is_finite_for_non_positive_numbers(number):
    assert np.isfinite(approximate_log2(number))


def test_unlabelled_rows_affect_only_thresholds():
    dataset = generate_dataset(2, 150, decimals=3)
    fit_and_compare_with_reference(replace(dataset, labels=np.where(np.arange(150) % 3, dataset.labels, np.int32(-1))))


@pytest.mark.parametrize(("gap", "expected_leaf_count"), [(9e-6, 1), (11e-6, 2)])
def test_threshold_requires_minimum_gap_between_values(gap, expected_leaf_count):
    dataset = Dataset.from_arrays([[0], [gap]] * 9, [0, 1] * 9)
    assert fit_tree(dataset, C45Options()).leaf_count == expected_leaf_count


@pytest.mark.parametrize(("criterion", "sklearn_criterion"), [("gain", "entropy"), ("gini", "gini")])
def test_root_split_matches_scikit_learn(criterion, sklearn_criterion):
    for seed in range(5):
        dataset = generate_dataset(seed, 2000, (0, 0, 0), decimals=2, weighted=True)
        tree = fit_tree(dataset, C45Options(criterion=criterion, prune=False))
        stump = DecisionTreeClassifier(criterion=sklearn_criterion, max_depth=1)
        stump.fit(dataset.table, dataset.labels, dataset.weights)
        assert tree.column[0] == stump.tree_.feature[0]
        np.testing.assert_allclose(tree.class_proportions[1:3], stump.tree_.value[1:, 0])


def test_pessimistic_error_rates_match_textbook():
    # Quinlan (1993), chapter 4: leaves of 6, 9 and 1 rows with no errors.
    rates = [estimate_errors(row_count, 0, build_confidence(0.25)) / row_count for row_count in (6, 9, 1)]
    assert rates == pytest.approx([0.206, 0.143, 0.750], abs=5e-4)


@pytest.mark.parametrize("missing", [0, 0.1])
def test_tree_is_independent_of_thread_count(set_thread_count, missing):
    dataset = generate_dataset(3, 20_000, missing=missing, weighted=True, decimals=3)
    trees = []
    for thread_count in (1, 2, 5):
        set_thread_count(thread_count)
        trees.append(fit_tree(dataset, C45Options()).get_arrays())
    np.testing.assert_equal(trees[1:], trees[:1] * 2)


def test_paths_agree_with_leaf_weights():
    tree = fit_tree(generate_dataset(4, 3000, missing=0.1), C45Options())
    table = generate_dataset(5, 9000, missing=0.3).table
    leaf_weights = tree.average_over_leaves(table, np.eye(len(tree.column))[:, tree.leaves])
    np.testing.assert_allclose(leaf_weights.sum(axis=1), 1)
    np.testing.assert_allclose(leaf_weights @ tree.class_proportions[tree.leaves], tree.predict_probabilities(table))
    is_complete = ~np.isnan(table).any(axis=1)
    for paths in (tree.iter_paths(), map(simplify_conditions, tree.iter_paths())):
        assert np.array_equal(leaf_weights[is_complete].T, [match_rows(path, table[is_complete]) for path in paths])
    np.testing.assert_allclose(tree.predict_probabilities(np.full((1, 5), np.nan))[0], tree.class_proportions[0])


def test_max_leaves_gives_minimum_errors_for_resulting_size():
    dataset = generate_dataset(6, 1500, missing=0.05)
    full_tree = fit_tree(dataset, C45Options())

    def find_min_errors_by_leaf_count(node):
        errors_as_leaf = {1: full_tree.leaf_errors[node]}
        if not full_tree.branch_count[node]:
            return errors_as_leaf
        min_errors = {0: 0.0}
        for child in full_tree.first_child[node] + np.arange(full_tree.branch_count[node]):
            combinations = [
                (leaf_count + child_leaf_count, errors + child_errors)
                for child_leaf_count, child_errors in find_min_errors_by_leaf_count(child).items()
                for leaf_count, errors in min_errors.items()
            ]
            min_errors = dict(sorted(combinations, reverse=True))
        return min_errors | errors_as_leaf

    expected_errors = find_min_errors_by_leaf_count(0)
    for max_leaves in (1, 4, 10, 25, 60, full_tree.leaf_count):
        tree = fit_tree(dataset, C45Options(max_leaves=max_leaves))
        assert max_leaves // 2 <= tree.leaf_count <= max_leaves
        assert tree.leaf_errors[tree.leaves].sum() == pytest.approx(expected_errors[tree.leaf_count])
    assert tree.leaf_count == full_tree.leaf_count


def test_tree_round_trips_through_npz(tmp_path):
    dataset = generate_dataset(7, 500, missing=0.1)
    tree = fit_tree(dataset, C45Options())
    np.savez(tmp_path / "tree.npz", **tree.get_arrays())
    with np.load(tmp_path / "tree.npz") as arrays:
        loaded_tree = C45Tree(**arrays)
    assert np.array_equal(loaded_tree.predict_probabilities(dataset.table), tree.predict_probabilities(dataset.table))


def test_arrays_that_would_index_out_of_bounds_are_rejected():
    dataset = generate_dataset(7, 500, missing=0.1)
    tree = fit_tree(dataset, C45Options())
    with raises_input_error("trees.structure_invalid"):
        replace(tree, branch_count=tree.branch_count[::-1])
    with raises_input_error("trees.table_shape_invalid", count=5):
        tree.predict_probabilities(dataset.table[:, :2])


@pytest.mark.parametrize(
    ("arguments", "expected_code"),
    [
        ({"labels": [0.5, 1]}, "trees.labels_invalid"),
        ({"class_count": 1}, "trees.label_out_of_range"),
        ({"category_counts": [1]}, "trees.category_code_invalid"),
        ({"category_counts": [2, 2]}, "trees.category_counts_invalid"),
    ],
)
def test_dataset_rejects_invalid_codes(arguments, expected_code):
    with raises_input_error(expected_code):
        Dataset.from_arrays(**{"table": [[0], [1]], "labels": [0, 1]} | arguments)


def test_node_limit_is_enforced(monkeypatch):
    monkeypatch.setattr("floodfan.trees.c45.tree.MAX_NODE_COUNT", 50)
    with raises_input_error("trees.too_many_nodes", limit=50):
        fit_tree(generate_dataset(8, 3000), C45Options())


def test_fractional_row_limit_is_enforced(monkeypatch):
    monkeypatch.setattr("floodfan.trees.dataset.MAX_FRACTIONAL_ROW_COUNT", 1000)
    with raises_input_error("trees.too_many_fractional_rows", column="1", category_count=200):
        generate_dataset(8, 300, (0, 200), missing=0.1)
