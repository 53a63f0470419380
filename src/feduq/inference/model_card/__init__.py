"""The model card: the README.md that describes a saved model to the people who sign for it."""
