"""The cohort table, which describes the workers' rows before any training."""
