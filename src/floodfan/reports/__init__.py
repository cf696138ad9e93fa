"""Results as words, figures, pages and tables."""
