#include "rules.h"

#include <string.h>

#define AGENT_POD_PREFIX "istio-cni-node-"

static bool lists(struct json list, const char *namespace)
{
    for (struct json item = {0}; json_next(list, &item);)
        if (json_equals(item, namespace))
            return true;
    return false;
}

static bool annotated_as_sidecar(const struct netconf *conf)
{
    return json_get(conf->annotations, "sidecar.istio.io/status").type != JSON_ABSENT;
}

bool is_agent_pod(const struct call *call, const struct netconf *conf)
{
    return !strncmp(call->name, AGENT_POD_PREFIX, strlen(AGENT_POD_PREFIX)) &&
           json_equals(conf->pod_namespace, call->namespace);
}

bool needs_agent(const struct call *call, const struct netconf *conf)
{
    if (!*call->namespace || !*call->name || lists(conf->exclude_namespaces, call->namespace))
        return false;
    return conf->ambient_enabled || conf->annotations.type != JSON_OBJECT || annotated_as_sidecar(conf);
}

bool passes_when_away(const struct call *call, const struct netconf *conf)
{
    if (annotated_as_sidecar(conf))
        return false;
    if (json_given(conf->pass_when_away))
        return lists(conf->pass_when_away, call->namespace);
    return json_equals(conf->pod_namespace, call->namespace);
}
