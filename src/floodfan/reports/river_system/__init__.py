"""The summaries, figures and files of a river system."""
