"""One file for each command, with the set-up and the fitting that they share."""
