/* The parameters of a call, which the runtime puts in the environment. */
#ifndef CALL_H
#define CALL_H

#include "fault.h"

/* A string that the runtime did not give is empty. */
struct call {
    const char *command;
    const char *container_id;
    const char *netns_path;
    const char *interface;
    const char *namespace;
    const char *name;
    const char *uid;
    int netns_fd; /* -1 until call_open_netns */
};

/* Reads everything that is there, and reports what ADD or CHECK could not work with. */
struct fault call_read(struct call *call, const char *command);

struct fault call_open_netns(struct call *call);

#endif
