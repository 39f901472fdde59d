"""The ``Jail`` class: commands and untrusted modules in a live jail, without a pytest run."""

from pytest_jail.library.jail import Jail

# isort: split
from pytest_jail.library.command import Command
from pytest_jail.library.results import Completed, Event, Stats

__all__ = ["Command", "Completed", "Event", "Jail", "Stats"]
