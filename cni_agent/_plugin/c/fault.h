/* A CNI error. */
#ifndef FAULT_H
#define FAULT_H

enum {
    INCOMPATIBLE_VERSION = 1,
    INVALID_ENVIRONMENT = 4,
    IO_FAILURE = 5,
    DECODING_FAILURE = 6,
    INVALID_CONFIG = 7,
    INVALID_NETNS = 8,
    TRY_AGAIN_LATER = 11,
    INTERNAL = 999,
};

struct fault {
    unsigned code; /* 0 when nothing is wrong */
    const char *message;
    const char *details;
};

#define NO_FAULT ((struct fault){0, "", ""})

#endif
