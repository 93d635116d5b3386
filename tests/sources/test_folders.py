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
    monkeypatch.setattr("shardio.sources.folders._SORT_AT_ONCE", at_once)
    names = ["1.json", "2.JSON", "03", "10.json.txt", "a9/2.json", "a9/11.json", "A10/1.json", "b.json", "readme.json"]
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
    monkeypatch.setattr("shardio.sources.bundles.PART_BYTES", 20_000)
    for number in range(45):
        save(tmp_path / "in" / f"{number}.json", json.dumps({"n": number}))
    for workers in (1, 3):
        assert cli("write", tmp_path / "in", tmp_path / str(workers), "--workers", workers).exit_code == 0
    assert files(tmp_path / "1") == files(tmp_path / "3")
    assert [record["n"] for record in ShardReader(tmp_path / "3")] == list(range(45))
