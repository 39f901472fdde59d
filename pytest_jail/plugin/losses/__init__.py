"""Where a jail could change a result in silence: by what it withholds, and by what it throws away.

probe.py and changed_records.py gather evidence in the jail. withheld.py and readers.py judge it outside.
"""
