"""Charts as plain data, their layout, and two renderers: SVG for pages, and matplotlib for `plot` and Word files."""
