"""Interpreters that wait to be forked into jails, and making that cheap."""
