/* A JSON scanner that builds no tree: json_parse checks a document once, and values are spans of it. */
#ifndef JSON_H
#define JSON_H

#include <stdbool.h>
#include <stddef.h>

#include "text.h"

#define JSON_MAX_DEPTH 64

enum json_type { JSON_ABSENT, JSON_NULL, JSON_FALSE, JSON_TRUE, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT };

struct json {
    enum json_type type;
    const char *start;
    const char *end;
};

/* Returns NULL and sets `root`, or returns what is wrong and where. */
const char *json_parse(const struct text *document, struct json *root);

/* The member named `key`, the last if there are several. Absent if `object` is not an object. */
struct json json_get(struct json object, const char *key);

/* Steps `item`, which starts as {0}, through an array. */
bool json_next(struct json array, struct json *item);

/* Whether `value` is a string that decodes to `string`. */
bool json_equals(struct json value, const char *string);

/* A string's decoded bytes; empty for any other type. Half a surrogate pair becomes U+FFFD. */
struct text json_string(struct json value);

/* A number's value; `otherwise` for any other type. */
double json_number(struct json value, double otherwise);

/* Whether there is a value other than null. */
bool json_given(struct json value);

#endif
