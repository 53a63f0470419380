"""The schema: how all workers encode their inputs and targets."""
