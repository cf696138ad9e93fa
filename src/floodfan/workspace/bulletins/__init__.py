"""Bulletins: their life cycle from draft to issue, documents, export and scores. See docs/reference/console.md."""
