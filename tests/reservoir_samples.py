"""Synthetic reservoirs and floods."""

import numpy as np

from floodfan.domain.reservoir import ReservoirConfig
from floodfan.utils.validation import validate_model

LEVELS_M = np.linspace(100, 112, 25)


def build_curve(surface_m2=2e6, *, has_capacity=True):
    """Return the settings of a curve whose outlets pass 60 (level − 102)^1.5."""
    curve = {"level_m": LEVELS_M, "storage_m3": surface_m2 * (LEVELS_M - 100) * (1 + 0.04 * (LEVELS_M - 100))}
    if has_capacity:
        curve["max_release_m3s"] = 60 * (LEVELS_M - 102).clip(0) ** 1.5
    return {name: values.tolist() for name, values in curve.items()}


def build_reservoir(surface_m2=2e6, *, has_capacity=True, **settings):
    curve = build_curve(surface_m2, has_capacity=has_capacity)
    return validate_model(ReservoirConfig, {"name": "Synthetic", "curve": curve} | settings, "reservoir.toml")


def build_flood_m3s(hours, peak_m3s=900, peak_h=20):
    return 20 + peak_m3s * (hours / peak_h * np.exp(1 - hours / peak_h)) ** 4
