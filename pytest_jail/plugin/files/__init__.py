"""The files that a jailed test sees, shares with pytest, and leaves to be kept."""
