#include "emit.h"

/* The length of the well-formed UTF-8 sequence at `at`, or 0. The second byte's range rules out
 * overlong forms, surrogates and values past U+10FFFF. */
static size_t utf8_length(const unsigned char *at)
{
    if (at[0] < 0x80)
        return 1;
    unsigned low = at[0] == 0xE0 ? 0xA0 : at[0] == 0xF0 ? 0x90 : 0x80;
    unsigned high = at[0] == 0xED ? 0x9F : at[0] == 0xF4 ? 0x8F : 0xBF;
    if (at[0] < 0xC2 || at[0] > 0xF4 || at[1] < low || at[1] > high)
        return 0;
    size_t length = at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
    for (size_t i = 2; i < length; i++)
        if ((at[i] & 0xC0) != 0x80)
            return 0;
    return length;
}

void emit_string(struct text *out, const char *prefix, const char *string)
{
    static const char hex[] = "0123456789abcdef";
    text_add(out, prefix);
    text_add(out, "\"");
    for (const unsigned char *at = (const unsigned char *)string; *at;) {
        size_t length = utf8_length(at);
        if (!length)
            text_add(out, "\\ufffd");
        else if (*at == '"' || *at == '\\')
            text_append(out, (char[]){'\\', (char)*at}, 2);
        else if (*at < ' ')
            text_append(out, (char[]){'\\', 'u', '0', '0', hex[*at >> 4], hex[*at & 15]}, 6);
        else
            text_append(out, (const char *)at, length);
        at += length ? length : 1;
    }
    text_add(out, "\"");
}

void emit_raw(struct text *out, const char *prefix, struct json value)
{
    text_add(out, prefix);
    text_append(out, value.start, (size_t)(value.end - value.start));
}
