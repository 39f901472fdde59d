"""Judging untrusted modules with pytest, one submission or a class at a time."""
