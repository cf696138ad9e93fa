"""The routes of each area. A module has `api`, for JSON under /api, and `pages`, which only read."""
