"""The HTTP API and the browser console of a workspace. See docs/reference/http.md."""
