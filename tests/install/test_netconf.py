"""Which files a runtime would load, and the message for those it would not."""

import pytest

from cni_agent._install import netconf
from cni_agent._install.jsontext import MAX_BYTES, InvalidConfig

LIST = '{"name": "n", "plugins": [{"type": "a"}]}'


def nested(depth):
    return '{"type": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.conflist", b"", "a.conflist:1:1: the file is empty"),
        ("a.conflist", b"\xef\xbb\xbf" + LIST.encode(), "a.conflist:1:1: starts with a UTF-8 byte order mark"),
        ("a.conflist", LIST.encode("utf-16"), "starts with a UTF-16 byte order mark"),
        ("a.conflist", LIST.encode("utf-16-le"), "holds NUL bytes"),
        ("a.conflist", b'{"name": "n",\n "plugins": [', "a.conflist:2:14: not valid JSON: the file ends too early"),
        ("a.conflist", b'{\n  // why\n  "name": "n"}', "a.conflist:2:3: not valid JSON: comments are not allowed"),
        ("a.conf", b'{"type": "a",}', "comma"),
        ("a.conf", "{\u201ctype\u201d: 1}".encode(), "(found '\\u201c')"),
        ("a.conf", b'{"type": "a"} {}', "a.conf:1:15: not valid JSON: extra data"),
        ("a.conf", b'{"type": "NaN", "mtu": NaN}', "a.conf:1:24: not valid JSON: not a finite number"),
        ("a.conf", b'{"type": "a", "mtu": 1' + b"0" * 5000 + b"}", "not a finite number"),
        ("a.conf", b"[]", "the top level must be a JSON object"),
        ("a.conf", LIST.encode(), "a.conf:1:26: a list of plugins is loaded only from a file named *.conflist"),
        ("a.json", b'{"name": "n"}', 'the config has no "type"'),
        ("a.conflist", b'{"type": "a"}', "a single plugin belongs in a *.conf file"),
        ("a.conflist", b'{"plugins": [{"type": "a"}]}', 'the list has no "name"'),
        ("a.conflist", b'{"name": "n", "plugins": []}', '1:26: "plugins" must be a list of at least one plugin'),
        ("a.conflist", b'{"name": "n", "plugins": [{"type": "a"},\n{}]}', '2:1: plugin 2 has no "type"'),
        ("a.conflist", b'{"name": "n", "plugins": [7]}', "plugin 1 must be a JSON object"),
        ("a.conflist", b'{"name": "n", "cniVersion": 1.0, "plugins": [1]}', '"cniVersion" must be a string'),
        ("a.conf", b'{"type": "a", "capabilities": {"x": "true"}}', '1:31: "capabilities" of the config must be'),
        ("a.conf", b'{"type": "a", "dns": {"nameservers": "192.0.2.1"}}', '"dns" of the config must be'),
        ("a.conflist", b'{"name": "n", "cniVersions": ["new"], "plugins": [1]}', '"cniVersions" must be'),
        ("a.conf", nested(65).encode(), "a.conf:1:83: nested deeper than the limit of 64"),
        ("a.conf", b"[" * MAX_BYTES, "nested deeper than the limit of 64"),
        ("a.conf", b" " * (MAX_BYTES + 1), "a.conf: larger than the limit of 4 MiB"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_an_invalid_file_is_named_with_position_and_cause(name, data, message):
    with pytest.raises(InvalidConfig) as caught:
        netconf.parse_named(name, data)
    assert message in caught.value.located(name)


@pytest.mark.parametrize(
    "data",
    [
        nested(64).encode(),
        b'{"type": "a", "note": "' + b"[" * 100 + b'"}',
        b'{"Type": "a"}',
        b'{"type": "b", "type": "a"}',
        b'{"type": "a", "note": "caf\xe9", "ipam": null}',
        b'\r\n\t{"type"\r\n:\r\n"\\u0061"}\r\n',
    ],
)
def test_what_runtimes_tolerate_is_valid(data):
    assert netconf.parse_named("a.conf", data).chain == ["a"]
