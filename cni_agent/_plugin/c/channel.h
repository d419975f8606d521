/* The Unix socket to the agent. Errors are errno values: ETIMEDOUT at the deadline. */
#ifndef CHANNEL_H
#define CHANNEL_H

#include <stdint.h>
#include <sys/types.h>

#include "text.h"

#define SOCKET_NAME "agent.sock"

/* Connects, waiting for room if the backlog is full, and tells who listens. */
int channel_open(const char *run_dir, int64_t deadline, int *fd, uid_t *listener);

/* Sends a request, with `attached_fd` unless that is -1, and reads one line.
 * ECONNRESET if the connection ends before the line does. */
int channel_exchange(int fd, const struct text *request, int attached_fd, struct text *reply, int64_t deadline);

#endif
