#include "text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Nothing is ever freed, and an ordinary call fits here, which spares it the allocator's system calls. */
static char *from_pool(size_t size)
{
#ifdef __SANITIZE_ADDRESS__ /* it can guard only what malloc gives */
    return malloc(size);
#else
    static char pool[1 << 16];
    static size_t used;
    return size <= sizeof pool - used ? pool + (used += size) - size : malloc(size);
#endif
}

char *text_reserve(struct text *text, size_t more)
{
    size_t needed = text->length + more + 1;
    if (needed > text->capacity) {
        text->capacity = needed > 2 * text->capacity ? needed : 2 * text->capacity;
        char *larger = from_pool(text->capacity);
        if (!larger) {
            fputs("istio-cni: out of memory\n", stderr);
            exit(1);
        }
        text->bytes = text->length ? memcpy(larger, text->bytes, text->length) : larger;
        text->bytes[text->length] = '\0';
    }
    return text->bytes + text->length;
}

void text_advance(struct text *text, size_t written)
{
    text->length += written;
    text->bytes[text->length] = '\0';
}

void text_append(struct text *text, const char *bytes, size_t length)
{
    memcpy(text_reserve(text, length), bytes, length);
    text_advance(text, length);
}

void text_add(struct text *text, const char *string)
{
    text_append(text, string, strlen(string));
}

const char *format(const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    int length = vsnprintf(NULL, 0, pattern, arguments);
    va_end(arguments);
    if (length < 0)
        return pattern;

    struct text text = {0};
    va_start(arguments, pattern);
    vsnprintf(text_reserve(&text, (size_t)length), (size_t)length + 1, pattern, arguments);
    va_end(arguments);
    return text.bytes;
}
