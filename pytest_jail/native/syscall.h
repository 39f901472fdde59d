/* System calls without libc: no errno, no locks, and safe in a process that shares its parent's memory. */
#include <stdint.h>
#include <sys/syscall.h>

/* Older headers lack these. Their numbers are the same on every architecture. */
#ifndef SYS_close_range
#define SYS_open_tree 428
#define SYS_move_mount 429
#define SYS_fsconfig 431
#define SYS_fspick 433
#define SYS_pidfd_open 434
#define SYS_clone3 435
#define SYS_close_range 436
#endif
#ifndef SYS_mount_setattr
#define SYS_mount_setattr 442
#endif
#ifndef SYS_landlock_create_ruleset
#define SYS_landlock_create_ruleset 444
#define SYS_landlock_add_rule 445
#define SYS_landlock_restrict_self 446
#endif

/* Always inlined: a vfork child that returned from here would overwrite its parent's return address. */
static inline __attribute__((always_inline)) long system_call(long n, long a, long b, long c, long d, long e,
                                                              long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(n)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return n;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = n, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c,
                     x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#else
#error "pytest-jail supports x86-64 and aarch64"
#endif
}

#define CALL6(n, a, b, c, d, e, f, ...) \
    system_call(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define CALL(name, ...) CALL6(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)

/* For Python. A failure is a negative errno. */
static inline long call_directly(long number, long a, long b, long c)
{
    return system_call(number, a, b, c, 0, 0, 0);
}

/*
 * Run `body` in a child that borrows this process's memory and stack, and return its pid once it has
 * called exec or exited. A cgroup v2 directory, or -1, says where it is born. `body` returns nonzero to
 * go on as the caller, with the result 0, which only a real fork of that child may do.
 */
static __attribute__((noinline)) long borrow(unsigned long flags, int cgroup, int (*body)(void *), void *data)
{
    const unsigned long into_cgroup = 0x200000000, signal_mask = 0xff;
    flags |= CLONE_VM | CLONE_VFORK;
    uint64_t arguments[11] = {(flags & ~signal_mask) | into_cgroup, [4] = flags & signal_mask, [10] = cgroup};
    long pid = cgroup < 0 ? CALL(clone, flags) : CALL(clone3, arguments, sizeof arguments);
    if (pid == 0 && !body(data))
        CALL(exit_group, 127);
    return pid;
}
