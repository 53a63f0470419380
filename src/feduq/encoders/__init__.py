"""One encoder for each kind of input. It turns rows as they were read into a network's input."""
