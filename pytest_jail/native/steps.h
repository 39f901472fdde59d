/* Runs a list of system calls that Python planned. steps.py writes this format. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stddef.h>

#include "syscall.h"

enum { REGISTERS = 256, FIRST_RECEIVED = 32, MOST_RETURNED = 8 };
enum { COPY = -1, BLANK = -2 };
enum { ADDRESS, REGISTER_64, REGISTER_32 };
enum { DONE, FAILED, EXITED };

struct fixup {
    uint32_t offset;
    uint16_t kind, source;
};

struct step {
    uint32_t size, fixups;
    int32_t call;
    uint16_t store, give_back;
    uint64_t tolerated; /* one bit for each errno */
    long arguments[6];
    struct fixup fixup[];
};

struct reply {
    int32_t kind, step, error, value;
    uint64_t tolerated;
    int64_t cpu_microseconds, peak_kibibytes;
};

/* Register 0 holds the socket to reply on, so that steps can move it out of their way. */
struct machine {
    long registers[REGISTERS];
    int returned[MOST_RETURNED], count;
    struct reply reply;
};

/*
 * Put `with` in place of every open descriptor, except the reply socket and those in `keep`. Listing
 * /proc/self/fd would cost more than trying each number. Strays far above all others are closed instead.
 */
static long blank(long with, const int *keep, long count, long reply_socket)
{
    long last = with > reply_socket ? with : reply_socket, fd, error;
    for (long i = 0; i < count; i++)
        last = keep[i] > last ? keep[i] : last;
    for (fd = 0; fd < last + 64; fd++) {
        int spared = fd == with || fd == reply_socket;
        for (long i = 0; i < count; i++)
            spared |= fd == keep[i];
        if (!spared && CALL(fcntl, fd, F_GETFD) >= 0) {
            last = fd > last ? fd : last;
            if ((error = CALL(dup3, with, fd, fd > 2 ? O_CLOEXEC : 0)) < 0)
                return error;
        }
    }
    return CALL(close_range, fd, ~0u);
}

static long take_step(struct step *step, long *registers)
{
    long *a = step->arguments;
    for (struct fixup *fixup = step->fixup; fixup < step->fixup + step->fixups; fixup++) {
        char *place = (char *)step + fixup->offset;
        if (fixup->kind == ADDRESS)
            *(long *)place += (long)step;
        else if (fixup->kind == REGISTER_64)
            *(long *)place = registers[fixup->source];
        else
            *(int32_t *)place = registers[fixup->source];
    }
    if (step->call == COPY)
        return (long)__builtin_memcpy((void *)a[0], (void *)a[1], a[2]);
    if (step->call == BLANK)
        return blank(a[0], (int *)a[1], a[2], registers[0]);
    return system_call(step->call, a[0], a[1], a[2], a[3], a[4], a[5]);
}

/* Stops at the first failure. The steps are changed in place, so they can run only once. */
static void run_steps(struct machine *machine, char *steps, size_t size)
{
    struct reply *reply = &machine->reply;
    for (char *at = steps; at < steps + size; at += ((struct step *)at)->size, reply->step++) {
        struct step *step = (struct step *)at;
        long result = take_step(step, machine->registers);
        if (result < 0 && result > -4096) {
            uint64_t bit = 1ull << (-result < 64 ? -result : 0);
            if (!(step->tolerated & bit)) {
                reply->kind = FAILED;
                reply->error = -result;
                return;
            }
            reply->tolerated |= bit;
        } else if (step->give_back && machine->count < MOST_RETURNED) {
            machine->returned[machine->count++] = result;
        }
        if (step->store < REGISTERS)
            machine->registers[step->store] = result;
    }
}
