"""One job from start to end: reading the data, resolving the settings, training, calibrating and evaluating."""
