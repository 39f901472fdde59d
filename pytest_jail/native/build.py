"""The cffi build recipe, run by setup.py."""

from cffi import FFI

SYSTEM_CALLS = """
    brk capset chdir close close_range dup3 execve fchmodat fchownat fcntl fsconfig fspick ioctl kill mkdirat
    lseek mmap mount mount_setattr move_mount mprotect mremap open_tree openat pidfd_open pivot_root prctl
    prlimit64 rt_sigprocmask seccomp setdomainname setfsgid setfsuid setgroups sethostname setresgid
    setresuid setsid setsockopt socket symlinkat umask umount2 unlinkat unshare utimensat write
"""

builder = FFI()
builder.cdef(
    "".join(f"#define SYS_{name} ...\n" for name in SYSTEM_CALLS.split())
    + """
    static const unsigned char init_program[...];
    extern char **environ;
    void *dlopen(const char *, int);
    void *dlsym(void *, const char *);
    int madvise(void *, size_t, int);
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
    define_macros=[("Py_LIMITED_API", "0x030F0000")],
    libraries=["dl"],
    py_limited_api=True,
)
