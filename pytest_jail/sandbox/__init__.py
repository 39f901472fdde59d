"""Jails themselves. Nothing here imports pytest."""
