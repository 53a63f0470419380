"""Presenting the results of a comparison as tables, plots and an HTML page."""
