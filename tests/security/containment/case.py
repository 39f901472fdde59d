"""A containment case: one act, run once in a jail with default settings and once with the guard off."""

import errno
import os

import pytest

OUTSIDE = pytest.mark.nojail
DEFAULTS = pytest.mark.jail()
jail = pytest.mark.jail


def case(control=OUTSIDE, *, guarded=DEFAULTS, error=None, killed=None, harmed=None, root_only=False):
    """Turn ``act(host)``, which returns False if it did not get through, into a test of a guard.

    In the jail the act must fail with the errno ``error``, or be ``killed`` with that exception, or leave
    ``harmed(host)`` false when asked outside afterwards, or else return False. It must work under
    ``control``.
    """
    marks = guarded if isinstance(guarded, list) else [guarded]
    if killed:
        marks = [*marks, pytest.mark.xfail(raises=killed, strict=True)]
    steps = [pytest.param("guarded", marks=marks), pytest.param("control", marks=control)]
    if harmed:
        steps.insert(1, pytest.param("unharmed", marks=OUTSIDE))
        steps.append(pytest.param("harmed", marks=OUTSIDE))

    def decorate(act):
        @pytest.mark.parametrize("step", steps)
        def test(host, step):
            if step == "control":
                assert act(host) is not False
            elif step != "guarded":
                assert bool(harmed(host)) is (step == "harmed")
            elif error:
                with pytest.raises(OSError) as caught:
                    act(host)
                assert errno.errorcode[caught.value.errno] in error.split()
            elif harmed or killed:
                act(host)
            else:
                assert act(host) is False

        test.__name__ = act.__name__
        test.__test__ = not root_only or os.geteuid() == 0
        return test

    return decorate
