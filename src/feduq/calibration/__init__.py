"""Calibration on held-out rows: temperature scaling, conformal thresholds and the Mahalanobis distance."""
