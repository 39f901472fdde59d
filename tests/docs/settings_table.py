"""Rewrites the table in docs/settings.md from the settings' definitions."""

import re
from pathlib import Path

from pytest_jail.sandbox.environment import HARMLESS
from pytest_jail.settings import DEFINITIONS

PAGE = Path(__file__).parents[2] / "docs/settings.md"


def current_page():
    rows = [("Setting", "Value", "Meaning", "Default"), ("---",) * 4]
    for name, it in DEFINITIONS.items():
        notes = " (repeatable)" * it.many + " (pytest only)" * it.pytest_only
        notes += " (`Jail` and `run` only)" * it.commands_only
        rows.append((f"`{name}`", f"`{it.metavar or 'true|false'}`", it.help + notes, it.default))
    table = "".join("| " + " | ".join(re.sub(r"([|*])", r"\\\1", it) for it in row) + " |\n" for row in rows)
    page = re.sub(r"\| Setting \|.*?\n(?=\n)", lambda _: table, PAGE.read_text(), count=1, flags=re.S)
    harmless = ", ".join(f"`{name}`" for name in HARMLESS)
    return re.sub(r"(?<=The harmless set: ).*", lambda _: harmless + ".", page)


if __name__ == "__main__":
    PAGE.write_text(current_page())
