"""Plain data from a jail: its encoding, and the check that it has the expected shape."""
