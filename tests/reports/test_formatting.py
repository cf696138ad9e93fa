import math

import pytest

from floodfan.reports import formatting
from floodfan.utils.messages import Message


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0.123, "+12%"), (-0.2, "−20%"), (-0.001, "0%"), (0.001, "0%"), (math.nan, "–")]
)
def test_signed_percent_has_no_signed_zero(fraction, expected):
    assert formatting.format_signed_percent(fraction) == expected


def test_decimal_has_no_signed_zero():
    assert [formatting.format_decimal(value) for value in (-0.001, -0.01)] == ["0.00", "−0.01"]


@pytest.mark.parametrize(("spread", "expected"), [(0.05, "−1.235"), (30, "−1"), (0, "−1.2346")])
def test_decimals_resolve_a_tenth_of_the_spread(spread, expected):
    assert formatting.format_to_resolution(-1.23456, spread) == expected


def test_sentences_are_separated_by_a_space_only_in_english():
    joined = formatting.join_sentences(Message.from_text("A."), None, Message.from_text("B."))
    assert (joined.render("en"), joined.render("zh")) == ("A. B.", "A.B.")


def test_range_whose_ends_display_alike_is_one_value():
    assert str(formatting.describe_flow_range(456.7, 457.2)) == "457"


def test_long_list_is_truncated_with_a_count():
    expected = {"items": formatting.describe_list(["a", "b"], 2), "omitted_count": 3}
    assert formatting.describe_list(list("abcde"), 2).parameters == expected


@pytest.mark.parametrize(("value", "expected"), [("calibration", "率定期"), ("{0}", "{0}"), ("80mm/1d", "80mm/1d")])
def test_only_enumerated_values_are_translated(value, expected, chinese):
    assert formatting.translate_value(value) == expected


@pytest.mark.parametrize(
    ("flow_m3s", "expected"), [(0, "0"), (0.01234, "0.012"), (9.996, "10.0"), (456.7, "457"), (71234, "71,200")]
)
def test_flow_has_three_digits_and_no_exponent(flow_m3s, expected):
    assert str(Message("reports.flow", flow_m3s=flow_m3s)) == f"{expected} m³/s"
