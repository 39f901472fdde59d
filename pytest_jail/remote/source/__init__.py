"""An untrusted module's source and doctests. A test may read them, and they never run outside the jail."""
