"""Federated preprocessing: finding the classes, columns and scaling that all workers share."""
