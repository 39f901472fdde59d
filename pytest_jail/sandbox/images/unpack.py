"""Unpacking an image of any kind into a new directory."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from pytest_jail.errors import ImageError
from pytest_jail.sandbox.host.cleanup import remove_directory
from pytest_jail.sandbox.images import blaming, holds_image, safe_files, variables
from pytest_jail.sandbox.images.archive import Archive, Budget
from pytest_jail.sandbox.images.extraction import Tree
from pytest_jail.sandbox.images.manifests import Image, Layer, find_image, verify

#: What the top of a root holds, and a folder that only encloses one is not called.
_USUAL = {"bin", "etc", "lib", "opt", "sbin", "usr"}


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """A bar of bytes if stderr is a terminal. Call the result with how many are done."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    import threading

    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or it starts a thread, in a process that is going to fork

    Bar.set_lock(threading.RLock())
    with Bar(desc=label, total=total, unit="B", unit_scale=True, leave=False, miniters=1) as bar:
        yield lambda done: bar.update(done - bar.n)


@contextlib.contextmanager
def open_archive(path: str, label: str, budget: Budget, layer: Layer | None = None) -> Iterator[Archive]:
    with open(path, "rb") as file, progress(label, os.path.getsize(path)) as show:
        if layer and layer.digest:
            verify(file, layer.digest)
        yield Archive(file, budget, layer.diff_id if layer else None, lambda: show(file.tell()))


def unpack_image(image: Image, directory: str) -> None:
    budget = Budget()
    os.mkdir(directory, 0o700)
    with Tree(directory, budget) as tree:
        for number, layer in enumerate(image.layers, 1):
            with open_archive(layer.path, f"layer {number} of {len(image.layers)}", budget, layer) as archive:
                tree.apply(archive, tree.hide)
        tree.finish()
    if image.env:
        variables.store(directory, image.env)


def apply_changes(source: str, root: str) -> None:
    """Apply one layer to a root that nobody else can reach yet."""
    budget = Budget()
    with Tree(root, budget) as tree:
        tree.take_stock()
        with open_archive(source, "keeping the changes", budget) as archive:
            tree.apply(archive, tree.hide)
        tree.finish()


def unpack_changes(source: str, directory: str) -> list[str]:
    """Unpack one layer into an empty directory, and return the outermost paths that it hides below itself."""
    hidden: set[tuple[str, ...]] = set()

    def whiteout(path: str, opaque: bool) -> None:
        if not path:
            raise ImageError("it replaces the whole root, so use it as a rootfs")
        if safe_files.too_deep(path):
            raise ImageError(safe_files.describe_depth(path))
        budget.spend(4096 * (1 + path.count("/")))
        hidden.add(tuple(path.split("/")))

    with blaming(source):
        budget = Budget()
        with Tree(directory, budget) as tree:
            with open_archive(source, f"loading {os.path.basename(source)}", budget) as archive:
                tree.apply(archive, whiteout)
            tree.finish()
    outermost: list[str] = []
    for path in map("/".join, sorted(hidden)):
        if not (outermost and path.startswith(f"{outermost[-1]}/")):
            outermost.append(path)
    return outermost


def unpack(source: str, work: str, tag: str | None = None) -> str:
    """Unpack a file or an image's directory below the private directory ``work``, and return the root."""
    root = f"{work}/root"
    if os.path.isdir(source):
        if not holds_image(source):
            raise ImageError("it is a directory, but no OCI image layout")
        unpack_image(find_image(source, tag), root)
        return root

    # An archive may be compressed and has its manifest last, so only unpacking it tells what it is.
    outer = top = f"{work}/archive"
    budget = Budget()
    os.mkdir(outer, 0o700)
    with Tree(outer, budget) as tree:
        with open_archive(source, f"unpacking {os.path.basename(source)}", budget) as archive:
            tree.apply(archive)
        tree.finish()
    if not (names := os.listdir(outer)):
        raise ImageError("it is an empty archive")
    if len(names) == 1 and names[0] not in _USUAL and _is_enclosing(f"{outer}/{names[0]}"):
        top = f"{outer}/{names[0]}"
        os.chmod(top, 0o755)
    if holds_image(top):
        unpack_image(find_image(top, tag), root)
    elif tag is None:
        os.rename(top, root)
    else:
        raise ImageError(f"it is a plain tarball, so it has no tag {tag!r}")
    remove_directory(outer)
    return root


def _is_enclosing(path: str) -> bool:
    """As after ``tar -cf alpine.tar alpine``."""
    if os.path.islink(path) or not os.path.isdir(path):
        return False
    return holds_image(path) or len(_USUAL.intersection(os.listdir(path))) > 1
