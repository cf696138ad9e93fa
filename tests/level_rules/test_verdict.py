from dataclasses import replace

import numpy as np
import pytest
from assertions import list_codes

from floodfan.domain.basin_config import BasinConfig
from floodfan.reports.level_rules.colors import find_class_stages

from .message_lookup import get_parameters


def replace_highest_class_forecasts(rules, select_medians):
    """Return `rules` with the medians from `select_medians`, and probabilities that agree with them."""
    hindcast = rules.validation.hindcast
    medians = select_medians(hindcast)
    hindcast = hindcast.assign(q50=medians, p3=(medians >= 3.8).astype(float))
    return replace(rules, validation=replace(rules.validation, hindcast=hindcast))


def test_headline_counts_cases_of_highest_class(rules):
    cases = rules.validation.hindcast.dropna(subset="observed")
    is_reached = cases.observed >= 3.8
    counts = get_parameters([rules.verdict.headline], "level_rules.exceedance")
    assert counts["count"] == is_reached.sum()
    assert counts["hit_count"] == (cases.q50[is_reached] >= 3.8).sum()
    assert counts["false_alarm_count"] == (cases.q50[~is_reached] >= 3.8).sum()
    assert counts["persistence_hit_count"] == (cases.now[is_reached] >= 3.8).sum()
    assert counts["persistence_false_alarm_count"] == (cases.now[~is_reached] >= 3.8).sum()


def test_rules_that_miss_highest_class_do_not_beat_persistence(rules):
    verdict = replace_highest_class_forecasts(rules, lambda hindcast: np.minimum(hindcast.observed, 3.79)).verdict
    assert verdict.headline.code == "level_rules.headline_no_gain"
    assert "level_rules.weakness_highest_class" in list_codes(verdict.cautions)


def test_rules_that_hit_highest_class_beat_persistence(rules):
    verdict = replace_highest_class_forecasts(rules, lambda hindcast: hindcast.observed).verdict
    assert verdict.headline.code == "level_rules.headline_skilful"


@pytest.mark.parametrize(
    ("names", "levels_m", "expected"),
    [
        (("偏低", "正常", "警戒", "保证"), {}, [None, None, "yellow", "orange"]),
        (("未超警", "近警戒", "超警戒水位", "特大"), {}, [None, "blue", "yellow", "yellow"]),
        (("below warning", "normal", "Above warning", "record"), {}, [None, None, "yellow", "red"]),
        ((), {}, [None] * 4),
        ((), {"warning": 3.5, "guaranteed": 4.65}, [None, None, "yellow", "yellow"]),
    ],
)
def test_class_colors_follow_warning_stages(rules, names, levels_m, expected):
    predictor = replace(rules.predictor, config=replace(rules.config, class_names=names))
    record = replace(rules.record, config=BasinConfig(levels_m=levels_m))
    assert find_class_stages(replace(rules, predictor=predictor, record=record)) == expected
