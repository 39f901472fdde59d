"""Rules and plumbing for trees of files that came from an image or a jail."""

import errno
import os
import stat
from typing import NamedTuple

#: Deeper or longer paths are refused, so that recursion, descriptors and memory stay bounded.
DEEPEST = 256
LONGEST = 3800
#: In a layer's tar archive, an empty file with this before its name deletes the file of that name.
WHITEOUT_PREFIX = ".wh."
OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
CREATE_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC


def too_deep(path: str) -> bool:
    return path.strip("/").count("/") >= DEEPEST or len(os.fsencode(path)) > LONGEST


def describe_depth(path: str) -> str:
    return f"{path[:60]!r}... is more than {DEEPEST} levels deep or {LONGEST} bytes long"


def harmless_mode(mode: int) -> int:
    """The permission bits of a full mode, less any that would let a program run as its owner."""
    return stat.S_IMODE(mode) & (0o3777 if stat.S_ISDIR(mode) else 0o1777)


def is_user_attribute(name: str) -> bool:
    """Only these extended attributes travel. Others grant privileges or steer overlayfs."""
    return name.startswith("user.") and not name.startswith("user.overlay.")


class Attributes(NamedTuple):
    #: With the file's type.
    mode: int
    #: None leaves the file to the caller.
    owner: tuple[int, int] | None
    mtime_ns: int
    extended: tuple[tuple[str, bytes], ...] = ()

    def apply(self, fd: int) -> None:
        """Give an open file or directory these attributes, as far as the caller and the filesystem can."""
        for name, value in self.extended:
            try:
                os.setxattr(fd, name, value)
            except OSError as error:
                if error.errno != errno.ENOTSUP:
                    raise
        if self.owner:
            self._chown(fd)
        os.chmod(fd, harmless_mode(self.mode))
        os.utime(fd, ns=(self.mtime_ns, self.mtime_ns))

    def apply_by_name(self, path: str, directory: int) -> None:
        """The same for a symlink or FIFO that the caller has just made, neither of which can be opened."""
        if self.owner:
            self._chown(path, directory)
        if not stat.S_ISLNK(self.mode):
            os.chmod(path, harmless_mode(self.mode), dir_fd=directory)
        os.utime(path, ns=(self.mtime_ns, self.mtime_ns), dir_fd=directory, follow_symlinks=False)

    def _chown(self, file: int | str, directory: int | None = None) -> None:
        assert self.owner
        try:
            os.chown(file, *self.owner, dir_fd=directory, follow_symlinks=directory is None)
        except OSError as error:
            # Root in a user namespace has only the ids that are mapped there.
            if error.errno != errno.EINVAL:
                raise


PLAIN_DIRECTORY = Attributes(stat.S_IFDIR | 0o755, None, 0)


def list_directory(directory: int, path: str = ".") -> list[str]:
    """This opens the directory anew: the descriptor may be O_PATH, or be shared with another thread."""
    fd = os.open(path, OPEN_DIRECTORY, dir_fd=directory)
    try:
        return os.listdir(fd)
    finally:
        os.close(fd)


def finish_directory(directory: int, path: str, attributes: Attributes) -> None:
    fd = os.open(path, OPEN_DIRECTORY, dir_fd=directory)
    try:
        attributes.apply(fd)
    finally:
        os.close(fd)


def make_directories(directory: int, path: str, made: set[str], mode: int) -> None:
    """Make a path's directories, where ``made`` holds those that exist and nothing else is in the way."""
    if path and path not in made:
        make_directories(directory, path.rpartition("/")[0], made, mode)
        os.mkdir(path, mode, dir_fd=directory)
        made.add(path)


def write_at(fd: int, data: bytes, offset: int) -> None:
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)
