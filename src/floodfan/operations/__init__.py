"""Forecast cycles and their archive, and many basins at once."""
