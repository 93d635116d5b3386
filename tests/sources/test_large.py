"""Input of several parts, and input past the limits."""

import gzip
import os
import sys

import pytest
import zstandard

from shardio import ShardReader, StorageError, write_shards
from tests.sources.support import FORMS, RECORDS, array, converted, expected, jsonl, refusal, save
from tests.support import cli, files, python

# Long tokens fill two parts with few records.
LONG = [*RECORDS, *({"token": [f"w{n}", "é" * 5000], "tag": ["O", "B-X"]} for n in range(900))]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_and_a_stream_of_it_give_the_same_dataset(tmp_path, form):
    data = form(LONG).encode()
    assert cli("write", save(tmp_path / "in", data), tmp_path / "a", "--workers", 2).exit_code == 0
    assert cli("write", "-", tmp_path / "b", "--workers", 1, input=zstandard.compress(data)).exit_code == 0
    assert list(ShardReader(tmp_path / "a")) == expected(form, LONG)
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.parametrize("form", FORMS)
def test_lines_are_counted_across_parts(tmp_path, form):
    data = form(LONG).encode().replace(b"w890", b"\xff")
    line = data[: data.index(b"\xff")].count(b"\n") + 1
    assert f"line {line}: not UTF-8" in refusal(save(tmp_path / "in", data), "--workers", 1)


def test_records_are_counted_across_parts():
    assert f"record {len(LONG) + 1}: " in refusal("-", "--workers", 1, input=array([*LONG, 7], None))


@pytest.mark.parametrize(
    ("first", "second", "record"),
    [
        ({"encoding": "cp1252"}, {"encoding": "cp1251"}, {"token": ["й"], "tag": ["O"]}),
        ({"encoding": "cp1252"}, {"encoding": "cp1252", "rename": {"tag": "y"}}, {"token": ["é"], "y": ["O"]}),
        ({"encoding": "cp1252"}, {"encoding": "cp1252", "fields": "tag"}, {"tag": ["O"]}),
    ],
)
def test_parts_staged_under_other_options_are_not_reused(tmp_path, monkeypatch, first, second, record):
    path = save(tmp_path / "a.jsonl", b'{"token":["\xe9"],"tag":["O"]}\n')
    interrupt(monkeypatch, path, tmp_path / "out", **first)
    write_shards(path, tmp_path / "out", **second)
    assert list(ShardReader(tmp_path / "out")) == [record]


def test_parts_staged_from_a_file_since_edited_are_not_reused(tmp_path, monkeypatch):
    path = save(tmp_path / "in" / "1.json", '{"a": 1}')
    interrupt(monkeypatch, path.parent, tmp_path / "out")
    save(path, '{"a": 2}')
    write_shards(path.parent, tmp_path / "out")
    assert list(ShardReader(tmp_path / "out")) == [{"a": 2}]


@pytest.mark.parametrize(
    ("contents", "first", "second"),
    [
        (['{"text": "a b", "x": [[0, 1, "X"]], "y": []}\n'], {"spans": "x"}, {"spans": "y"}),
        (["a b\n", "O B-X\n"], {"parallel": "token,tag"}, {"parallel": "words,tags"}),
        (["m,n,word,tag\n1,1,a,O\n1,1,b,O\n1,2,c,B-X\n"], {"group_by": "m"}, {"group_by": "n"}),
        (["a/N|X b/V|Y\n"], {"separator": "/"}, {"separator": "|"}),
    ],
)
def test_a_write_is_resumed_only_under_the_same_layout(tmp_path, monkeypatch, contents, first, second):
    paths = [save(tmp_path / str(number), content) for number, content in enumerate(contents)]
    for name, options in {"same": first, "other": second}.items():
        interrupt(monkeypatch, paths, tmp_path / name, **first)
        flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
        assert ("Resumed" in cli("write", *paths, tmp_path / name, *flags).stderr) == (options is first)
        assert list(ShardReader(tmp_path / name)) == converted(*paths, *flags)


def interrupt(monkeypatch, source, out, **options):
    """Fill the disk when all is staged."""
    replace = os.replace

    def failing(old, new):
        if os.path.dirname(new) == str(out) and new.endswith(".shard"):
            raise OSError(28, "No space left on device")
        replace(old, new)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(os, "replace", failing)
        write_shards(source, out, **options)
    assert files(out)


@pytest.mark.parametrize("form", [jsonl, array])
def test_a_book_is_an_ordinary_example(form):
    book = {"token": ["a", "long", "old", "book"] * 250_000, "tag": ["O"] * 1_000_000}
    assert converted("-", "--workers", 1, input=form([book])) == [book]


MEASURED = """
import atexit, re, sys
from shardio.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(
    ("start", "compress"),
    [(b'{"a":1}\n{"a":"', zstandard.compress), (b'[{"a":1},\n{"a":"', gzip.compress)],
    ids=["line", "array"],
)
def test_a_decompression_bomb_is_refused_in_bounded_memory(tmp_path, start, compress):
    path = save(tmp_path / "bomb", compress(start) + compress(b"a" * (4 << 20)) * 1000)
    done = python("-c", MEASURED, "write", path, tmp_path / "out", "--skip-bad", check=False)
    assert done.returncode == 1
    assert done.stderr == f"Error: {path}, line 2: the record is larger than the limit of 256 MiB\n"
    assert int(done.stdout) < 450_000  # KB


def test_a_huge_line_in_a_plain_file_is_refused(tmp_path):
    path = save(tmp_path / "a.jsonl", jsonl(LONG))
    os.truncate(path, 10 << 30)
    assert f"line {len(LONG) + 1}: the record is larger" in refusal(path, "--workers", 1)


@pytest.mark.parametrize("depth", [300, 5000, 1_000_000])
@pytest.mark.parametrize("layout", ['{"a":1}\n{"a":%s}\n', '[{"a":1},\n{"a":%s}]'])
def test_deep_nesting_is_refused(layout, depth):
    message = refusal("-", input=layout % ("[" * depth + "]" * depth))
    assert "line 2: " in message and "nested more than 250 deep" in message
