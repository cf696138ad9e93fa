"""Forecasts out to other systems, and the model inside them."""
