import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from floodfan import C45Classifier

from .sample_tables import generate_dataset, generate_lake_table

# The weather table of Quinlan (1993), chapter 2.
WEATHER = pd.DataFrame(
    {
        "outlook": ["sunny"] * 5 + ["overcast"] * 4 + ["rain"] * 5,
        "temperature": [75, 80, 85, 72, 69, 72, 83, 64, 81, 71, 65, 75, 68, 70],
        "humidity": [70, 90, 85, 95, 70, 90, 78, 65, 75, 80, 70, 80, 80, 96],
        "windy": np.array([1, 1, 0, 0, 0, 1, 0, 1, 0, 1, 1, 0, 0, 0], bool),
    }
)
PLAY = np.array(["no", "yes"])[[1, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1]]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_classifier_passes_scikit_learn_checks():
    results = check_estimator(C45Classifier(), on_fail=None)
    assert len(results) > 50
    assert [result for result in results if result["status"] == "failed"] == []


def test_weather_tree_matches_textbook():
    model = C45Classifier().fit(WEATHER, PLAY)
    assert model.export_text().splitlines() == [
        "outlook = overcast: yes (4.0)",
        "outlook = rain",
        "|   windy = False: yes (3.0)",
        "|   windy = True: no (2.0)",
        "outlook = sunny",
        "|   humidity <= 75: yes (2.0)",
        "|   humidity > 75: no (3.0)",
    ]
    assert model.get_n_leaves() == 5
    assert model.get_depth() == 2


def test_categorical_column_keeps_its_categories_but_classes_are_sorted():
    table = WEATHER.assign(outlook=pd.Categorical(WEATHER.outlook, ["sunny", "snow", "rain", "overcast"]))
    model = C45Classifier().fit(table, pd.Categorical(PLAY, ["yes", "no"]))
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.export_text().splitlines()[3:5] == ["outlook = snow: yes (0.0)", "outlook = rain"]
    np.testing.assert_allclose(model.predict_proba(WEATHER.assign(outlook="snow")), [[5 / 14, 9 / 14]] * 14)


@pytest.mark.parametrize("outlook", ["hail", None, np.nan])
def test_unseen_category_is_treated_as_missing(outlook):
    row = WEATHER[1:2].assign(outlook=outlook)  # humid and windy, so "yes" only if overcast
    np.testing.assert_allclose(C45Classifier().fit(WEATHER, PLAY).predict_proba(row), [[10 / 14, 4 / 14]])


def test_tree_is_independent_of_dtypes_and_uninformative_columns():
    table, classes = generate_lake_table(1, 400)
    expected_text = C45Classifier().fit(table, classes).export_text()
    assert "水位 <= " in expected_text
    assert "season = 夏" in expected_text
    for variant in (table.convert_dtypes(), table.astype(object), table.assign(empty=np.nan, blank=None, constant="a")):
        assert C45Classifier().fit(variant, classes).export_text() == expected_text


@pytest.mark.parametrize("dtypes", [(float, float), ("Float64", "Int64"), (np.float32, "UInt8")])
def test_numeric_dataframe_is_equivalent_to_array(dtypes):
    dataset = generate_dataset(1, 300, (0, 9), missing=0.1, decimals=0)
    table = pd.DataFrame(dataset.table).astype(dict(enumerate(dtypes)))
    expected = C45Classifier().fit(dataset.table, dataset.labels).predict_proba(dataset.table)
    assert np.array_equal(C45Classifier().fit(table, dataset.labels).predict_proba(table), expected)


def test_column_names_need_not_be_strings():
    table = WEATHER.rename(columns={"humidity": 850})
    model = C45Classifier().fit(table, PLAY)
    assert "850 <= 75" in model.export_text()
    assert model.score(table, PLAY) == 1


def test_rows_with_zero_weight_or_no_class_are_ignored():
    expected_text = C45Classifier().fit(WEATHER, PLAY).export_text()
    doubled = pd.concat([WEATHER, WEATHER])
    assert C45Classifier().fit(doubled, [*PLAY, *PLAY[::-1]], [1] * 14 + [0] * 14).export_text() == expected_text
    for missing_class in (None, np.nan):
        assert C45Classifier().fit(doubled, [*PLAY, *[missing_class] * 14]).export_text() == expected_text


def test_normalized_weights_cause_warning():
    with pytest.warns(UserWarning, match="sample_weight"):
        model = C45Classifier().fit(WEATHER, PLAY, np.full(14, 1 / 14))
    assert model.get_n_leaves() == 1


def test_single_class_gives_one_leaf_and_only_default_rule():
    model = C45Classifier().fit(WEATHER, ["yes"] * 14)
    assert model.export_text() == ": yes (14.0)"
    assert model.get_depth() == 0
    assert str(model.extract_rules(WEATHER, ["yes"] * 14)) == "otherwise yes (14.0)"


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_parameters"),
    [
        ({"X": WEATHER.assign(humidity=np.inf)}, "trees.value_infinite", {"column": "humidity"}),
        ({"X": WEATHER.assign(day=pd.Timestamp("2020"))}, "trees.column_type_unsupported", {"column": "day"}),
        ({"X": WEATHER.assign(humidity=[70, "n/a"] * 7)}, "trees.column_type_unsupported", {"column": "humidity"}),
        ({"X": WEATHER[["windy", "windy"]]}, "trees.column_duplicated", {"column": "windy"}),
        ({"X": WEATHER[[]]}, "trees.table_shape_invalid", {"count": 1}),
        ({"X": WEATHER.to_numpy()}, "trees.array_not_numeric", {}),
        ({"y": PLAY[1:]}, "trees.row_counts_differ", {"row_count": 14, "label_count": 13}),
        ({"y": [None] * 14}, "trees.no_training_rows", {}),
        ({"sample_weight": [-1] + [1] * 13}, "trees.weight_out_of_range", {}),
        ({"sample_weight": [0] * 14}, "trees.no_training_rows", {}),
    ],
)
def test_fit_rejects_invalid_data(arguments, expected_code, expected_parameters):
    with raises_input_error(expected_code, **expected_parameters):
        C45Classifier().fit(**{"X": WEATHER, "y": PLAY} | arguments)


@pytest.mark.parametrize(
    ("name", "value", "expected_code"),
    [
        ("criterion", "entropy", "trees.criterion_invalid"),
        ("min_weight", 0, "trees.min_weight_invalid"),
        ("confidence", 25, "trees.confidence_invalid"),
        ("prune", "no", "trees.boolean_required"),
        ("max_leaves", 2.5, "trees.integer_required"),
    ],
)
def test_fit_rejects_invalid_option(name, value, expected_code):
    with raises_input_error(expected_code, value=repr(value)) as raised:
        C45Classifier(**{name: value}).fit(WEATHER, PLAY)
    assert name in str(raised.value)


@pytest.mark.parametrize(
    ("table", "expected_code"),
    [
        (WEATHER.iloc[:, ::-1], "trees.columns_differ"),
        (WEATHER.assign(humidity="high"), "trees.column_not_numeric"),
        (WEATHER.assign(humidity=-np.inf), "trees.value_infinite"),
    ],
)
def test_predict_rejects_invalid_data(table, expected_code):
    model = C45Classifier().fit(WEATHER, PLAY)
    with raises_input_error(expected_code):
        model.predict(table)


def test_tree_may_be_deeper_than_recursion_limit():
    # Each split can separate only one of the blocks of alternating class.
    table = np.repeat(np.arange(sys.getrecursionlimit() + 100.0), 30)[:, None]
    classes = table[:, 0] % 2
    model = pickle.loads(pickle.dumps(C45Classifier().fit(table, classes)))
    assert model.get_depth() == len(table) / 30 - 1 > sys.getrecursionlimit()
    assert np.array_equal(model.predict(table), classes)
    np.testing.assert_allclose(model.predict_proba([[np.nan]]), [[0.5, 0.5]])
    assert model.export_text().count(":") == model.get_n_leaves()
    assert np.mean(model.extract_rules(table, classes).predict(table) == classes) > 0.99
    assert C45Classifier(max_leaves=9).fit(table, classes).get_n_leaves() <= 9


def test_probability_columns_match_scorers_for_categorical_class():
    level = np.random.default_rng(1).random((300, 1))
    classes = pd.cut(level[:, 0], [0, 0.5, 0.8, 1], labels=["normal", "high", "alert"])
    assert cross_val_score(C45Classifier(), level, pd.Series(classes), scoring="roc_auc_ovr").min() > 0.95


def test_only_classifier_imports_scikit_learn():
    code = "import sys, floodfan.api, floodfan.level_rules.pipeline; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "sklearn" not in modules
