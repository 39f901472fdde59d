"""All that is known about other plugins and libraries: the table in known.py, and its adapters."""
