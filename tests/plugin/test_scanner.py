"""The plugin's JSON scanner against Python's `json`, under AddressSanitizer and UBSan."""

import json
import random
import re
import struct
import subprocess
from pathlib import Path

import pytest

from tests.plugin import documents


@pytest.fixture(scope="module")
def scan(sanitize):
    program = sanitize(Path(__file__).with_name("describe_json.c"))

    def run(inputs):
        framed = b"".join(struct.pack("I", len(document)) + document for document in inputs)
        done = subprocess.run([program, *documents.KEYS], input=framed, capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return [json.loads(line.decode()) for line in done.stdout.splitlines()]

    return run


def described(value):
    """What describe_json.c should print for a value."""
    if value is documents.REJECTED:
        return "rejected"
    if isinstance(value, dict):
        return {"members": [described(value[key]) if key in value else "absent" for key in documents.KEYS]}
    if isinstance(value, list):
        return [described(item) for item in value]
    if isinstance(value, str):
        data = documents.string_bytes(value)
        emitted = re.sub("[\udc80-\udcff]", "\ufffd", data.partition(b"\0")[0].decode(errors="surrogateescape"))
        return {"hex": data.hex(), "emitted": emitted, "equals": b"\0" not in data}
    return f"{value:.17g}" if isinstance(value, float) else value


def agreed_rejections(scan, inputs):
    results = scan(inputs)
    for document, result in zip(inputs, results, strict=True):
        assert result == described(documents.parse(document)), document
    return results.count("rejected")


@pytest.mark.parametrize("seed", range(2))
def test_valid_documents_give_pythons_values(scan, seed):
    rng = random.Random(seed)
    assert agreed_rejections(scan, [documents.valid(rng) for _ in range(1500)]) == 0


@pytest.mark.parametrize("seed", range(2))
def test_mutated_documents_get_pythons_verdict(scan, seed):
    rng = random.Random(seed)
    originals = [documents.valid(rng) for _ in range(500)]
    inputs = [documents.mutated(rng, document) for document in originals * 20]
    assert 0.5 < agreed_rejections(scan, inputs) / len(inputs) < 0.95


def test_every_truncation_gets_pythons_verdict(scan):
    rng = random.Random(0)
    inputs = [whole[:cut] for whole in (documents.valid(rng) for _ in range(150)) for cut in range(len(whole))]
    assert agreed_rejections(scan, inputs) > 1000


def test_near_misses_are_rejected(scan):
    inputs = b"01 - 1. .5 +1 1e 1e+ 0x1 [1,] [,1] {,} {a:1} {1:1} {}{} [} tru nulll NaN -Infinity 'a'".split()
    inputs += [b'{"a":1,}', b'{"a"}', b'"\\x"', b'"\\u12"', b'"\n"', b"{}\0", b"\xef\xbb\xbf{}", b"", b" "]
    assert agreed_rejections(scan, inputs) == len(inputs)


@pytest.mark.parametrize(("opener", "closer"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_nesting_stops_after_64_levels(scan, opener, closer):
    results = scan([opener * depth + b"0" + closer * depth for depth in (64, 65, 200_000)])
    assert [result == "rejected" for result in results] == [False, True, True]
