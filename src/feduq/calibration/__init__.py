"""Calibration on held-out rows: the scaling of probabilities, conformal thresholds, a cap on errors, and distance."""
