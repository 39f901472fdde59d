"""Faster ways to fork a test, each used only where it gives the same result."""
