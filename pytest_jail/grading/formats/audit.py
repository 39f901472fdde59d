"""audit.txt, for the teacher: the marks that were lost to the jail's own rules, and what was guessed."""

from collections.abc import Mapping

from pytest_jail.grading.sheets import VERSION, Sheet, total
from pytest_jail.text import printable

NOTHING = "No mark was lost to the jail's own rules, and no file was guessed."


def has_losses(sheet: Sheet) -> bool:
    return any(it.rulings for it in sheet.answers)


def entries(sheet: Sheet) -> list[str]:
    """Tests that lost their points for the same reason share an entry."""
    lost: dict[tuple[str, ...], list[tuple[str, float]]] = {}
    for answer in sheet.answers:
        if answer.rulings and not answer.passed:
            points = answer.question.points - answer.score
            lost.setdefault(answer.rulings, []).append((answer.question.nodeid, points))
    found = [f"Not graded: {sheet.trouble}"] if sheet.trouble else []
    for rulings, tests in lost.items():
        points, names = total([it for _, it in tests]), ", ".join(name for name, _ in tests)
        found.append(
            f"{points:g} {'point' if points == 1 else 'points'} lost on {names}: {'; '.join(rulings)}"
        )
    # Each stays on one line, so that a submission's text cannot pass for another entry.
    return [printable(it).replace("\n", " ") for it in (*sheet.remarks, *found)]


def render(sheets: Mapping[str, Sheet]) -> str:
    parts = []
    for name, sheet in sheets.items():
        if found := entries(sheet):
            path = printable(f" ({sheet.path})" if sheet.path else "").replace("\n", "\\n")
            parts.append(name + path + "".join(f"\n    {it}" for it in found))
    title = f"Audit, version {VERSION}. For the teacher alone: it names hidden tests."
    return "\n\n".join([title, *(parts or [NOTHING])]) + "\n"
