"""A duty workspace: its stations, their current forecasts, and forecasters' actions. See docs/reference/console.md."""
