/* Prints one line of JSON for each document on stdin: what the scanner makes of it.
 * A document is a 32-bit length and that many bytes. Objects are searched for the keys in argv. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "emit.h"
#include "json.h"

static char **keys;

static void describe_string(struct json value)
{
    struct text decoded = json_string(value), emitted = {0};
    printf("{\"hex\":\"");
    for (size_t i = 0; i < decoded.length; i++)
        printf("%02x", (unsigned char)decoded.bytes[i]);
    emit_string(&emitted, "\",\"emitted\":", decoded.bytes);
    printf("%s,\"equals\":%d}", emitted.bytes, json_equals(value, decoded.bytes));
}

static void describe(struct json value)
{
    const char *comma = "";
    switch (value.type) {
    case JSON_OBJECT:
        printf("{\"members\":[");
        for (char **key = keys; *key; key++, comma = ",") {
            printf("%s", comma);
            describe(json_get(value, *key));
        }
        printf("]}");
        break;
    case JSON_ARRAY:
        printf("[");
        for (struct json item = {0}; json_next(value, &item); comma = ",") {
            printf("%s", comma);
            describe(item);
        }
        printf("]");
        break;
    case JSON_STRING: describe_string(value); break;
    case JSON_NUMBER: printf("\"%.17g\"", json_number(value, 0)); break;
    case JSON_TRUE: printf("true"); break;
    case JSON_FALSE: printf("false"); break;
    case JSON_NULL: printf("null"); break;
    case JSON_ABSENT: printf("\"absent\""); break;
    }
}

int main(int count, char **arguments)
{
    (void)count;
    keys = arguments + 1;
    for (uint32_t length; fread(&length, sizeof length, 1, stdin) == 1; printf("\n")) {
        struct text document = {calloc(length + 1, 1), length, length + 1}; /* no slack to hide an overrun */
        struct json root;
        if (fread(document.bytes, 1, length, stdin) != length)
            return 1;
        if (json_parse(&document, &root))
            printf("\"rejected\"");
        else
            describe(root);
        free(document.bytes);
    }
    return 0;
}
