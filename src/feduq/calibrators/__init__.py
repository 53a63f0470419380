"""The ways to calibrate a posterior from the workers' sums."""
