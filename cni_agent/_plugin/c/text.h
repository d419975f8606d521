/* Byte strings. They may hold NUL, and always end with one more. */
#ifndef TEXT_H
#define TEXT_H

#include <stddef.h>

/* Starts as {0}. The program lives for one call, so memory is left for exit to free. */
struct text {
    char *bytes;
    size_t length;
    size_t capacity;
};

/* Makes room for `more` bytes and returns where they go. Follow it with text_advance. */
char *text_reserve(struct text *text, size_t more);
void text_advance(struct text *text, size_t written);
void text_append(struct text *text, const char *bytes, size_t length);
void text_add(struct text *text, const char *string);

/* A new string, as printf would write it. */
__attribute__((format(printf, 1, 2))) const char *format(const char *pattern, ...);

#endif
