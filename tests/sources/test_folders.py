"""Which files of a folder or a glob are read, and in which order."""

import gzip
import json
import os

import pytest

from shardio import ShardReader
from tests.sources.support import RECORDS, array, attempt, conll, converted, jsonl, refusal, save
from tests.support import cli, files, write


def examples(folder, names):
    for name in names:
        save(folder / name, array({"name": name}))
    return [{"name": name} for name in names]


@pytest.mark.parametrize("at_once", [2, 1000])
def test_files_come_in_natural_order(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr("shardio.storage.listing._SORT_AT_ONCE", at_once)
    names = ["1.json", "2.JSON", "03", "10.json.txt", "a-b.json", "a9/2.json", "a9/11.json", "A10/1.json", "b.json"]
    names += ["b1.json", "readme.json"]
    records = examples(tmp_path, names)
    assert converted(tmp_path) == records


def test_stray_files_change_nothing(tmp_path):
    records = examples(tmp_path, ["1.json", "2.json"])
    for name in (".DS_Store", "._1.json", "README.md", "README", "LICENSE.txt", "1.json~", ".git/a.json", "Thumbs.db"):
        save(tmp_path / name, "stray words\n")
    save(tmp_path / "notes.txt", "remember to relabel these\n")
    save(tmp_path / "plot.png", b"\x89PNG\r\n")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    result, found = attempt(tmp_path)
    assert found == records
    assert [name in result.stderr for name in ("notes.txt", "plot.png", "README")] == [True, True, False]


def test_text_is_data_where_there_is_nothing_else(tmp_path):
    for number in range(8):
        save(tmp_path / f"{number}.txt", f"book {number}\n")
    save(tmp_path / "README.txt", "about the books\n")
    books = [{"token": ["book", str(number)]} for number in range(8)]
    assert converted(tmp_path) == books
    save(tmp_path / "meta.json", '{"books": 8}')
    assert "--format" in refusal(tmp_path)
    assert converted(tmp_path, "--format", "text") == books


def test_sources_of_any_kind_are_joined_in_the_order_given(tmp_path):
    second = save(tmp_path / "a[1].conll.gz", gzip.compress(conll(RECORDS[1:2]).encode()))
    first, readme = save(tmp_path / "b.json", array(RECORDS[:1])), save(tmp_path / "README.md", "# Data\n")
    assert converted(first, readme, second, "-", input=jsonl(RECORDS[2:])) == RECORDS


def test_globs(tmp_path):
    records = examples(tmp_path, ["a/2.json", "a/10.json", "a/deep/1.json", "b/1.json"])
    assert converted(tmp_path / "*" / "*.json") == [*records[:2], records[3]]
    assert converted(tmp_path / "**") == converted(tmp_path / "*") == records
    assert "no file matches" in refusal(tmp_path / "*.conll")
    assert "No such file" in refusal(tmp_path / "a", tmp_path / "absent.json")


@pytest.mark.parametrize("content", ['{"name": ', "", "null", bytes(100)])
def test_a_bad_file_is_named_and_can_be_skipped(tmp_path, content):
    records = examples(tmp_path, ["1.json", "3.json"])
    save(tmp_path / "2.json", content)
    assert "2.json" in refusal(tmp_path)
    result, found = attempt(tmp_path, "--skip-bad")
    assert found == records
    assert "2.json" in result.stderr and "Skipped 1 bad record" in result.stderr


def test_each_small_file_counts_its_own_lines(tmp_path):
    save(tmp_path / "1.jsonl", jsonl(RECORDS))
    save(tmp_path / "2.jsonl", jsonl(RECORDS) + "oops\n")
    assert "2.jsonl, line 4" in refusal(tmp_path)


def test_datasets_are_not_taken_for_input(tmp_path):
    records = examples(tmp_path, ["1.json"])
    write(tmp_path / "older", RECORDS)
    for _ in range(2):
        assert cli("write", tmp_path, tmp_path / "out", "--overwrite").exit_code == 0
        assert list(ShardReader(tmp_path / "out")) == records
    assert "already a shardio dataset" in refusal(tmp_path / "out")


def test_many_files_give_the_same_bytes_on_any_number_of_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("shardio.sources.split.PART_BYTES", 20_000)
    for number in range(45):
        save(tmp_path / "in" / f"{number}.json", json.dumps({"n": number}))
    for workers in (1, 3):
        assert cli("write", tmp_path / "in", tmp_path / str(workers), "--workers", workers).exit_code == 0
    assert files(tmp_path / "1") == files(tmp_path / "3")
    assert [record["n"] for record in ShardReader(tmp_path / "3")] == list(range(45))


@pytest.mark.parametrize("pattern", ["**", "**/*", "**/*.json", "**/**/*.json", "*/**"])
def test_a_glob_gives_each_data_file_once(tmp_path, pattern):
    records = examples(tmp_path, ["a/1.json", "a/b/2.json", "c/manifest.json"])
    examples(tmp_path, ["__MACOSX/a/1.json"])
    write(tmp_path / "a" / "older", RECORDS)
    (tmp_path / "c" / "loop").symlink_to(tmp_path / "c")
    for _ in range(2):
        assert cli("write", tmp_path / pattern, tmp_path / "out", "--overwrite").exit_code == 0
        assert list(ShardReader(tmp_path / "out")) == records


def test_a_glob_may_match_folders_at_any_depth(tmp_path):
    records = examples(tmp_path, ["a/train/1.json", "a/train/train/1.json", "b/c/train/1.json", "b/dev/1.json"])
    assert converted(tmp_path / "**" / "train") == records[:3]


@pytest.mark.parametrize(("name", "content"), [("x.json", '{"version":1}'), ("c.txt", '{"quoted" words\n')])
def test_one_json_file_among_texts_asks_for_the_format(tmp_path, name, content):
    save(tmp_path / "a.txt", "one\n"), save(tmp_path / "b.txt", "two\n"), save(tmp_path / name, content)
    assert "--format" in refusal(tmp_path)
    lines = ["one", "two", content] if name == "c.txt" else ["one", "two"]
    assert converted(tmp_path, "--format", "text") == [{"token": line.split()} for line in lines]


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", jsonl), ("a.json", array), ("a.txt", conll)])
def test_notes_beside_one_data_file_change_nothing(tmp_path, name, form):
    save(tmp_path / name, form(RECORDS))
    for note in ("notes.txt", "TODO", "sources.txt", "README.txt"):
        save(tmp_path / note, "a few words on the data\n")
    save(tmp_path / "more notes.txt", "name,done\nfirst,yes\nsecond,no\n")
    assert converted(tmp_path) == RECORDS


def test_a_licence_among_texts_gets_a_notice(tmp_path):
    save(tmp_path / "law.txt", "one\n"), save(tmp_path / "license.txt", "two\n")
    result, found = attempt(tmp_path)
    assert found == [{"token": ["one"]}] and "license.txt" in result.stderr


@pytest.mark.parametrize(
    ("name", "content"), [("part-1", bytes(500)), ("part-1", "some words\n"), ("b.jsonl.gz", ""), ("b.jsonl", None)]
)
def test_a_file_that_should_be_data_and_is_not_is_a_bad_record(tmp_path, name, content):
    save(tmp_path / "part-0", jsonl(RECORDS[:1])), save(tmp_path / "part-2", jsonl(RECORDS[1:]))
    save(tmp_path / "part-3", "")
    if content is None:
        (tmp_path / name).symlink_to(tmp_path / "gone")
    else:
        save(tmp_path / name, content)
    error = refusal(tmp_path).splitlines()[-1]
    assert name in error and "--skip-bad" in error
    result, found = attempt(tmp_path, "--skip-bad")
    assert found == RECORDS and "Skipped 1 bad record" in result.stderr


def test_a_file_beside_its_compressed_copy_is_refused(tmp_path):
    plain = save(tmp_path / "a.jsonl", jsonl(RECORDS))
    packed = save(tmp_path / "a.jsonl.gz", gzip.compress(plain.read_bytes()))
    assert "copies of one file" in refusal(tmp_path)
    assert converted(tmp_path / "*.gz") == RECORDS and converted(plain, packed) == RECORDS * 2


@pytest.mark.parametrize("name", ["metadata.json", "label2id.json", "whatever.json"])
@pytest.mark.parametrize("data", [["1.json", "2.json"], ["one.json", "two.json"]])
def test_an_object_that_shares_no_field_is_left_out_with_a_notice(tmp_path, name, data):
    records = examples(tmp_path, data)
    save(tmp_path / name, '{"O": 0}')
    result, found = attempt(tmp_path)
    assert found == records and name in result.stderr
    save(tmp_path / name, '{"O": 0, "name": "an example"}')
    assert len(converted(tmp_path)) == 3


def test_a_partition_column_gets_one_notice(tmp_path):
    records = examples(tmp_path, ["lang=de/1.json", "lang=en/1.json"])
    result, found = attempt(tmp_path)
    assert found == records and result.stderr.count("partition column 'lang'") == 1
