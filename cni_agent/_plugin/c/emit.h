/* Writing JSON. */
#ifndef EMIT_H
#define EMIT_H

#include "json.h"
#include "text.h"

/* Appends `prefix` as it is, then `string` in quotes. Bytes that are not UTF-8 become U+FFFD. */
void emit_string(struct text *out, const char *prefix, const char *string);

/* Appends `prefix`, then a scanned value byte for byte. */
void emit_raw(struct text *out, const char *prefix, struct json value);

#endif
