"""Networks: the built-in ones, their weights as rows, and running them."""
