#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "io.h"

static int connect_to(int fd, const struct sockaddr_un *address, int64_t deadline)
{
    for (;;) {
        int64_t left = deadline - now_ms();
        if (left <= 0)
            return ETIMEDOUT;
        /* On a Unix socket, the send timeout also bounds the wait for room in the backlog. */
        struct timeval timeout = {.tv_sec = left / 1000, .tv_usec = left % 1000 * 1000};
        if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) < 0)
            return errno;
        if (connect(fd, (const struct sockaddr *)address, sizeof *address) == 0)
            return 0;
        if (errno != EINTR && errno != EAGAIN)
            return errno;
    }
}

static int connect_in(int fd, const char *run_dir, int64_t deadline)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(run_dir) + sizeof("/" SOCKET_NAME) <= sizeof address.sun_path) {
        strcpy(stpcpy(address.sun_path, run_dir), "/" SOCKET_NAME);
        return connect_to(fd, &address, deadline);
    }
    /* Too long for an address, so go there; unlike /proc/self/fd, that works in any chroot.
     * Only a relative path needs the way back, for the next attempt. */
    int home = *run_dir == '/' ? -1 : open(".", O_PATH | O_CLOEXEC);
    strcpy(address.sun_path, SOCKET_NAME);
    int error = chdir(run_dir) < 0 ? errno : connect_to(fd, &address, deadline);
    if (home >= 0) {
        if (fchdir(home) < 0 && !error)
            error = errno;
        close(home);
    }
    return error;
}

int channel_open(const char *run_dir, int64_t deadline, int *fd, uid_t *listener)
{
    *fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*fd < 0)
        return errno;
    struct ucred peer;
    int error = connect_in(*fd, run_dir, deadline);
    if (!error && getsockopt(*fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        error = errno;
    if (error)
        close(*fd);
    else
        *listener = peer.uid;
    return error;
}

static ssize_t send_some(int fd, char *bytes, size_t length, int attached_fd)
{
    union {
        char space[CMSG_SPACE(sizeof(int))];
        struct cmsghdr header;
    } control = {{0}};
    struct iovec data = {bytes, length};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (attached_fd >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control.space;
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        memcpy(control.space + CMSG_LEN(0), &attached_fd, sizeof(int));
    }
    return sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static int send_request(int fd, const struct text *request, int attached_fd, int64_t deadline)
{
    for (size_t done = 0; done < request->length;) {
        ssize_t sent = send_some(fd, request->bytes + done, request->length - done, done ? -1 : attached_fd);
        if (sent >= 0) {
            done += (size_t)sent;
        } else if (errno != EINTR) {
            int error = errno == EAGAIN ? wait_for(fd, POLLOUT, deadline) : errno;
            if (error)
                return error;
        }
    }
    return shutdown(fd, SHUT_WR) < 0 ? errno : 0;
}

int channel_exchange(int fd, const struct text *request, int attached_fd, struct text *reply, int64_t deadline)
{
    int error = send_request(fd, request, attached_fd, deadline);
    if (!error || error == EPIPE || error == ECONNRESET) /* an agent that stopped reading may have said why */
        error = read_until(fd, reply, true, deadline);
    if (!error && (!reply->length || reply->bytes[reply->length - 1] != '\n'))
        return ECONNRESET;
    return error;
}
