"""Untrusted modules: their code runs in a jail, the caller stays outside, and only data crosses.

    outside                                    inside
    proxies/ -> session -> connection  <---->  serving/ -> the module
                   |                              |
                   `----------- codec/ -----------'

lent/ has what stays with the caller, in_step/ what both sides must see alike, and source/ the module's text.

Each message is answered by exactly one, so the two sides take turns. Whatever the inside sends is
hostile: the code there can rewrite the server.
"""


def require_plain[T](value: T) -> T:
    """A module's answer as plain data, with subclasses of plain types replaced by those types.

    A generator, ``map`` or ``re.Match`` in it can be iterated or tested for truth, and equals nothing.
    Raises Misbehaved if it holds any other object of the module's.
    """
    from pytest_jail.remote.proxies.mute import as_plain

    plain: T = as_plain(value)
    return plain
