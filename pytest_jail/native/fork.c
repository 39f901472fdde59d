/*
 * Fork this Python into a running jail, copying its memory once.
 *
 *   caller --borrows--> joiner --borrows--> forker --fork()--> child
 *
 * Only a process of its own can join a user namespace, and only that process's children are born in the
 * PID namespace. The forker is there, so that when it exits the jail's init adopts the child.
 *
 * Without a PID namespace the init cannot adopt it. There is no joiner then, and the forker stays as the
 * child's parent: it executes init.c, and is the keeper.
 */
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "requests.h"

struct passage {
    /* With no namespaces to join, the first is the keeper's socket and the last its program. */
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

static int keeper(void *data)
{
    struct passage *passage = data;
    char *arguments[] = {"pytest-jail", NULL}, *variables[] = {"KEEPER=1", NULL};
    CALL(prctl, PR_SET_CHILD_SUBREAPER, 1);
    CALL(setsid, 0);
    if (forker(passage))
        return 1;
    long child = passage->result;
    if (child > 0) {
        CALL(dup3, passage->pidfd, 0, 0);
        long error = CALL(execveat, passage->cgroup, "", arguments, variables, AT_EMPTY_PATH);
        CALL(kill, child, SIGKILL);
        passage->result = error;
    }
    return 0;
}

/* Returns the child's pid in the jail, 0 in the child, or a negative errno. */
static long cross(struct passage *passage)
{
    if (passage->namespaces) {
        settle(passage, borrow(CLONE_FILES, -1, joiner, passage));
    } else {
        long pid = borrow(SIGCHLD, -1, keeper, passage);
        if (pid <= 0 || passage->result < 0)
            settle(passage, pid);
    }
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

/*
 * A FORK request has two lists of steps, and then bytes for the child's Python. The child runs this process's
 * own steps between the two: those begin with the size of a first part, which needs namespaces.
 * Its descriptors are, first, the socket on which the child reports, and last:
 */
enum { GO = -4, INIT, PIDFD, CGROUP };
enum { HAS_LAST = 1 };

static void arrive(struct request *request, const char *own, size_t size)
{
    struct machine machine = {.registers = {request->fds[0]}};
    struct reply *reply = &machine.reply;
    char go;
    register_rseq();
    run_part(&machine, request, 0);
    if (reply->kind == DONE) {
        int next = reply->step;
        size_t skipped = sizeof(uint64_t) + (request->header.value & ~HAS_LAST ? 0 : *(uint64_t *)own);
        run_steps(&machine, (char *)own + skipped, size - skipped);
        reply->step = reply->kind == DONE ? next : -2;
    }
    if (reply->kind == DONE)
        run_part(&machine, request, 1);
    reply->value = CALL(getpid, 0);
    send_reply(machine.registers[0], reply, NULL, 0);
    /* The word to go comes once the forker, which shares the caller's memory, has left the jail. */
    if (CALL(read, machine.registers[0], &go, 1) != 1 || reply->kind != DONE)
        _exit(127);
    CALL(close, machine.registers[0]);
}

/* Returns nonzero in the child. Signals must be blocked: a handler must not run on borrowed memory. */
static int admit(struct request *request, const char *own, size_t size, int twice)
{
    int *last = request->fds + request->count, flags = request->header.value;
    struct passage passage = {last[PIDFD], flags & ~HAS_LAST, flags & HAS_LAST ? last[CGROUP] : -1, -ECHILD};
    long pid = twice ? cross_from_copy(&passage) : cross(&passage);
    if (pid == 0) {
        arrive(request, own, size);
    } else if (pid < 0) {
        send_failure(request->fds[0], -pid);
    } else {
        struct header track = {.kind = TRACK, .value = pid};
        send_with(last[INIT], &track, sizeof track, request->fds, 1);
        send_with(last[GO], "!", 1, NULL, 0);
    }
    return pid == 0;
}

static uint64_t mask_signals(uint64_t mask)
{
    uint64_t before;
    CALL(rt_sigprocmask, SIG_SETMASK, &mask, &before, sizeof mask);
    return before;
}

/* Like `admit`, between Python's fork hooks. They would print and drop a KeyboardInterrupt, so signals wait. */
static int admit_with_hooks(struct request *request, const char *own, size_t size, int twice)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    PyOS_BeforeFork();
    int is_child = admit(request, own, size, twice);
    if (is_child)
        PyOS_AfterFork_Child();
    else
        PyOS_AfterFork_Parent();
    PyGILState_Release(lock);
    return is_child;
}

/* Fork once, for a request that this process made itself. Returns 1 in the child, or -1 if out of memory. */
static int fork_once(const char *message, size_t length, const int *fds, int count, const char *own, size_t size,
                     int twice)
{
    struct request *request = malloc(sizeof *request + length);
    if (!request)
        return -1;
    memcpy(&request->header, message, length);
    memcpy(request->fds, fds, count * sizeof *fds);
    request->count = count;
    uint64_t mask = mask_signals(-1);
    int is_child = admit_with_hooks(request, own, size, twice);
    mask_signals(mask);
    free(request);
    return is_child;
}

/*
 * Fork for each request on the socket, until it closes or the parent dies. Returns only in a child, with the
 * bytes for its Python. This process must have one thread. It runs no Python meanwhile but the fork hooks, and
 * so dirties few of the pages that it shares. It holds none of Python's locks, so even those can be left out.
 */
static const char *fork_for_each(int socket, const char *own, size_t size, int hooks, size_t *length)
{
    uint64_t mask = mask_signals(-1);
    struct pollfd waits[] = {{socket, POLLIN}, {must(CALL(pidfd_open, getppid())), POLLIN}};
    for (;;) {
        CALL(ppoll, waits, 2);
        struct request *request = waits[1].revents ? NULL : receive(socket);
        if (!request)
            _exit(0);
        if ((hooks ? admit_with_hooks : admit)(request, own, size, 0)) {
            mask_signals(mask);
            *length = request->header.sizes[2];
            return request->steps + request->header.sizes[0] + request->header.sizes[1];
        }
        discard(request);
        while (CALL(wait4, -1, 0, WNOHANG) > 0) { /* keepers */
        }
    }
}
