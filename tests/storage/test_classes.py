"""One class for each example: a column of single strings that is named as labels."""

import json
import shutil
from pathlib import Path

import pytest

from shardio import InputError, ShardReader, ShardWarning, derive, write_shards
from shardio.write import unify
from tests.storage import stock_reader
from tests.storage.support import in_parts, read, refusal, run, write_parts
from tests.support import cat, files, write, write_jsonl

FIXTURE = Path(__file__).parent / "format2" / "dataset"
RECORDS = list(map(json.loads, (FIXTURE.parent / "records.jsonl").read_bytes().splitlines()))


def intents(*values):
    return [{"intent": value} for value in values]


def counts(path, name="intent"):
    vocab = ShardReader(path).vocab[name]
    return list(zip(vocab.words, vocab.counts, strict=True))


def version(path):
    return json.loads((path / "manifest.json").read_bytes())["version"]


def test_the_fixture_of_format_2_is_read_by_shardio_and_by_stock_libraries():
    assert read(FIXTURE) == cat(FIXTURE) == list(stock_reader.read(FIXTURE)) == RECORDS
    assert counts(FIXTURE) == [("weather", 2), ("music", 1)]
    assert counts(FIXTURE, "mood") == [("bad", 1), ("neutral", 0), ("good", 2)]
    assert "is OK" in run("verify", FIXTURE).stdout


@pytest.mark.parametrize("seed", [None, 1])
def test_classes_are_counted_over_parts_and_read_back_as_strings(tmp_path, seed):
    records = [*intents(None, None, "b", "", "c", "<unk>", "c", None), {}, {}, *intents("a", "c")]
    records = [{"n": number, **record} for number, record in enumerate(records)]
    out = write_parts(tmp_path / "out", in_parts(records, 2), labels="intent", shuffle_seed=seed)
    assert sorted(read(out), key=lambda record: record["n"]) == records
    assert counts(out) == [("c", 3), ("", 1), ("<unk>", 1), ("a", 1), ("b", 1)]
    assert version(out) == 2 and list(stock_reader.read(out)) == read(out)


def test_a_class_among_many_sparse_columns(tmp_path):
    records = [{f"field{number}": number} for number in range(40)] + intents("b", None, "a", "b")
    write_shards(records, tmp_path / "out", labels="intent", shuffle=True, workers=1)
    assert sorted(map(json.dumps, read(tmp_path / "out"))) == sorted(map(json.dumps, records))
    assert counts(tmp_path / "out") == [("b", 2), ("a", 1)]


def test_without_the_option_it_stays_a_string_and_the_command_line_mentions_the_option(tmp_path):
    records = [{"label": "ab"[n % 2], "topic": "xy"[n % 2], "id": str(n), "text": "long " * 30} for n in range(8)]
    source, out = write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out"
    for flags in (["--dry-run"], []):
        told = run("write", source, out, *flags).stderr
        assert "--labels label " in told and "--labels topic " in told and told.count("--labels") == 2
    assert version(out) == 1 and not ShardReader(out).vocab
    assert "--labels" not in run("write", source, out, "--append", "--labels", "label", "--labels", "topic").stderr
    assert "--labels" not in run("write", source, out, "--append").stderr
    assert counts(out, "label") == [("a", 12), ("b", 12)] and read(out) == records * 3


def test_an_append_keeps_ids_and_an_open_reader_keeps_its_counts(tmp_path):
    out = shutil.copytree(FIXTURE, tmp_path / "out")
    before, more = ShardReader(out), [*intents("alarm", None, "music", "music", "music"), {"mood": "neutral"}]
    write(out, more, append=True)
    assert counts(out) == [("weather", 2), ("music", 4), ("alarm", 1)] and read(out) == RECORDS + more
    assert list(before) == RECORDS and before.vocab["intent"].counts == (2, 1)


def test_merging_with_plain_strings_gives_the_bytes_of_one_write(tmp_path):
    first, second = intents("a", None, "b", "a"), intents("b", "b", "c")
    classes, plain = write(tmp_path / "classes", first, labels="intent"), write(tmp_path / "plain", second)
    run("merge", classes, plain, tmp_path / "out")
    assert files(tmp_path / "out") == files(write_parts(tmp_path / "whole", [first, second], labels="intent"))
    run("merge", plain, write(tmp_path / "set", first, labels={"intent": ["z", "b", "a"]}), tmp_path / "ordered")
    assert counts(tmp_path / "ordered") == [("z", 0), ("b", 3), ("a", 2), ("c", 1)]
    run("merge", tmp_path / "ordered", tmp_path / "again", "--labels", "intent=a,b,c")
    assert read(tmp_path / "again") == second + first
    assert "--labels intent=" in refusal("merge", tmp_path / "again", tmp_path / "set", tmp_path / "clash")


def test_empty_cells_are_not_made_a_class_in_silence(tmp_path):
    (tmp_path / "in.csv").write_text("text,intent\nhi there,a\nbye now,\nok go,\n")
    with pytest.warns(ShardWarning, match="'intent' is an empty string in 2 examples"):
        write_shards(tmp_path / "in.csv", tmp_path / "out", labels="intent", workers=1)


def test_a_class_outside_the_given_order_is_refused(tmp_path):
    with pytest.raises(InputError, match="not in the given order: 'c'"):
        write(tmp_path / "out", intents("a", "c"), labels={"intent": ["a", "b"]})


def test_a_value_that_is_no_string_is_refused_with_its_place(tmp_path):
    with pytest.raises(InputError, match="the input, example 3: field 'intent' holds 7"):
        write_parts(tmp_path / "out", [intents("a", "b"), intents(None, 7, "a")], labels="intent")


@pytest.mark.parametrize("value", [1, ["a"], [], {"a": 1}])
def test_an_append_never_turns_classes_into_something_else(tmp_path, value):
    out = write(tmp_path / "out", intents("a"), labels="intent")
    with pytest.raises(InputError, match="field 'intent' holds"):
        write(out, intents(value), append=True)
    assert counts(out) == [("a", 1)]


def test_too_many_classes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unify, "MAX_WORDS", 2)
    with pytest.raises(InputError, match="too many for labels"):
        write(tmp_path / "out", intents("a", "b", "c"), labels="intent")


def test_derive_keeps_the_ids_of_classes_unless_they_become_something_else(tmp_path):
    def change(record):
        return {"intent": "music", "mood": {"was": record.get("mood")}}

    out = derive(FIXTURE, change, version=1, cache_dir=tmp_path, workers=1)
    assert counts(out) == [("weather", 0), ("music", 5)] and read(out) == list(map(change, RECORDS))
