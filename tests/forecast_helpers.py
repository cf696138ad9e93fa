"""Inputs and accessors that the tests of forecasts share. Times refer to the `table` fixture."""

from dataclasses import replace

import numpy as np
import pandas as pd
from assertions import list_messages

STEP = pd.Timedelta(hours=6)
ISSUE_TIME = pd.Timestamp("2004-09-01")  # in low flow, after the record of the `scheme` fixture


def find_steepest_rise(table):
    return np.sqrt(table.flow_m3s["2004":]).diff().idxmax()


def build_rain_table(*rain_mm, start=ISSUE_TIME + STEP):
    return pd.DataFrame({"time": pd.date_range(start, periods=len(rain_mm), freq=STEP), "rain_mm": rain_mm})


def get_verdict_parameters(result):
    """Return the parameters of every message in the verdict of `result`, nested or not, by code."""
    verdict = result.verdict
    lines = verdict.headline_message, *verdict.detail_messages, *verdict.caution_messages, *verdict.note_messages
    return {message.code: message.parameters for line in lines for message in list_messages(line)}


def build_rejection_mask(member_count, fraction):
    return np.arange(member_count) < round(fraction * member_count)


def doubt_latest_flow(forecast, fraction):
    """Return `forecast` as if `fraction` of its members, at most half, rejected its latest flow."""
    rejection_mask = build_rejection_mask(len(forecast.peak_m3s), fraction)
    return replace(forecast, assessment=forecast.assessment._replace(flow_rejection_mask=rejection_mask))
