"""Edits add or remove our entry and change nothing else."""

import json
import random

from cni_agent._install import edit, netconf

ENTRY = {"type": "istio-cni", "exclude_namespaces": ["a"]}


def parse(data):
    return netconf.parse(data, is_list=True)


def random_value(rng, depth=0):
    kinds = [None, True, 10**25, -0.5, "", 'a"]},\\', "plugins", "\u00e9\u2028\U0001f600", "istio-cni"]
    if depth < 3 and rng.random() < 0.4:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return items if rng.random() < 0.5 else dict(zip(["plugins", "type", "z"], items, strict=False))
    return rng.choice(kinds)


def random_list(rng, kinds):
    members = [("name", "n"), ("plugins", [{"x": random_value(rng), "type": kind} for kind in kinds])]
    members += [(f"k{index}", random_value(rng)) for index in range(rng.randrange(3))]
    rng.shuffle(members)
    text = json.dumps(dict(members), indent=rng.choice([None, 0, 2, 4, "\t"]), ensure_ascii=rng.random() < 0.5)
    return text.replace("\n", rng.choice(["\n", "\r\n"])).encode() + rng.choice([b"", b"\n"])


def test_adding_then_removing_gives_back_the_same_bytes():
    rng = random.Random(1)
    for _ in range(500):
        original = random_list(rng, rng.choices("abc", k=rng.randint(1, 3)))
        chained = edit.with_entry_last(parse(original), ENTRY)
        before = json.loads(original)
        assert list(json.loads(chained).items()) == list({**before, "plugins": [*before["plugins"], ENTRY]}.items())
        assert edit.without_entry(parse(chained), "istio-cni") == original


def test_old_entries_anywhere_give_way_to_one_at_the_end():
    rng = random.Random(2)
    for _ in range(300):
        kinds = ["a", *rng.choices(["b", "istio-cni"], k=rng.randint(1, 4))]
        rng.shuffle(kinds)
        original = random_list(rng, kinds)
        others = [plugin for plugin in json.loads(original)["plugins"] if plugin["type"] != "istio-cni"]
        assert json.loads(edit.with_entry_last(parse(original), ENTRY))["plugins"] == [*others, ENTRY]


def test_spellings_that_a_json_library_would_change_survive():
    original = b'{"plugins":[1],"name":"caf\xe9","plugins":[{"type":"a","n":1.10,"big":1E2,"s":"\\/"}]}'
    chained = edit.with_entry_last(parse(original), ENTRY)
    assert chained == original[:-2] + b", " + json.dumps(ENTRY).encode() + b"]}"
