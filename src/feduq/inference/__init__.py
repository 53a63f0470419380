"""A trained model: prediction, scores, saving and loading."""
