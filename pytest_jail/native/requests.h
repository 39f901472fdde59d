/* Requests, which carry steps and descriptors, and their replies. requests.py is the other end. */
#include <sys/mman.h>
#include <sys/socket.h>

#include "steps.h"

enum { RUN, SPAWN, TRACK, EMPTY, JAIL, WILL, FORK, LINE };
enum { MOST_RECEIVED = REGISTERS - FIRST_RECEIVED };

struct header {
    uint32_t kind, sizes[3];
    long value;
};

struct request {
    size_t mapped;
    int fds[MOST_RECEIVED], count;
    /* For a jail, until it is gone: */
    struct request *next;
    int pidfd, released, ended, is_pid_one;
    struct header header;
    _Alignas(8) char steps[];
};

static _Noreturn void leave(int status)
{
    for (;;)
        CALL(exit_group, status);
}

static long must(long result)
{
    if (result < 0)
        leave(125);
    return result;
}

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MOST_RECEIVED * sizeof(int))];
};

/* Returns NULL once the other end has closed. */
static struct request *receive(int socket)
{
    struct request first = {0};
    union control control;
    struct iovec vector = {&first.header, sizeof first.header};
    struct msghdr message = {
        .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    if (CALL(recvmsg, socket, &message, MSG_WAITALL | MSG_CMSG_CLOEXEC) != sizeof first.header)
        return NULL;
    if (message.msg_flags & MSG_CTRUNC)
        leave(125);
    if (message.msg_controllen) {
        first.count = (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        __builtin_memcpy(first.fds, CMSG_DATA(&control.header), first.count * sizeof(int));
    }
    long size = (long)first.header.sizes[0] + first.header.sizes[1] + first.header.sizes[2];
    first.mapped = sizeof first + size;
    struct request *request =
        (void *)must(CALL(mmap, 0, first.mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
    *request = first;
    return !size || CALL(recvfrom, socket, request->steps, size, MSG_WAITALL) == size ? request : NULL;
}

static void discard(struct request *request)
{
    for (int i = 0; i < request->count; i++)
        CALL(close, request->fds[i]);
    CALL(munmap, request, request->mapped);
}

static void send_with(int socket, void *data, size_t size, const int *fds, int count)
{
    union control control;
    struct iovec vector = {data, size};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    if (count) {
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        __builtin_memcpy(CMSG_DATA(&control.header), fds, count * sizeof(int));
    }
    CALL(sendmsg, socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void send_reply(int socket, struct reply *reply, const int *fds, int count)
{
    send_with(socket, reply, sizeof *reply, fds, count);
    for (int i = 0; i < count; i++)
        CALL(close, fds[i]);
}

static void send_failure(int socket, long error)
{
    send_reply(socket, &(struct reply){.kind = FAILED, .step = -1, .error = error}, NULL, 0);
}

static void run_part(struct machine *machine, struct request *request, int part)
{
    char *steps = request->steps;
    for (int i = 0; i < part; i++)
        steps += request->header.sizes[i];
    for (int i = 0; i < request->count; i++)
        machine->registers[FIRST_RECEIVED + i] = request->fds[i];
    run_steps(machine, steps, request->header.sizes[part]);
}
