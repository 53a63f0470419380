"""What turns scores into decisions: temperature, conformal sets and the distance score."""
