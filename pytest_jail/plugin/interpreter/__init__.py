"""The ``python`` setting, outside the jail: finding that interpreter, and lending it what it lacks.

    survey.py     runs in it and describes it
    finding.py    starts that, and says what the jail needs for it
    lending.py    copies pure Python into the cache, and has warming.py compile it there
    host_side.py  keeps the project's conftest files and options away from the host's pytest

The worker's supervisor then starts worker/lent_start.py in place of a fork.
"""
