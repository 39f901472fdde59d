import itertools
import textwrap

import pytest

from pytest_jail import Jail


@pytest.fixture
def load():
    """Loads source text as a module in a jail of its own."""
    jails, numbers = [], itertools.count()

    def load(source, **settings):
        jails.append(Jail(**settings))
        return jails[-1].load(f"solution{next(numbers) or ''}", source=textwrap.dedent(source))

    yield load
    for jail in jails:
        jail.close()
