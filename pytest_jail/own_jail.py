"""In a jail: what its process knows of it."""

#: Where a jail sees the packages that the host lends to another interpreter.
LENT = "/.lent"
#: Whether this is that copy, which has no compiled part and may run on Python 3.10.
IS_LENT = __file__.startswith(f"{LENT}/")

#: The jail's folder if it has no namespaces, and whether the monitor enforces one of its limits.
folder, is_monitored = "", False
