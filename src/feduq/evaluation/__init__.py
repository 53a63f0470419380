"""Judging predictions on test rows and unfamiliar input."""
