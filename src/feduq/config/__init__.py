"""Settings: the one source of Python keywords, TOML keys, flags and their documentation."""
