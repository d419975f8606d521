#include "json.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define REPLACEMENT_CHARACTER 0xFFFD
#define END (-1)

struct scanner {
    const char *at;
    const char *end;
    const char *fault;
};

static int peek(const struct scanner *s)
{
    return s->at < s->end ? (unsigned char)*s->at : END;
}

static bool take(struct scanner *s, int byte)
{
    if (peek(s) != byte)
        return false;
    s->at++;
    return true;
}

static bool reject(struct scanner *s, const char *fault)
{
    s->fault = peek(s) == END ? "unexpected end of input" : fault;
    return false;
}

static void skip_space(struct scanner *s)
{
    while (take(s, ' ') || take(s, '\n') || take(s, '\t') || take(s, '\r'))
        continue;
}

static int hex_digit(int byte)
{
    if (byte >= '0' && byte <= '9')
        return byte - '0';
    if (byte >= 'a' && byte <= 'f')
        return byte - 'a' + 10;
    if (byte >= 'A' && byte <= 'F')
        return byte - 'A' + 10;
    return -1;
}

/* What the letter after a backslash stands for, or 0. */
static char short_escape(int letter)
{
    switch (letter) {
    case '"': return '"';
    case '\\': return '\\';
    case '/': return '/';
    case 'b': return '\b';
    case 'f': return '\f';
    case 'n': return '\n';
    case 'r': return '\r';
    case 't': return '\t';
    default: return 0;
    }
}

static bool scan_escape(struct scanner *s)
{
    if (short_escape(peek(s))) {
        s->at++;
        return true;
    }
    if (!take(s, 'u'))
        return reject(s, "invalid escape");
    for (int i = 0; i < 4; i++, s->at++)
        if (hex_digit(peek(s)) < 0)
            return reject(s, "invalid \\u escape");
    return true;
}

static bool scan_string(struct scanner *s)
{
    if (!take(s, '"'))
        return reject(s, "expected a key in double quotes");
    while (!take(s, '"')) {
        if (peek(s) < ' ')
            return reject(s, "control character in a string");
        if (*s->at++ == '\\' && !scan_escape(s))
            return false;
    }
    return true;
}

static bool scan_digits(struct scanner *s)
{
    const char *first = s->at;
    while (peek(s) >= '0' && peek(s) <= '9')
        s->at++;
    return s->at > first || reject(s, "expected a digit");
}

static bool scan_number(struct scanner *s)
{
    take(s, '-');
    if (!take(s, '0') && !scan_digits(s))
        return false;
    if (take(s, '.') && !scan_digits(s))
        return false;
    if (!take(s, 'e') && !take(s, 'E'))
        return true;
    if (!take(s, '+'))
        take(s, '-');
    return scan_digits(s);
}

static bool scan_word(struct scanner *s, const char *word)
{
    for (; *word; word++)
        if (!take(s, *word))
            return reject(s, "expected true, false or null");
    return true;
}

static bool scan_value(struct scanner *s, int depth, struct json *value);

static bool scan_key(struct scanner *s, struct json *key)
{
    skip_space(s);
    *key = (struct json){JSON_STRING, s->at, NULL};
    if (!scan_string(s))
        return false;
    key->end = s->at;
    skip_space(s);
    return take(s, ':') || reject(s, "expected ':'");
}

static bool scan_container(struct scanner *s, int depth, char closer)
{
    if (depth > JSON_MAX_DEPTH)
        return reject(s, format("nested deeper than %d levels", JSON_MAX_DEPTH));
    s->at++;
    skip_space(s);
    if (take(s, closer))
        return true;
    do {
        struct json part;
        if ((closer == '}' && !scan_key(s, &part)) || !scan_value(s, depth, &part))
            return false;
    } while (take(s, ','));
    return take(s, closer) || reject(s, closer == '}' ? "expected ',' or '}'" : "expected ',' or ']'");
}

static enum json_type type_starting_with(int byte)
{
    switch (byte) {
    case '{': return JSON_OBJECT;
    case '[': return JSON_ARRAY;
    case '"': return JSON_STRING;
    case 't': return JSON_TRUE;
    case 'f': return JSON_FALSE;
    case 'n': return JSON_NULL;
    default: return byte == '-' || (byte >= '0' && byte <= '9') ? JSON_NUMBER : JSON_ABSENT;
    }
}

/* Consumes one value, which lies inside `depth` containers, and the space around it. */
static bool scan_value(struct scanner *s, int depth, struct json *value)
{
    bool valid;
    skip_space(s);
    value->type = type_starting_with(peek(s));
    value->start = s->at;
    switch (value->type) {
    case JSON_OBJECT: valid = scan_container(s, depth + 1, '}'); break;
    case JSON_ARRAY: valid = scan_container(s, depth + 1, ']'); break;
    case JSON_STRING: valid = scan_string(s); break;
    case JSON_NUMBER: valid = scan_number(s); break;
    case JSON_TRUE: valid = scan_word(s, "true"); break;
    case JSON_FALSE: valid = scan_word(s, "false"); break;
    case JSON_NULL: valid = scan_word(s, "null"); break;
    default: valid = reject(s, "expected a value");
    }
    value->end = s->at;
    if (valid)
        skip_space(s);
    return valid;
}

const char *json_parse(const struct text *document, struct json *root)
{
    if (!document->length)
        return "the input is empty";
    struct scanner s = {document->bytes, document->bytes + document->length, NULL};
    if (scan_value(&s, 0, root) && (peek(&s) == END || reject(&s, "text after the end of the value")))
        return NULL;
    return format("%s at byte %zu", s.fault, (size_t)(s.at - document->bytes) + 1);
}

/* Everything below reads spans that json_parse has accepted. */

struct json json_get(struct json object, const char *key)
{
    struct json found = {0}, name, value;
    if (object.type != JSON_OBJECT)
        return found;
    struct scanner s = {object.start + 1, object.end, NULL};
    while (scan_key(&s, &name) && scan_value(&s, 0, &value)) {
        if (json_equals(name, key))
            found = value;
        take(&s, ',');
    }
    return found;
}

bool json_next(struct json array, struct json *item)
{
    if (array.type != JSON_ARRAY)
        return false;
    struct scanner s = {item->end ? item->end : array.start + 1, array.end, NULL};
    skip_space(&s);
    take(&s, ',');
    return scan_value(&s, 0, item);
}

static uint32_t code_unit(const char *escape)
{
    uint32_t unit = 0;
    for (int i = 2; i < 6; i++)
        unit = unit << 4 | (uint32_t)hex_digit(escape[i]);
    return unit;
}

/* Consumes a \u escape, or the two that make a surrogate pair. */
static uint32_t decode_code_point(const char **at)
{
    uint32_t high = code_unit(*at);
    *at += 6;
    if (high < 0xD800 || high > 0xDFFF)
        return high;
    if (high > 0xDBFF || (*at)[0] != '\\' || (*at)[1] != 'u')
        return REPLACEMENT_CHARACTER;
    uint32_t low = code_unit(*at);
    if (low < 0xDC00 || low > 0xDFFF)
        return REPLACEMENT_CHARACTER;
    *at += 6;
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

static size_t encode_utf8(uint32_t point, char out[4])
{
    static const unsigned char lead[] = {0, 0x00, 0xC0, 0xE0, 0xF0};
    size_t length = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, point >>= 6)
        out[i] = (char)(0x80 | (point & 0x3F));
    out[0] = (char)(lead[length] | point);
    return length;
}

/* Consumes one byte or escape of a string, and returns how many bytes it stands for. */
static size_t decode_next(const char **at, char out[4])
{
    if (**at != '\\') {
        out[0] = *(*at)++;
        return 1;
    }
    if ((*at)[1] == 'u')
        return encode_utf8(decode_code_point(at), out);
    out[0] = short_escape((*at)[1]);
    *at += 2;
    return 1;
}

bool json_equals(struct json value, const char *string)
{
    if (value.type != JSON_STRING)
        return false;
    for (const char *at = value.start + 1; at < value.end - 1;) {
        char piece[4];
        size_t length = decode_next(&at, piece);
        for (size_t i = 0; i < length; i++, string++)
            if (!*string || *string != piece[i])
                return false;
    }
    return !*string;
}

struct text json_string(struct json value)
{
    struct text text = {0};
    text_reserve(&text, 0);
    if (value.type == JSON_STRING)
        for (const char *at = value.start + 1; at < value.end - 1;)
            text_advance(&text, decode_next(&at, text_reserve(&text, 4)));
    return text;
}

double json_number(struct json value, double otherwise)
{
    /* A delimiter or the document's final NUL follows the number, and stops strtod. */
    return value.type == JSON_NUMBER ? strtod(value.start, NULL) : otherwise;
}

bool json_given(struct json value)
{
    return value.type != JSON_ABSENT && value.type != JSON_NULL;
}
