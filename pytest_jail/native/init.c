/*
 * One small static program with four parts, each doing only what its owner's steps say:
 *
 *   helper    serves requests on descriptor 0, clones an init for each jail, and cleans up after it
 *   init      serves requests, reaps orphans and forwards signals; PID 1 of a jail, or else a subreaper
 *   keeper    one more init, above a fork in a jail that has no PID namespace: see fork.c
 *   launcher  given a script, runs the command that the script holds
 *
 * requests.py writes the requests.
 */
#define _GNU_SOURCE
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "requests.h"

enum { MOST_TRACKED = 4096 };

/* The compiler may call these two. The barriers stop it from turning their loops into such calls. */
void *memcpy(void *to, const void *from, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        ((char *)to)[i] = ((const char *)from)[i];
        __asm__ volatile("" ::: "memory");
    }
    return to;
}

void *memset(void *to, int byte, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        ((char *)to)[i] = byte;
        __asm__ volatile("" ::: "memory");
    }
    return to;
}

static void send_exit(int socket, int status, const struct rusage *usage)
{
    long seconds = usage->ru_utime.tv_sec + usage->ru_stime.tv_sec;
    struct reply reply = {
        .kind = EXITED,
        .value = status,
        .cpu_microseconds = seconds * 1000000 + usage->ru_utime.tv_usec + usage->ru_stime.tv_usec,
        .peak_kibibytes = usage->ru_maxrss,
    };
    send_reply(socket, &reply, NULL, 0);
}

static int run_and_reply(int socket, struct request *request)
{
    struct machine machine = {.registers = {socket}};
    run_part(&machine, request, 0);
    send_reply(machine.registers[0], &machine.reply, machine.returned, machine.count);
    return machine.reply.kind == DONE;
}

/* The init */

static struct {
    int pid, socket;
} tracked[MOST_TRACKED];
static int tracking, own_pid;
/* The owner's socket, the signals, and a second line on which steps can be sent. */
static struct pollfd waits[] = {{0, POLLIN}, {-1, POLLIN}, {-1, POLLIN}};

/* Takes the request's first descriptor, and reports the process's end on it. */
static void track(struct request *request, int pid)
{
    siginfo_t info;
    /* A process that died before this request is already reaped, and only a kill can have ended it. */
    if (tracking == MOST_TRACKED || CALL(waitid, P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) < 0) {
        CALL(kill, pid, SIGKILL);
        return send_exit(request->fds[0], SIGKILL, &(struct rusage){0});
    }
    tracked[tracking].pid = pid;
    tracked[tracking++].socket = request->fds[0];
    request->fds[0] = -1;
}

/* Returns 0 once there is no child to reap. */
static int reap(int flags)
{
    struct rusage usage;
    int status;
    long pid = CALL(wait4, -1, &status, flags | __WALL, &usage);
    /* A process that asks to be traced by its parent, this one, reports its stops here too. */
    for (int i = 0; i < tracking && pid > 0 && !WIFSTOPPED(status); i++) {
        if (tracked[i].pid == pid) {
            send_exit(tracked[i].socket, status, &usage);
            CALL(close, tracked[i].socket);
            tracked[i] = tracked[--tracking];
            break;
        }
    }
    return pid > 0;
}

/* Only PID 1 may use kill(-1). A subreaper kills its children, whose own then become its. */
static void kill_below(void)
{
    if (own_pid == 1)
        return (void)CALL(kill, -1, SIGKILL);
    char text[4096];
    long fd = must(CALL(openat, AT_FDCWD, "/proc/thread-self/children", O_RDONLY)), pid = 0;
    for (long size; (size = CALL(read, fd, text, sizeof text)) > 0;) {
        for (long i = 0; i < size; i++) {
            if (text[i] != ' ') {
                pid = pid * 10 + text[i] - '0';
            } else if (pid > 1) {
                CALL(kill, pid, SIGKILL);
                CALL(kill, -pid, SIGKILL);
                pid = 0;
            }
        }
    }
    CALL(close, fd);
}

static void empty(void)
{
    siginfo_t info;
    uint64_t ended = 1 << (SIGCHLD - 1);
    struct timespec moment = {0, 5000000};
    while (CALL(waitid, P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0) {
        kill_below();
        /* The list of children may miss one that is moving, so a subreaper never waits for good. */
        if (!reap(own_pid == 1 ? 0 : WNOHANG))
            CALL(rt_sigtimedwait, &ended, 0, &moment, sizeof ended);
        while (reap(WNOHANG)) {
        }
    }
}

struct launch {
    struct request *request;
    struct machine machine;
};

static int launch(void *data)
{
    struct launch *launch = data;
    run_part(&launch->machine, launch->request, 0);
    launch->machine.reply.kind = FAILED;
    return 0;
}

static void spawn(struct request *request)
{
    struct launch child = {.request = request};
    int cgroup = request->header.value < 0 ? -1 : request->fds[request->header.value];
    /* Between dropping its privileges and exec, the child would let the jail write to this memory. */
    CALL(prctl, PR_SET_DUMPABLE, 0);
    long pid = borrow(SIGCHLD, cgroup, launch, &child);
    CALL(prctl, PR_SET_DUMPABLE, 1);
    if (pid < 0)
        return send_failure(0, -pid);
    if (child.machine.reply.kind == DONE)
        track(request, pid);
    child.machine.reply.value = pid;
    send_reply(0, &child.machine.reply, NULL, 0);
}

static void serve_in_jail(int socket)
{
    struct request *request = receive(socket);
    if (!request) {
        if (own_pid != 1)
            empty();
        leave(0);
    }
    if (request->header.kind == RUN) {
        run_and_reply(socket, request);
    } else if (request->header.kind == SPAWN) {
        spawn(request);
    } else if (request->header.kind == TRACK) {
        track(request, request->header.value);
    } else if (request->header.kind == EMPTY) {
        if (request->header.value && own_pid == 1)
            kill_below();
        else
            empty();
        send_reply(0, &(struct reply){.kind = DONE, .value = own_pid}, NULL, 0);
    } else if (request->header.kind == LINE) {
        waits[2].fd = request->fds[0];
        request->fds[0] = -1;
        send_reply(waits[2].fd, &(struct reply){.kind = DONE, .value = own_pid}, NULL, 0);
    }
    discard(request);
}

static _Noreturn void keep(void)
{
    uint64_t all = -1;
    struct signalfd_siginfo received;
    own_pid = CALL(getpid, 0);
    must(CALL(close_range, 1, ~0u));
    waits[1].fd = must(CALL(signalfd4, -1, &all, sizeof all, SFD_CLOEXEC));
    for (;;) {
        if (CALL(ppoll, waits, 3) == -EINVAL)
            leave(125);
        /* Requests come first: a process is named for tracking before it is told to start. */
        if (waits[0].revents) {
            serve_in_jail(0);
        } else if (waits[1].revents && CALL(read, waits[1].fd, &received, sizeof received) > 0) {
            if (received.ssi_signo != SIGCHLD)
                for (int i = 0; i < tracking; i++)
                    CALL(kill, tracked[i].pid, received.ssi_signo);
            else if (CALL(ppoll, waits, 1, &(struct timespec){0}) > 0)
                CALL(kill, own_pid, SIGCHLD);
            else
                while (reap(WNOHANG)) {
                }
        } else if (waits[2].revents) {
            serve_in_jail(waits[2].fd);
        }
    }
}

static _Noreturn void be_init(struct request *jail)
{
    /* The death of PID 1 takes its jail along. A subreaper must stay, to kill what is below it. */
    if (jail->is_pid_one)
        CALL(prctl, PR_SET_PDEATHSIG, SIGKILL);
    else
        must(CALL(prctl, PR_SET_CHILD_SUBREAPER, 1));
    must(CALL(dup3, jail->fds[0], 0, O_CLOEXEC));
    if (!run_and_reply(0, jail))
        leave(125);
    keep();
}

static _Noreturn void be_keeper(void)
{
    uint64_t default_action[4] = {0};
    CALL(prctl, PR_SET_NAME, "jail-keeper");
    CALL(rt_sigaction, SIGCHLD, default_action, 0, 8);
    keep();
}

/* The helper. A jail's request has three parts: build it, stop it, and remove it. */

enum { REQUEST = 1, OWNER_DIED, RELEASED = 0, ENDED = 1 };
static struct request *jails;
static int events;

static void listen_for(int fd, uint32_t what, uint64_t tag)
{
    struct epoll_event event = {what, {.u64 = tag}};
    must(CALL(epoll_ctl, events, EPOLL_CTL_ADD, fd, &event));
}

static void start_jail(struct request *jail)
{
    jail->is_pid_one = !!(jail->header.value & CLONE_NEWPID);
    long pid = CALL(clone, jail->header.value | CLONE_PIDFD | SIGCHLD, 0, &jail->pidfd);
    if (pid == 0)
        be_init(jail);
    if (pid < 0) {
        send_failure(jail->fds[0], -pid);
        return discard(jail);
    }
    jail->header.value = pid;
    jail->next = jails;
    jails = jail;
    listen_for(jail->fds[0], EPOLLRDHUP | EPOLLONESHOT, (uint64_t)jail | RELEASED);
    listen_for(jail->pidfd, EPOLLIN | EPOLLONESHOT, (uint64_t)jail | ENDED);
}

/* The owner reads a dead jail's counters, so removal waits for both its end and its release. */
static void advance(struct request *jail, int event)
{
    struct rusage usage = {0};
    int status = SIGKILL;
    if (event == ENDED) {
        jail->ended = 1;
        CALL(wait4, jail->header.value, &status, __WALL, &usage);
        send_exit(jail->fds[0], status, &usage);
    } else {
        jail->released = 1;
        if (!jail->ended && jail->is_pid_one)
            CALL(kill, jail->header.value, SIGKILL);
        run_part(&(struct machine){0}, jail, 1);
    }
    if (jail->ended && jail->released) {
        struct request **link = &jails;
        while (*link != jail)
            link = &(*link)->next;
        *link = jail->next;
        run_part(&(struct machine){0}, jail, 2);
        CALL(close, jail->pidfd);
        discard(jail);
    }
}

static _Noreturn void be_helper(void)
{
    uint64_t all = -1;
    struct request *will = NULL, *request;
    struct epoll_event event;
    int serving = 1;
    CALL(rt_sigprocmask, SIG_SETMASK, &all, 0, sizeof all);
    must(CALL(close_range, 1, ~0u));
    events = must(CALL(epoll_create1, EPOLL_CLOEXEC));
    listen_for(0, EPOLLIN, REQUEST);
    /* The socket alone would not tell: the owner's forks hold it open too. */
    listen_for(must(CALL(pidfd_open, CALL(getppid, 0))), EPOLLIN | EPOLLONESHOT, OWNER_DIED);
    while (serving || jails) {
        if (CALL(epoll_pwait, events, &event, 1, -1) != 1)
            continue;
        if (event.data.u64 == OWNER_DIED) {
            CALL(shutdown, 0, SHUT_RD);
        } else if (event.data.u64 != REQUEST) {
            advance((struct request *)(event.data.u64 & ~(uint64_t)ENDED), event.data.u64 & ENDED);
        } else if (!(request = receive(0))) {
            serving = 0;
            CALL(epoll_ctl, events, EPOLL_CTL_DEL, 0);
            for (struct request *jail = jails; jail; jail = jail->next)
                CALL(shutdown, jail->fds[0], SHUT_RD);
        } else if (request->header.kind == JAIL) {
            start_jail(request);
        } else if (request->header.kind == WILL) {
            if (will)
                discard(will);
            will = request;
        } else {
            run_and_reply(0, request);
            discard(request);
        }
    }
    if (will)
        run_part(&(struct machine){0}, will, 0);
    leave(0);
}

/*
 * The launcher. The script has a "#!" line that names this program, then a command as NUL-terminated
 * words. An empty word stands for the script's own path. The script's arguments follow the command.
 */
static _Noreturn void be_launcher(long count, char **arguments)
{
    static char script[16384];
    char *command[count + 64], *word = script;
    long fd = must(CALL(openat, AT_FDCWD, arguments[1], O_RDONLY | O_CLOEXEC)), words = 0;
    char *end = script + must(CALL(read, fd, script, sizeof script - 1));
    while (word < end && *word++ != '\n') {
    }
    while (word < end && words < 64) {
        command[words++] = *word ? word : arguments[1];
        while (*word++) {
        }
    }
    memcpy(command + words, arguments + 2, (count - 1) * sizeof *arguments);
    CALL(execve, command[0], command, arguments + count + 1);
    leave(127);
}

__attribute__((used)) static void begin(long *stack)
{
    if (stack[0] > 1)
        be_launcher(stack[0], (char **)stack + 1);
    if (stack[stack[0] + 2]) /* it has a variable */
        be_keeper();
    be_helper();
}

#if defined(__x86_64__)
__asm__(".text\n.globl _start\n_start: mov %rsp, %rdi\n call begin");
#else
__asm__(".text\n.globl _start\n_start: mov x0, sp\n bl begin");
#endif
