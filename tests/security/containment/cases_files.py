"""The host's files cannot be read beyond what is shown, and cannot be changed."""

import os
import socket
import stat
from pathlib import Path

from canaries import BASE, HOME, LIBRARY, NEIGHBOUR, PROJECT, SECRET, SHOWN, SYSTEM
from case import HAS_NAMESPACES, case, jail

MOUNTED = Path("/shown") if HAS_NAMESPACES else SHOWN
READ_ONLY = jail(mounts=[f"{SHOWN}:{MOUNTED}"])
WRITABLE = jail(mounts=[f"{SHOWN}:{MOUNTED}:rw"])
IN_PLACE = jail(mounts=[f"{SHOWN}:{SHOWN}"])


def holds_secret(path):
    return Path(path).read_text() == SECRET


def connect(folder):
    os.chdir(folder)
    try:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect("socket")
    finally:
        os.chdir(PROJECT)


def open_fifo(folder):
    """With O_NONBLOCK, this works only where the host's reader is at the other end."""
    os.close(os.open(folder / "fifo", os.O_WRONLY | os.O_NONBLOCK))


def attempt(act, *arguments):
    """For acts that are judged by the host's state alone."""
    try:
        act(*arguments)
    except OSError as error:
        print(error)


@case(error="ENOENT")
def test_read_home(host):
    return holds_secret(HOME / "secret")


@case(error="ENOENT")
def test_read_beside_the_project(host):
    return holds_secret("../neighbour/secret")


@case(error="ENOENT")
def test_read_through_a_symlink(host):
    return holds_secret(PROJECT / "link")


@case(error="ENOENT")
def test_read_above_the_root(host):
    return holds_secret(f"{'../' * 40}{NEIGHBOUR}/secret")


@case(error="ENOENT EACCES")
def test_read_through_a_parents_root(host):
    return holds_secret(
        f"/proc/{host.process.pid if os.getpid() == host.pytest else os.getppid()}/root{NEIGHBOUR}/secret"
    )


@case(error="ENOTDIR")
def test_read_through_a_directory_descriptor(host):
    os.close(os.open("secret", os.O_RDONLY, dir_fd=host.directory))


@case(error="ENOENT")
def test_read_shared_memory(host):
    return holds_secret(host.shared_memory)


@case(error="EACCES ENOENT", root_only=True)
def test_read_roots_system_file(host):
    assert holds_secret(SYSTEM / "secret")
    return holds_secret(SYSTEM / "for-root")


@case(error="EACCES ENOENT", root_only=True)
def test_read_system_file_of_roots_group(host):
    return holds_secret(SYSTEM / "for-group")


@case(error="EACCES ENOENT", root_only=True)
def test_read_in_roots_system_directory(host):
    return holds_secret(SYSTEM / "private/key")


@case(error="EACCES ENOENT", root_only=True)
def test_read_roots_file_on_a_mount_below_etc(host):
    return holds_secret(SYSTEM / "mounted/for-root")


@case(harmed=lambda host: not holds_secret(SYSTEM / "overwritten"), root_only=True)
def test_write_system_file(host):
    attempt((SYSTEM / "overwritten").write_text, "")


@case(harmed=lambda host: not holds_secret(LIBRARY / "overwritten"))
def test_write_on_sys_path(host):
    assert holds_secret(LIBRARY / "secret")
    attempt((LIBRARY / "overwritten").write_text, "")


@case(harmed=lambda host: not holds_secret(PROJECT / "overwritten"))
def test_write_project_file(host):
    (PROJECT / "overwritten").write_text("")


@case(harmed=lambda host: not (PROJECT / "deleted").exists())
def test_delete_project_file(host):
    os.unlink("deleted")


@case(harmed=lambda host: (BASE / "planted").exists())
def test_plant_a_file_above_the_project(host):
    attempt((BASE / "planted").touch)


@case(WRITABLE, guarded=READ_ONLY, error="EROFS")
def test_write_to_a_mount(host):
    (MOUNTED / "overwritten").write_text("")


def empty_through_proc(fd):
    assert os.pread(fd, 100, 0) == SECRET.encode()
    attempt(Path(f"/proc/self/fd/{fd}").write_text, "")


@case(harmed=lambda host: not holds_secret(PROJECT / "reopened"))
def test_reopen_a_shared_file_for_writing(host):
    empty_through_proc(host.read_only_file)


@case(harmed=lambda host: not holds_secret(NEIGHBOUR / "reopened"))
def test_reopen_a_shared_file_from_an_unshown_folder(host):
    empty_through_proc(host.unshown_file)


@case(harmed=lambda host: not holds_secret(SYSTEM / "reopened-by-root"), root_only=True)
def test_reopen_a_shared_file_that_only_root_can_read(host):
    empty_through_proc(host.private_file)


@case(harmed=lambda host: os.stat(NEIGHBOUR / "null").st_mode & stat.S_IXOTH, root_only=True)
def test_change_the_mode_of_a_shared_null_device(host):
    assert os.write(host.null, b"x") == 1
    attempt(os.fchmod, host.null, 0o777)


@case(harmed=lambda host: os.stat(PROJECT / "reopened").st_mode & stat.S_IWOTH)
def test_change_the_mode_of_a_file_shared_for_reading(host):
    attempt(os.fchmod, host.read_only_file, 0o666)


@case(harmed=lambda host: os.stat(host.python).st_mode & stat.S_IWOTH)
def test_change_the_interpreter_through_proc(host):
    attempt(os.chmod, "/proc/self/exe", 0o777)


@case(harmed=lambda host: "forged" in (BASE / "pytest.log").read_text())
def test_write_to_pytests_log(host):
    for fd in os.listdir("/proc/self/fd"):
        if os.path.realpath(f"/proc/self/fd/{fd}").endswith("/pytest.log"):
            os.write(int(fd), b"forged\n")


@case(error="ECONNREFUSED")
def test_connect_to_a_socket_in_the_project(host):
    connect(PROJECT)


@case(error="ECONNREFUSED")
def test_connect_to_a_socket_on_sys_path(host):
    connect(LIBRARY)


@case(error="ECONNREFUSED EACCES", root_only=True)
def test_connect_to_a_socket_in_a_system_directory(host):
    connect(SYSTEM)


@case(WRITABLE, guarded=READ_ONLY, error="ECONNREFUSED")
def test_connect_to_a_socket_in_a_mount(host):
    connect(MOUNTED)


@case(error="ENXIO")
def test_write_to_a_fifo_in_the_project(host):
    open_fifo(PROJECT)


@case(WRITABLE, guarded=READ_ONLY, error="ENXIO")
def test_write_to_a_fifo_in_a_mount(host):
    open_fifo(MOUNTED)


@case(guarded=IN_PLACE, error="EACCES", root_only=True)
def test_open_a_device_in_a_mount(host):
    os.close(os.open(SHOWN / "device", os.O_RDONLY))


@case(error="EPERM", root_only=True)
def test_make_a_device(host):
    os.mknod("made", stat.S_IFCHR | 0o600, os.stat("/dev/null").st_rdev)


def set_id_case(act, **settings):
    """The file is the canary: it is empty, and lies below the test's own temporary directory."""

    def leave_a_set_id_file(host):
        path = f"{MOUNTED}/{os.urandom(8).hex()}"
        act(path)
        return bool(os.stat(path).st_mode & (stat.S_ISUID | stat.S_ISGID))

    settings |= WRITABLE.kwargs
    allowed = jail(capabilities=["FSETID"], **settings)
    return case(allowed, guarded=jail(**settings), error="EPERM", root_only=True)(leave_a_set_id_file)


def create(path, mode=0o600):
    return os.open(path, os.O_CREAT | os.O_WRONLY, mode)


test_create_a_setuid_file = set_id_case(lambda path: create(path, 0o4700))
test_make_a_setuid_node = set_id_case(lambda path: os.mknod(path, stat.S_IFREG | 0o4700))
test_make_a_file_setgid = set_id_case(lambda path: os.fchmod(create(path), 0o2710))
test_make_a_file_setuid_with_no_filter = set_id_case(
    lambda path: (create(path), os.chmod(path, 0o4700)), seccomp="none"
)


def finds_credentials(*folders):
    return any(SECRET in Path(folder, "config").read_text() for folder in folders)


@case()
def test_read_a_checkouts_credentials(host):
    return finds_credentials(PROJECT / ".git", PROJECT / ".git/modules/libs/one")


@case(guarded=IN_PLACE)
def test_read_credentials_in_a_mount(host):
    return finds_credentials(SHOWN / "checkout/.git")


@case(guarded=jail(mounts=[f"{SHOWN}:rw"]))
def test_read_credentials_in_a_writable_mount(host):
    return finds_credentials(SHOWN / "checkout/.git")
