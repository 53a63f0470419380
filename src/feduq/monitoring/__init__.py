"""Comparing new rows with those that a model knows, and reporting their drift."""
