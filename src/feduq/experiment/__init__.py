"""From the user's arguments to predictors and comparisons."""
