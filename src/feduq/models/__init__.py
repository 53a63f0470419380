"""Neural networks: the built-in architectures, their weights as rows of a matrix, and running many at once."""
