"""A containment case: one act, run once in a jail with default settings and once with the guard off."""

import contextlib
import errno
import os

import pytest
from canaries import ISOLATION
from expectations import GETS_THROUGH

OUTSIDE = pytest.mark.nojail
DEFAULTS = pytest.mark.jail()
jail = pytest.mark.jail
HAS_NAMESPACES = ISOLATION == "namespaces"


def _available(control):
    """Only a jail with namespaces can be given a capability, or go without its filter."""
    asked = getattr(control, "kwargs", {})
    return jail(**asked, isolation="namespaces") if {"capabilities", "seccomp"} & {*asked} else control


def case(control=OUTSIDE, *, guarded=DEFAULTS, error=None, killed=None, harmed=None, root_only=False):
    """Turn ``act(host)``, which returns False if it did not get through, into a test of a guard.

    In the jail the act must fail with the errno ``error``, or be ``killed`` with that exception, or leave
    ``harmed(host)`` false when asked outside afterwards, or else return False. It must work under
    ``control``. Without namespaces it may be refused instead, or be known to get through.
    """
    control = _available(control)
    if error and not HAS_NAMESPACES:
        error += " EACCES EPERM"
    marks = guarded if isinstance(guarded, list) else [guarded]
    if killed:
        marks = [*marks, pytest.mark.xfail(raises=killed, strict=True)]
    steps = [pytest.param("guarded", marks=marks), pytest.param("control", marks=control)]
    if harmed:
        steps.insert(1, pytest.param("unharmed", marks=OUTSIDE))
        steps.append(pytest.param("harmed", marks=OUTSIDE))

    def decorate(act):
        @pytest.mark.parametrize("step", steps)
        def test(host, step, request):
            is_open = request.node.originalname in GETS_THROUGH
            if step == "control" or (is_open and step == "guarded"):
                assert act(host) is not False
            elif step != "guarded":
                assert bool(harmed(host)) is (step == "harmed" or is_open)
            elif error:
                with pytest.raises(OSError) as caught:
                    act(host)
                assert errno.errorcode[caught.value.errno] in error.split()
            elif harmed or killed:
                with contextlib.suppress(*[PermissionError] * (not HAS_NAMESPACES)):
                    act(host)
            else:
                with contextlib.suppress(*[PermissionError] * (not HAS_NAMESPACES)):
                    assert act(host) is False

        test.__name__ = act.__name__
        test.__test__ = not root_only or os.geteuid() == 0
        return test

    return decorate
