"""The plan for jails without namespaces."""

import os
import shlex

from pytest_jail.errors import HostError
from pytest_jail.native import linux
from pytest_jail.native.steps import Program, Step, call
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups.base import Cgroups
from pytest_jail.sandbox.host import Identity
from pytest_jail.sandbox.host.helper import Helper
from pytest_jail.sandbox.monitor import folders
from pytest_jail.sandbox.mounts.view import barrier
from pytest_jail.sandbox.plan import NAME, SPARE_UID, Order, Plan
from pytest_jail.sandbox.processes.entry import Entry, Restraints
from pytest_jail.sandbox.restricted import calls, landlock, spare_uids
from pytest_jail.sandbox.restricted.access import Access, Right
from pytest_jail.sandbox.spec import Spec
from pytest_jail.values import User
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.network.gates import address_of

_NEED_NAMESPACES = ("rootfs", "python", "hostname", "user", "capabilities", "sysctl", "publish")


def beyond_reach(spec: Spec) -> str | None:
    """What the spec asks for that only namespaces can give."""
    settings = spec.settings
    moved = [it for it in settings.mounts or () if os.path.realpath(it.target) != os.path.realpath(it.source)]
    found = [
        *["an OCI bundle"] * bool(spec.layout),
        *(f"the setting {it}" for it in _NEED_NAMESPACES if getattr(settings, it)),
        *(f"mounting {it.source} at another path" for it in moved),
        *["a snapshot or layer"] * bool(spec.layers),
        *["seccomp='none'"] * (settings.seccomp == "none"),
    ]
    return found[0] if found else None


class RestrictedPlan(Plan):
    """``scratch`` is the directory for its jails' folders. Others can pass through it, but not list it."""

    def __init__(self, spec: Spec, identity: Identity, cgroups: Cgroups, scratch: str) -> None:
        super().__init__(spec, cgroups)
        settings = spec.settings
        self.folder = f"{scratch}/{NAME}"
        self.home = f"{self.folder}/home"
        self._access = access = Access(spec, scratch)
        self.has_landlock = settings.isolation == "landlock"
        closed = access.closed_to_others() or barrier(os.path.dirname(scratch))
        # A test must own its project and its fixtures' files, and what it writes to a mount is the caller's.
        needs_own_uid = spec.holds_pytest or access.writable or closed
        self.has_spare_uid = not self.has_landlock or (
            spare_uids.are_available(identity) and not needs_own_uid
        )
        if not self.has_landlock:
            self._check_modes(closed)
        elif identity.uid == 0 and not self.has_spare_uid:
            access.hide_roots_files()
        self.writable = access.writable
        self._own_folders = [f"{self.folder}/{it}" for it in folders.PARTS]
        shared, self._ruleset = self._ruleset_steps(scratch) if self.has_landlock else ([], [])
        self._listings = self._listing_times()
        named = [it for it in settings.connect or () if it.host and it.port and settings.network != "host"]
        lines = "".join(f"{address_of(it)}\t{it.host}\n" for it in named if address_of(it) != it.host)
        self.hosts = lines.encode() + host.read("/etc/hosts")[: 32 << 10] if lines else b""
        version = landlock.abi() if self.has_landlock else 0
        gaps = calls.Gaps(
            ownership=not self.has_spare_uid,
            signals=not self.has_spare_uid and version < landlock.GOVERNS_SIGNALS,
            truncation=self.has_landlock and version < landlock.GOVERNS_TRUNCATION,
            hosts=bool(self.hosts),
            unnoticed_refusals=spec.holds_pytest,
        )
        restraints = Restraints(
            (*calls.decided(gaps), *self.task_rules()),
            (*calls.denied(gaps),),
            self.has_landlock + bool(shared),
        )
        if self.has_spare_uid:
            spec = spec._replace(settings=settings._replace(user=User(SPARE_UID, SPARE_UID)))
        identity = identity._replace(rootless=identity.uid != 0)
        self.entry = Entry(
            spec, None, identity, cgroups, self._cgroup_fds, NAME, self.backstops(), [], restraints
        )
        self.helper = Helper()
        try:
            self.shared_rulesets = self.helper.run(
                Program([*self._helper_steps(), *shared]), self._cgroup_fds
            )
        except BaseException:
            self.helper.close()
            raise

    def _ruleset_steps(self, scratch: str) -> tuple[list[Step], list[Step]]:
        """For a ruleset that all its jails share, if that pays, and for each one's own. Both apply."""
        grants, outline = self._access.grants(), self._access.outline(scratch)
        if outline is None or len(grants) < 2 * len(outline):
            return [], landlock.ruleset_steps(grants, self._own_folders)
        return landlock.ruleset_steps(grants, [scratch]), landlock.ruleset_steps(outline, self._own_folders)

    def _check_modes(self, closed: str | None) -> None:
        how = 'isolation="user" keeps files from a jail by their modes alone'
        if closed:
            command = f"chmod o+{'rX' if closed in self._access.needed else 'x'} {shlex.quote(closed)}"
            raise HostError(f"{how}, and a spare uid cannot get past {closed}. Fix: `{command}`")
        if exposed := self._access.open_to_others():
            raise HostError(
                f"{how}, and any uid can read {', '.join(exposed[:3])}{', ...' * (len(exposed) > 3)}. "
                f"Fix: `chmod o-rwx {shlex.join(exposed)}`"
            )

    def _listing_times(self) -> list[int]:
        return [os.stat(it).st_mtime_ns for it in self._access.split]

    def is_current(self) -> bool:
        try:
            is_same = self._listing_times() == self._listings and super().is_current()
            return is_same and (self.has_landlock or not self._access.open_to_others())
        except OSError:
            return False

    def shows(self, path: str) -> bool:
        return self._access.right(os.path.realpath(path)) in (Right.READ, Right.WRITE)

    def _build_steps(self, limits: Limits) -> list[Step]:
        steps = [
            call(
                "mkdirat",
                linux.AT_FDCWD,
                self.folder,
                0o711 if self.has_spare_uid else 0o700,
                to="create a directory",
                on=self.folder,
            )
        ]
        steps += [
            call("mkdirat", linux.AT_FDCWD, it, 0o700, to="create a directory", on=it)
            for it in self._own_folders
        ]
        return [*steps, *self._give_back_pidfd(), *self._ruleset, *self.entry.denying]

    def close(self) -> None:
        unused: list[Order] = [*self._orders]
        super().close()
        for fd in self.shared_rulesets:
            os.close(fd)
        for order in unused:
            folders.remove(self.folder.replace(NAME, order.name))
