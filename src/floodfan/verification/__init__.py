"""Scores, as pure functions of forecasts and observations."""
