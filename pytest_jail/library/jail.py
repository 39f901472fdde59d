"""The public Jail."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, Any

from pytest_jail.errors import JailError, SettingError
from pytest_jail.sandbox import runtime  # noqa: F401  first, since it says what is wrong on other systems

# isort: split
from pytest_jail.deadline import Deadline
from pytest_jail.library.command import Command, open_files
from pytest_jail.library.job import Arguments, Job, Launch, Word, launch
from pytest_jail.library.live import LiveJail
from pytest_jail.library.results import CommandTimedOut, Completed, Event, Stats
from pytest_jail.library.streams import Redirection, Streams, capture_or_redirect, codec_for, joined
from pytest_jail.sandbox.mounts.view import private_paths
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import DEFINITIONS, parse_settings
from pytest_jail.values import existing_path, suggest
from pytest_jail.verdicts import Limits, Verdict

if TYPE_CHECKING:
    from pytest_jail.sandbox.layers.changes import Change, Difference, Mark
    from pytest_jail.sandbox.layers.snapshots import Snapshot

FilePath = str | os.PathLike[str]
#: The kernel reports throttling once a period, which is twice this.
_EVENT_POLL_SECONDS = 0.05


class Jail:
    """A jail to run commands and untrusted modules in. It starts at its first use, and any thread may use it.

    The keywords are the settings: ``memory``, ``cpus``, ``rootfs`` and so on. ``layers`` are files written by
    ``export``, oldest first, and ``cgroup`` is a delegated cgroup to create the jail under.
    """

    def __init__(
        self, *, layers: FilePath | Sequence[FilePath] = (), cgroup: FilePath | None = None, **settings: Any
    ) -> None:
        spec = Spec(
            parse_settings(settings),
            hidden=private_paths(os.getcwd()),
            adjustable=True,
            cgroup=None if cgroup is None else os.path.abspath(cgroup),
        )
        origin = None
        for layer in [layers] if isinstance(layers, str | os.PathLike) else layers:
            origin = _load_layer(layer, origin)
        self._begin(spec, origin)

    @classmethod
    def from_spec(cls, spec: Spec, origin: Snapshot | None = None) -> Jail:
        """For callers whose settings are already parsed."""
        jail = cls.__new__(cls)
        jail._begin(spec, origin)
        return jail

    def _begin(self, spec: Spec, origin: Snapshot | None) -> None:
        self._spec = spec
        #: The files that ``reset`` returns to, and those that the next jail starts with.
        self._origin = self._base = origin
        self._events: list[Event] = []
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._closed = False
        self._live: LiveJail | None = None

    def __enter__(self) -> Jail:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        live = getattr(self, "_live", None)
        if live and not live.is_in_use():
            live.jail.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else self._live.jail.name if self._live else "not started"
        return f"<Jail {state}>"

    def close(self) -> None:
        """Kill everything in the jail and throw away its files. Snapshots and branches live on."""
        if os.getpid() == self._owner:
            with self._lock:
                self._closed = True
                self._replace(None)
                self._origin = None

    def _replace(self, base: Snapshot | None) -> None:
        live, self._live, self._base = self._live, None, base
        if live:
            live.close()

    def _locked(self) -> threading.RLock:
        if os.getpid() != self._owner:
            raise JailError(
                "this Jail belongs to another process, which a fork or a jailed test cannot reach. "
                "Fix: mark the test nojail, or make the Jail in the process that uses it."
            )
        return self._lock

    def _check_open(self) -> None:
        if self._closed:
            raise JailError("the jail is closed")

    def _started(self) -> LiveJail:
        """Call it with the lock held."""
        self._check_open()
        if self._live is None:
            self._live = LiveJail(self._spec, self._base, self._events)
        return self._live

    def _start(self, what: Launch, streams: Streams) -> Job:
        with self._locked():
            return self._started().start(what, streams)

    # Commands

    def run(
        self,
        args: Arguments,
        *,
        input: Any = None,
        stdin: Redirection = None,
        stdout: Redirection = None,
        stderr: Redirection = None,
        capture_output: bool = True,
        shell: bool = False,
        cwd: Word | None = None,
        env: Mapping[Any, Any] | None = None,
        timeout: float | None = None,
        check: bool = False,
        text: bool | None = None,
        encoding: str | None = None,
        errors: str | None = None,
        universal_newlines: bool | None = None,
        umask: int = -1,
        bufsize: int = -1,
    ) -> Completed:
        """Run a command to its end, as ``subprocess.run`` does. Output that is not redirected is captured."""
        what = launch(args, shell, cwd, env, umask)
        codec = codec_for(text or universal_newlines, encoding, errors)
        if input is not None:
            if stdin is not None:
                raise ValueError("stdin and input arguments may not both be used.")
            if isinstance(input, str) != bool(codec):
                raise TypeError("input must be str with text=True, and bytes without it")
            input = codec.encode(input) if codec else memoryview(input).cast("B")
        streams = Streams()
        try:
            streams.feed(stdin, input)
            captured = capture_or_redirect(streams, 1, stdout), capture_or_redirect(streams, 2, stderr)
            job = self._start(what, streams)
        except BaseException:
            streams.close()
            raise
        in_time = job.run(timeout)
        out, err = (joined(chunks, codec) for chunks in captured)
        job.check()
        if not in_time:
            raise CommandTimedOut(args, timeout or 0, out, err)
        verdict = job.outcome.verdict
        failed = verdict.fatal or (verdict is Verdict.THROTTLED and self._spec.settings.on_throttle == "fail")
        done = Completed(args, job.process.wait(), out, err, job.outcome, failed)
        if check:
            done.check_returncode()
        return done

    def spawn(
        self,
        args: Arguments,
        *,
        stdin: Redirection = None,
        stdout: Redirection = None,
        stderr: Redirection = None,
        shell: bool = False,
        cwd: Word | None = None,
        env: Mapping[Any, Any] | None = None,
        text: bool | None = None,
        encoding: str | None = None,
        errors: str | None = None,
        universal_newlines: bool | None = None,
        umask: int = -1,
        bufsize: int = -1,
    ) -> Command:
        """Start a command, as ``subprocess.Popen`` does. Output that is not redirected is captured."""
        what = launch(args, shell, cwd, env, umask)
        codec = codec_for(text or universal_newlines, encoding, errors)
        with ExitStack() as undo:
            streams = Streams()
            undo.callback(streams.close)
            files = open_files(streams, (stdin, stdout, stderr), codec, bufsize, undo)
            job = self._start(what, streams)
            undo.pop_all()
        job.go_on_in_thread()
        return Command(args, job, files, self)

    def load(
        self,
        name: str,
        *,
        source: str | bytes | None = None,
        path: FilePath | None = None,
        stdin: str | bytes | IO[Any] | None = None,
    ) -> Any:
        """Import a module in the jail, and return a stand-in for it through which only data passes.

        ``stdin`` is its input: text, bytes, or a stream such as ``sys.stdin``. Limits that were not set get
        the stricter defaults for untrusted code.
        """
        from pytest_jail.remote.loading import load, untrusted_spec

        with self._locked():
            spec = untrusted_spec(self._spec, [name], private=())
            if self._live:
                if shown := set(spec.hidden) - set(self._spec.hidden):
                    raise JailError(
                        f"the running jail shows an installed {name} ({min(shown)}), which untrusted code "
                        "must not see. Fix: call load() before anything else, or reset() first."
                    )
                self._live.jail.update(spec.settings)
            self._spec = spec
            live = self._started()
            live.touched = True
            loaded = load(live.jail, name, source, path, stdin)
            live.modules.append(loaded)
        return loaded.module

    # The live jail

    @property
    def hostname(self) -> str:
        with self._locked():
            return self._started().jail.hostname

    @property
    def limits(self) -> Limits:
        """The limits in force, defaults included."""
        with self._locked():
            return self._started().jail.limits

    def pause(self) -> None:
        """Freeze every process. The clock of ``timeout`` stands still too."""
        with self._locked():
            self._started().pause()

    def resume(self) -> None:
        with self._locked():
            self._started().resume()

    def kill(self) -> None:
        """Kill every process, and wait until they are gone. The files stay, and new commands can start."""
        with self._locked():
            if self._live:
                self._live.kill()

    def update(self, **settings: Any) -> None:
        """Change settings. None restores a default. Once the jail has started, only limits can change."""
        given = parse_settings(settings)
        with self._locked():
            self._check_open()
            new = self._spec.settings._replace(**{name: getattr(given, name) for name in settings})
            if self._live:
                if new.fixed() != self._spec.settings.fixed():
                    fixed = ", ".join(name for name in settings if not DEFINITIONS[name].adjustable)
                    raise SettingError(f"{fixed} cannot change while a jail lives; fork() takes any setting")
                self._live.jail.update(new)
            self._spec = self._spec._replace(settings=new)

    def stats(self) -> Stats:
        with self._locked():
            return self._started().stats()

    def events(self) -> list[Event]:
        """Every limit that was reached so far, oldest first."""
        with self._locked():
            if self._live:
                self._live.note_counters()
            return list(self._events)

    def wait_for_event(self, kind: str, timeout: float | None = None) -> Event:
        """The first event of a kind, such as ``"oom"`` or ``"throttled"``. Raises TimeoutError."""
        if kind not in (kinds := [str(verdict) for verdict in Verdict if verdict is not Verdict.OK]):
            raise ValueError(f"{kind!r} is no kind of event; {suggest(kind, kinds)}")
        deadline = Deadline(timeout)
        while not (found := [event for event in self.events() if event.kind == kind]):
            self._check_open()
            if deadline.has_passed():
                raise TimeoutError(f"no {kind} event in {timeout:g} s")
            time.sleep(_EVENT_POLL_SECONDS)
        return found[0]

    # Files

    @contextmanager
    def _still(self) -> Iterator[LiveJail]:
        """The live jail, with nothing writing to its files."""
        with self._locked():
            live = self._started()
            with live.still():
                yield live

    def mark(self) -> Mark:
        """This moment, for ``changes`` and ``diff``. It lasts until ``reset`` or ``restore``."""
        from pytest_jail.sandbox.layers.changes import mark

        with self._still() as live:
            return mark(live.jail)

    def changes(self, since: Mark | None = None) -> list[Change]:
        """The paths that were added, modified or deleted, since a mark or else the jail's start."""
        from pytest_jail.sandbox.layers.changes import changes

        with self._still() as live:
            return changes(live.jail, since)

    def diff(self, since: Mark | None = None) -> list[Difference]:
        """``changes``, with sizes and, for text, content."""
        from pytest_jail.sandbox.layers.changes import diff

        with self._still() as live:
            return diff(live.jail, since)

    def export(self, path: FilePath) -> None:
        """Write all that differs from the root filesystem as an OCI layer: .tar, .tar.gz, .xz or .zst."""
        from pytest_jail.sandbox.layers.export import export_layer

        with self._still() as live:
            export_layer(live.jail, os.fspath(path))

    def snapshot(self) -> Snapshot:
        """The jail's files as they are now, for ``restore`` and ``fork``. Processes are not part of it."""
        with self._locked():
            self._check_open()
            return self._base if self._base and not self._live else self._started().take_snapshot()

    def restore(self, snapshot: Snapshot | FilePath) -> None:
        """Kill every process, and put the files back as a snapshot or an exported layer has them."""
        base = _as_snapshot(snapshot)
        with self._locked():
            self._check_open()
            self._replace(base)

    def reset(self) -> None:
        """Kill every process, and put the files back as they were when this Jail was made."""
        with self._locked():
            self._check_open()
            self._replace(self._origin)

    def fork(self, snapshot: Snapshot | FilePath | None = None, **settings: Any) -> Jail:
        """An independent jail that starts from a snapshot, or from the files as they are now."""
        if "rootfs" in settings:
            raise SettingError("a branch keeps its rootfs; export() a layer to lay it over another")
        parse_settings(settings)
        branch = type(self).from_spec(
            self._spec, self.snapshot() if snapshot is None else _as_snapshot(snapshot)
        )
        branch.update(**settings)
        return branch


def _as_snapshot(given: Snapshot | FilePath) -> Snapshot:
    from pytest_jail.sandbox.layers.snapshots import Snapshot

    return given if isinstance(given, Snapshot) else _load_layer(given, None)


def _load_layer(path: FilePath, base: Snapshot | None) -> Snapshot:
    from pytest_jail.sandbox.layers.snapshots import load_layer

    try:
        found = existing_path(path, os.getcwd())
    except ValueError as error:
        raise SettingError(f"cannot load a layer: {error}") from None
    return load_layer(found, base)
