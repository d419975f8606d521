"""Seeded JSON documents, whole and damaged, and Python's verdict on them."""

import json
import re

KEYS = ["a", "ab", "", "é", "😀", "a/b", '"\\']
_CHARACTERS = 'ab/"\\\b\f\n\r\t\0\x1f\x7f \x80é\u07ff\u0800\uffff😀\U0010ffff\ud800\udbff\udc00\udfff'
_NUMBERS = ["0", "-0", "7", "-12", "0.5", "1e3", "1E+2", "-2.5e-3", "1e999", "1e-999", "9" * 40]
_SPLINTERS = [
    *(bytes([byte]) for byte in b'{}[]:,"\\/ \t\n\r\f\0\x1f0123456789.eE+-ux\x80\xc0\xff'),
    *(b"\\u", b"\\ud83d", b"\\udc00", b"null", b"NaN", b"Infinity", b"\xef\xbb\xbf"),
    *(b"\xed\xa0\x80", b"\xe0\x80\x80", b"\xf0\x80\x80\x80", b"\xf4\x90\x80\x80", b"\xf0\x9f"),
]
REJECTED = object()

# Bytes that are not UTF-8 cross Python's parser as private-use characters, apart from escaped surrogates.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_SHIFT = 0xF0000 - 0xDC00
_STAND_INS = re.compile("[\U000f0080-\U000f00ff]")


def _string(rng, text):
    """`text` as a literal, with each character spelled in one of its ways."""

    def spell(character):
        units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        ways = ["".join(f"\\u{rng.choice([unit, unit.upper()])}" for unit in units)]
        if not "\ud800" <= character <= "\udfff":
            ways += [json.dumps(character, ensure_ascii=False)[1:-1]] * 2
        return rng.choice([*ways, "\\/"] if character == "/" else ways)

    return f'"{"".join(map(spell, text))}"'


def _value(rng, depth):
    def spaced(text):
        return rng.choice(["", "", " ", "\r\n\t"]) + text + rng.choice(["", "", " "])

    count = range(rng.randrange(5))
    match rng.randrange(0 if depth < 4 else 2, 5 if depth else 3):
        case 0:
            keys = (spaced(_string(rng, rng.choice([*KEYS, "a\0", "abc", "A"]))) for _ in count)
            return spaced("{" + spaced(",".join(f"{key}:{_value(rng, depth + 1)}" for key in keys)) + "}")
        case 1:
            return spaced("[" + spaced(",".join(_value(rng, depth + 1) for _ in count)) + "]")
        case 2:
            return spaced(_string(rng, rng.choices(_CHARACTERS, k=rng.randrange(6))))
        case 3:
            return spaced(rng.choice(_NUMBERS))
        case _:
            return spaced(rng.choice(["true", "false", "null"]))


def valid(rng):
    return _value(rng, 0).encode()


def mutated(rng, document):
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(document) + 1)
        document = document[:at] + rng.choice([b"", *_SPLINTERS]) + document[at + rng.randrange(3) :]
    return document


def parse(document):
    """Python's value, or REJECTED. As in Go, NaN is refused, and a string may hold bytes that are not UTF-8."""

    def refuse(constant):
        raise ValueError(constant)

    text = _NOT_UTF8.sub(lambda byte: chr(ord(byte[0]) + _SHIFT), document.decode(errors="surrogateescape"))
    try:
        return json.loads(text, parse_constant=refuse, parse_int=float)
    except ValueError:
        return REJECTED


def string_bytes(text):
    """The bytes of a string from `parse`. As in Go, half a surrogate pair becomes U+FFFD."""
    text = re.sub("[\ud800-\udfff]", "\ufffd", text)
    return _STAND_INS.sub(lambda byte: chr(ord(byte[0]) - _SHIFT), text).encode(errors="surrogateescape")
