/* Asking the agent: the wire format, and how long to keep trying. protocol.py is the other side. */
#ifndef AGENT_H
#define AGENT_H

#include <stdint.h>

#include "call.h"
#include "netconf.h"

/* Both count from the first attempt. */
struct patience {
    int64_t retry_ms;  /* no new attempt starts later */
    int64_t answer_ms; /* no attempt lasts longer */
};

enum outcome {
    ANSWERED, /* `fault` is the agent's verdict, NO_FAULT for success */
    AWAY,     /* absent, dead or asking for a retry */
    SILENT,   /* there, but no reply came in time */
    UNUSABLE, /* another attempt would end the same way */
};

struct answer {
    enum outcome outcome;
    struct fault fault; /* without an answer, its message is the cause */
};

struct answer ask_agent(const struct call *call, const struct netconf *conf, struct patience patience);

#endif
