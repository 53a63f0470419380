"""The figures of results.json. Each metric sums over rows, so that test rows may be here or at their sites."""
