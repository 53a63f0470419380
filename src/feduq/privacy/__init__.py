"""Differential privacy at the coordinator: accounting, and the budget that wraps the workers."""
