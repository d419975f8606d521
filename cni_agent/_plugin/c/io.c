#include "io.h"

#include <errno.h>
#include <poll.h>
#include <time.h>
#include <unistd.h>

#define MAX_INPUT ((size_t)MAX_INPUT_MIB << 20)
#define FIRST_READ 4096

int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void pause_ms(int64_t duration)
{
    poll(NULL, 0, (int)duration);
}

int wait_for(int fd, short events, int64_t deadline)
{
    for (;;) {
        int64_t left = deadline - now_ms();
        int ready = poll(&(struct pollfd){fd, events, 0}, 1, left > 0 ? (int)left : 0);
        if (ready >= 0)
            return ready ? 0 : ETIMEDOUT;
        if (errno != EINTR)
            return errno;
    }
}

int read_until(int fd, struct text *into, bool one_line, int64_t deadline)
{
    for (;;) {
        int error = wait_for(fd, POLLIN, deadline);
        if (error)
            return error;
        size_t room = into->length < FIRST_READ ? FIRST_READ : into->length;
        ssize_t got = read(fd, text_reserve(into, room), room);
        if (got < 0 && (errno == EINTR || errno == EAGAIN))
            continue;
        if (got <= 0)
            return got ? errno : 0;
        text_advance(into, (size_t)got);
        if (into->length > MAX_INPUT)
            return EFBIG;
        if (one_line && into->bytes[into->length - 1] == '\n')
            return 0;
    }
}

int write_all(int fd, const struct text *text, int64_t deadline)
{
    for (size_t done = 0; done < text->length;) {
        ssize_t written = write(fd, text->bytes + done, text->length - done);
        if (written >= 0) {
            done += (size_t)written;
        } else if (errno != EINTR) {
            int error = errno == EAGAIN ? wait_for(fd, POLLOUT, deadline) : errno;
            if (error)
                return error;
        }
    }
    return 0;
}
