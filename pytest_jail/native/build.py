"""The build recipe. setup.py uses it, and run as a module it builds the extension in place."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile

from cffi import FFI

SYSTEM_CALLS = """
    brk capset chdir chroot close close_range connect dup3 execve fchmodat fchownat fcntl fsconfig fspick
    getpid inotify_add_watch inotify_init1 ioctl kill
    landlock_add_rule landlock_create_ruleset landlock_restrict_self lseek mkdirat mmap
    mount mount_setattr move_mount mprotect mremap open_tree openat pidfd_open pivot_root prctl prlimit64
    rt_sigprocmask seccomp sendmsg setdomainname setfsgid setfsuid setgroups sethostname setns setresgid
    setresuid setsid setsockopt socket symlinkat umask umount2 unlinkat unshare utimensat write
"""

_LIMITED_API = "0x030F0000"

builder = FFI()
builder.cdef(
    "".join(f"#define SYS_{name} ...\n" for name in SYSTEM_CALLS.split())
    + """
    static const unsigned char init_program[...];
    extern char **environ;
    void *dlopen(const char *, int);
    void *dlsym(void *, const char *);
    int madvise(void *, size_t, int);
    long call_directly(long number, long a, long b, long c);
    int fork_once(const char *message, size_t length, const int *fds, int count, const char *own, size_t size,
                  int twice);
    const char *fork_for_each(int socket, const char *own, size_t size, int hooks, size_t *length);
    int gather_audit_event(const char *name, size_t position, uintptr_t set, size_t most);
    int call_on_audit_events(uintptr_t list);
    enum form { FORM_OTHER, FORM_LIST, FORM_DICT, FORM_ITERABLE };
    int find_changed(uintptr_t table, uintptr_t changed, uintptr_t unused);
    void thaw_objects(uintptr_t list);
    void pin_objects(uintptr_t list);
    """
)
builder.set_source(
    "pytest_jail.native._native",
    '#include "fork.c"\n#include "audit.c"\n#include "compare.c"\n#include "collector.c"\n'
    'static const unsigned char init_program[] = {\n#include "jail-init.inc"\n};',
    define_macros=[("Py_LIMITED_API", _LIMITED_API)],
    libraries=["dl"],
    py_limited_api=True,
)

_FREESTANDING = "-O2 -s -static -nostdlib -ffreestanding -fno-stack-protector -fno-pie -no-pie -Wall"


def _compile(*arguments: str) -> None:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    subprocess.run([*(compiler if shutil.which(compiler[0]) else ["cc"]), *arguments], check=True)


def compile_init(sources: str, folder: str) -> None:
    """It comes first, because the extension carries it as bytes."""
    _compile(*_FREESTANDING.split(), "-o", init := os.path.join(folder, "jail-init"), f"{sources}/init.c")
    with open(init, "rb") as program, open(f"{init}.inc", "w") as listing:
        listing.write(",".join(map(str, program.read())))


if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    with tempfile.TemporaryDirectory() as folder:
        compile_init(here, folder)
        builder.emit_c_code(source := f"{folder}/native.c")
        includes = (f"-I{it}" for it in (folder, here, sysconfig.get_path("include")))
        limited = f"-DPy_LIMITED_API={_LIMITED_API}"
        _compile(
            "-O2", "-shared", "-fPIC", limited, *includes, "-o", f"{here}/_native.abi3.so", source, "-ldl"
        )
