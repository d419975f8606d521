"""Adds and removes our entry. Edits splice the text, so every other byte stays as its owner wrote it."""

import json
import re
from collections.abc import Sequence

from cni_agent._install import jsontext
from cni_agent._install.netconf import Config, Json, plugin_field, plugin_spans

MARK_KEY = "cniAgentCopy"
"""Marks a list as our copy. It names the list itself too, since other programs copy whole configs into theirs."""
_STANDALONE_VERSION = "0.3.1"


def without_entry(config: Config, plugin_type: str) -> bytes:
    """A list with no plugin of this type. At least one other plugin must be in it."""
    return jsontext.encode(_splice(config, plugin_type, None))


def with_entry_last(config: Config, entry: Json) -> bytes:
    return jsontext.encode(_splice(config, entry["type"], entry))


def source_of(name: str, config: Config) -> str | None:
    """The file that this one was copied from, if we wrote it."""
    mark = config.root.get(MARK_KEY)
    return str(mark.get("source")) if isinstance(mark, dict) and mark.get("file") == name else None


def chained_copy(name: str, source_name: str, source: Config, plugin_type: str, *entry: Json) -> bytes:
    """Our own list, holding the source's plugins and then the entry, if one is given."""
    if source.is_list:
        root = dict(source.root)
    else:
        version = plugin_field(source.root, "cniVersion")
        root = {**({"cniVersion": version} if version else {}), "name": source.network or source_name}
    plugins = [p for p, kind in zip(source.plugins, source.chain, strict=True) if kind != plugin_type]
    return _render({**root, MARK_KEY: {"file": name, "source": source_name}, "plugins": [*plugins, *entry]})


def standalone(entry: Json, *, as_list: bool) -> bytes:
    header = {
        "cniVersion": entry.get("cniVersion", _STANDALONE_VERSION),
        "name": entry.get("name", entry["type"]),
    }
    return _render({**header, "plugins": [entry]} if as_list else {**header, **entry})


def _render(root: Json) -> bytes:
    return json.dumps(root, indent=2).encode() + b"\n"


def _splice(config: Config, plugin_type: str, entry: Json | None) -> str:
    text, spans = config.text, plugin_spans(config.text)
    kept = [index for index, kind in enumerate(config.chain) if kind != plugin_type]
    pieces = [text[: spans[0].start], text[spans[kept[0]].start : spans[kept[0]].end]]
    pieces += [text[spans[index - 1].end : spans[index].end] for index in kept[1:]]
    if entry is not None:
        pieces.append("," + _in_style_of(text, spans, entry))
    return "".join([*pieces, text[spans[-1].end :]])


def _in_style_of(text: str, spans: Sequence[jsontext.Span], entry: Json) -> str:
    """The entry with the line ends and indentation of the first plugin, and the space that precedes it."""
    before = text[: spans[0].start]
    lead = before[len(before.rstrip()) :]
    line = re.search(r"\r?\n([ \t]*)\Z", lead[-200:])
    if line is None:
        return " " + json.dumps(entry)
    step = "\t" if "\t" in line[1] else " " * max(len(line[1]) // 2, 1)
    return line[0] + json.dumps(entry, indent=step).replace("\n", line[0])
