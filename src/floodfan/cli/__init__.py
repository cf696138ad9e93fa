"""Thin commands over the public names, with progress bars."""
