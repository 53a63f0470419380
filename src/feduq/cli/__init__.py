"""The command line: its commands, their flags, and what they print."""
