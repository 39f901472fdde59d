/*
 * Fork this Python into a running jail, copying its memory once.
 *
 *   caller --borrows--> joiner --borrows--> forker --fork()--> child
 *
 * Only a process of its own can join a user namespace, and only that process's children are born in the
 * PID namespace. The forker is there, so that when it exits the jail's init adopts the child.
 */
#include <dlfcn.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "steps.h"

struct passage {
    int pidfd, namespaces, cgroup;
    volatile long result;
};

static void reap(long pid)
{
    while (CALL(wait4, pid, 0, __WALL) == -EINTR) {
    }
}

/* libc's fork, not the system call: libraries such as OpenBLAS hang unless their fork handlers run. */
static int forker(void *data)
{
    struct passage *passage = data;
    pid_t pid = fork();
    passage->result = pid < 0 ? -errno : pid;
    return pid == 0;
}

static int settle(struct passage *passage, long pid)
{
    if (pid > 0)
        reap(pid);
    else
        passage->result = pid;
    return pid == 0;
}

static int joiner(void *data)
{
    struct passage *passage = data;
    long error = CALL(setns, passage->pidfd, passage->namespaces);
    return settle(passage, error ? error : borrow(CLONE_FILES, passage->cgroup, forker, passage));
}

/* Returns the child's pid in the jail, 0 in the child, or a negative errno. */
static long cross(struct passage *passage)
{
    settle(passage, borrow(CLONE_FILES, -1, joiner, passage));
    return passage->result;
}

/* Fork handlers that restart threads must do so in the caller, not in the forker: so fork in place first. */
static long cross_from_copy(struct passage *passage)
{
    int ends[2];
    long result = -ECHILD, pid = CALL(pipe2, ends, O_CLOEXEC | O_NONBLOCK);
    if (pid < 0)
        return pid;
    if ((pid = fork()) < 0) {
        result = -errno;
    } else if (pid > 0) {
        reap(pid);
        CALL(read, ends[0], &result, sizeof result);
    } else if ((result = cross(passage)) != 0) {
        CALL(write, ends[1], &result, sizeof result);
        _exit(0);
    }
    close(ends[0]);
    close(ends[1]);
    return result;
}

static const ptrdiff_t *rseq_offset;
static const unsigned *rseq_size;

__attribute__((constructor)) static void find_rseq(void)
{
    rseq_offset = dlsym(RTLD_DEFAULT, "__rseq_offset");
    rseq_size = dlsym(RTLD_DEFAULT, "__rseq_size");
}

/* Borrowing memory drops the kernel's record of glibc's rseq area, which glibc goes on trusting. */
static void register_rseq(void)
{
    char *thread;
#if defined(__x86_64__)
    const long signature = 0x53053053;
    __asm__("mov %%fs:0, %0" : "=r"(thread));
#else
    const long signature = 0xd428bc00;
    __asm__("mrs %0, tpidr_el0" : "=r"(thread));
#endif
    if (rseq_size && *rseq_size)
        CALL(rseq, thread + *rseq_offset, *rseq_size < 32 ? 32 : *rseq_size, 0, signature);
}

static void arrive(int report, char *steps, size_t size, int first, const int *fds, int count)
{
    struct machine machine = {.registers = {report}, .reply.step = first};
    char go;
    register_rseq();
    for (int i = 0; i < count; i++)
        machine.registers[FIRST_RECEIVED + i] = fds[i];
    run_steps(&machine, steps, size);
    report = machine.registers[0];
    CALL(sendto, report, &machine.reply, sizeof machine.reply, MSG_NOSIGNAL);
    /* The word to go comes once the forker, which shares the caller's memory, has left the jail. */
    if (CALL(read, report, &go, 1) != 1 || machine.reply.kind != DONE)
        _exit(127);
    CALL(close, report);
}

static int fork_into(int pidfd, int namespaces, int cgroup, int report, const char *steps, size_t size,
                     int first, const int *fds, int count, int twice)
{
    struct passage passage = {pidfd, namespaces, cgroup, -ECHILD};
    uint64_t all = -1, before;
    PyGILState_STATE lock = PyGILState_Ensure();
    PyOS_BeforeFork();
    /* A signal handler must not run in a process that only borrows this memory. */
    CALL(rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    long result = twice ? cross_from_copy(&passage) : cross(&passage);
    if (result == 0)
        arrive(report, (char *)steps, size, first, fds, count);
    CALL(rt_sigprocmask, SIG_SETMASK, &before, 0, sizeof all);
    if (result == 0)
        PyOS_AfterFork_Child();
    else
        PyOS_AfterFork_Parent();
    PyGILState_Release(lock);
    return result;
}
