#include "call.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>

#include "text.h"

/* From the kernel's headers, which a build machine may lack. */
#define NSFS_MAGIC 0x6e736673
#define NS_GET_NSTYPE _IO(0xb7, 0x3)
#define MAX_INTERFACE_NAME 15

/* A variable's value. If it has none, its name joins the list in `missing`. */
static const char *required(const char *name, struct text *missing)
{
    const char *value = getenv(name);
    if (value && *value)
        return value;
    text_add(missing, missing->length ? ", " : "");
    text_add(missing, name);
    return "";
}

/* Takes the pod from CNI_ARGS. Returns a part that is not KEY=VALUE, or NULL. */
static const char *read_pod(struct call *call)
{
    const char *args = getenv("CNI_ARGS"), *malformed = NULL;
    struct text copy = {0};
    text_add(&copy, args ? args : "");
    for (char *rest = copy.bytes, *value; (value = strsep(&rest, ";"));) {
        const char *key = strsep(&value, "=");
        if (!value)
            malformed = *key ? key : malformed;
        else if (!strcmp(key, "K8S_POD_NAMESPACE"))
            call->namespace = value;
        else if (!strcmp(key, "K8S_POD_NAME"))
            call->name = value;
        else if (!strcmp(key, "K8S_POD_UID"))
            call->uid = value;
    }
    return malformed;
}

static bool is_container_id(const char *id)
{
    for (const char *at = id; *at; at++)
        if (!isalnum((unsigned char)*at) && (at == id || !strchr("_.-", *at)))
            return false;
    return true;
}

static bool is_interface_name(const char *name)
{
    return strlen(name) <= MAX_INTERFACE_NAME && strcmp(name, ".") && strcmp(name, "..") &&
           !strpbrk(name, "/: \t\n\v\f\r");
}

static struct fault invalid(const char *variable, const char *value, const char *expected)
{
    return (struct fault){INVALID_ENVIRONMENT, format("%s is invalid at \"%.120s\"", variable, value), expected};
}

struct fault call_read(struct call *call, const char *command)
{
    struct text missing = {0};
    *call = (struct call){.command = command, .namespace = "", .name = "", .uid = "", .netns_fd = -1};
    call->container_id = required("CNI_CONTAINERID", &missing);
    call->netns_path = required("CNI_NETNS", &missing);
    call->interface = required("CNI_IFNAME", &missing);
    const char *malformed = read_pod(call);

    if (missing.length)
        return (struct fault){INVALID_ENVIRONMENT, format("%s needs a value for %s", command, missing.bytes), ""};
    if (!is_container_id(call->container_id))
        return invalid("CNI_CONTAINERID", call->container_id,
                       "expected a letter or digit, then letters, digits, '_', '.' or '-'");
    if (!is_interface_name(call->interface))
        return invalid("CNI_IFNAME", call->interface, "expected a name of up to 15 bytes with no '/', ':' or space");
    if (malformed)
        return invalid("CNI_ARGS", malformed, "expected KEY=VALUE pairs separated by ';'");
    return NO_FAULT;
}

/* The specification's code 3 would fit a missing path, but it tells the runtime to skip DEL,
 * and so to leak the address that the primary plugin has just assigned. */
static struct fault unopened(const char *path)
{
    const char *why = errno == ENOENT ? "does not exist" : format("cannot be opened: %s", strerror(errno));
    return (struct fault){INVALID_ENVIRONMENT, format("CNI_NETNS \"%.300s\" %s", path, why), ""};
}

struct fault call_open_netns(struct call *call)
{
    const char *path = call->netns_path;
    struct statfs filesystem;
    if (statfs(path, &filesystem) < 0) /* before open, which has side effects on a FIFO or a device */
        return unopened(path);
    if (filesystem.f_type == NSFS_MAGIC) {
        call->netns_fd = open(path, O_RDONLY | O_CLOEXEC);
        if (call->netns_fd < 0)
            return unopened(path);
        int type = ioctl(call->netns_fd, NS_GET_NSTYPE);
        if (type == CLONE_NEWNET || type < 0) /* Linux before 4.11 cannot tell; the agent's setns will */
            return NO_FAULT;
    }
    return (struct fault){INVALID_NETNS, format("CNI_NETNS \"%.300s\" is not a network namespace", path), ""};
}
