"""The names that a hostile part may give to a library, which would look up or parse any."""

import re

DTYPE = re.compile(r"[<>|][biufcSUMm]\d+(\[\w+\])?")
ZONE = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}")
