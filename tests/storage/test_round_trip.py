"""Arbitrary records come back exactly, however they were split and joined."""

import json
import os

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from shardio import ShardDataset, ShardReader
from shardio.write import unify
from tests.storage import stock_reader
from tests.storage.forge import Forgery
from tests.storage.support import exact, in_parts, read, refusal, run, trials, write_parts
from tests.support import write, write_jsonl

INTS = st.sampled_from([0, 1, -1, 255, 256, -129, 65536, 2**31, 2**32, 2**53 + 1, -(2**63), 2**63, 2**64 - 1])
INTS = st.integers(-5, 300) | INTS
WORDS = st.sampled_from(["a", "b", "", "<unk>", "<pad>"]) | st.text(max_size=3)
NUMBERS = [INTS, st.floats(), st.floats(width=32) | st.integers(-9, 9), st.booleans()]
ANY = st.recursive(
    st.one_of(st.none(), WORDS, *NUMBERS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
TYPES = [
    *NUMBERS,
    *(st.lists(item, max_size=4) for item in (*NUMBERS, WORDS, WORDS, WORDS)),
    *(st.lists(st.lists(item, min_size=width, max_size=width), max_size=2) for item in NUMBERS for width in (1, 2)),
    st.just([]),
    ANY,
]


@st.composite
def parts(draw):
    """A column mostly keeps one type within a part, as typed arrays need, and often changes it between parts."""
    types, result = {}, []
    for _ in range(draw(st.integers(1, 4))):
        for name in draw(st.lists(st.sampled_from(["a", "b", "é\n", "", "labels"]), max_size=3)):
            types[name] = draw(st.sampled_from(TYPES))
        fields = {name: st.one_of(values, values, values, st.none()) for name, values in types.items()}
        record = st.fixed_dictionaries(fields) | st.fixed_dictionaries({}, optional=fields)
        result.append(draw(st.lists(record, min_size=1, max_size=4)))
    return result


def through_parts(out, parts, size):
    write_parts(out, parts, shard_size=size)


def through_appends(out, parts, size):
    for part in parts:
        write(out, part, append=True, shard_size=size)


def through_a_merge(out, parts, size):
    run("merge", *(write(out.with_name(str(n)), part) for n, part in enumerate(parts)), out, "--shard-size", size)


def through_a_shuffle(out, parts, size):
    write_parts(out, parts, shard_size=size, shuffle_seed=0)


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("route", [through_parts, through_appends, through_a_merge, through_a_shuffle])
@settings(max_examples=trials(200) // 10, phases=[Phase.explicit, Phase.generate])  # shrinking takes minutes
@given(parts=parts(), size=st.sampled_from([1, 150, 10**6]))
@example(parts=[[{"a": [2**53 + 1]}], [{"a": [0.5]}]], size=10**6)
@example(parts=[[{"a": None}], [{"a": []}], [{"a": [[1, 2]]}], [{"a": [[0.5, -0.0]]}], [{"a": "x"}]], size=10**6)
@example(parts=[[{}], [{"a": ["<pad>", "<unk>"]}], [{"a": [1]}]], size=10**6)
def test_records_come_back_exactly(tmp_path_factory, route, parts, size):
    out = tmp_path_factory.mktemp("trip") / "out"
    route(out, parts, size)
    arrange = sorted if route is through_a_shuffle else list
    expected = arrange(exact(record for part in parts for record in part))
    assert arrange(exact(read(out))) == expected
    assert arrange(exact(stock_reader.read(out))) == expected
    run("verify", out)


def test_a_book_of_a_million_tokens(tmp_path):
    words = [f"w{number % 30_011}" for number in range(1_000_000)]
    records = [{"token": ["a"]}, {"token": words}, {"token": []}]
    run("merge", write_parts(tmp_path / "a", [records], shuffle_seed=3), tmp_path / "out", "--shard-size", "100KB")
    assert sorted(read(tmp_path / "out"), key=lambda r: len(r["token"])) == [records[2], records[0], records[1]]
    assert json.loads(run("inspect", tmp_path / "out", "--json").stdout)["tokens"] == 1_000_001
    run("verify", tmp_path / "out")


UNIQUE = [{"id": f"doc-{number}", "urls": [f"u{number}", f"v{number}"], "token": ["a"]} for number in range(3000)]


def test_unique_strings_keep_a_dictionary_up_to_the_limit(tmp_path):
    out = write_parts(tmp_path / "out", in_parts(UNIQUE, 1000))
    assert read(out) == UNIQUE and len(ShardReader(out).vocab["urls"]) == 6002


@pytest.mark.parametrize("limit", ["MAX_WORDS", "MAX_WORD_TEXT"])
def test_past_the_limit_they_are_plain_strings(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(unify, limit, 1000)
    out = write(tmp_path / "out", UNIQUE[:50])
    assert "urls" in ShardReader(out).vocab
    notice = run("write", write_jsonl(tmp_path / "in.jsonl", UNIQUE[50:]), out, "--append").stderr
    assert "'urls'" in notice and "plain strings" in notice
    assert read(out) == UNIQUE and list(ShardReader(out).vocab) == ["token"]
    assert next(iter(ShardDataset(out, shuffle=False)))["urls"] == ["u0", "v0"]


def test_names_reach_the_terminal_as_text(tmp_path):
    name = "[bold]:smile:\x1b[2J\x9b\u202e"
    out = write(tmp_path / "[red]\x1b[1m", [{name: [name]}])
    shown = run("inspect", out).output + run("verify", out).output + run("merge", out, out / "copy").output
    forgery = Forgery(out)
    forgery.blocks[0][0]["type"] = name
    forgery.save(out)
    shown += refusal("verify", out)
    assert "[red]" in shown and "[bold]:smile:" in shown and not set("\x1b\x9b\u202e") & set(shown)
