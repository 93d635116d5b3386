"""With an executor, parts only describe the input, and the workers read it."""

import gzip
import io
import json
import pickle
import random
import re
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from shardio import InputError, ShardWarning, write_shards
from shardio.sources.options import SourceOptions
from shardio.sources.parts import subparts
from shardio.sources.source import InputSource
from tests.sources.support import FORMS, RECORDS, array, conll, jsonl, save
from tests.support import files

pytestmark = pytest.mark.integration
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

_noise = random.Random(0)
LONG = [*RECORDS, *({"token": [f"w{n}", _noise.randbytes(5000).hex()], "tag": ["O", "B-X"]} for n in range(2000))]


def table(form, records=LONG, rows=100, **options):
    sink, whole = io.BytesIO(), pa.Table.from_pylist(records)
    if form == "parquet":
        pq.write_table(whole, sink, row_group_size=rows, **options)
    else:
        with (pa.ipc.new_file if form == "file" else pa.ipc.new_stream)(sink, whole.schema) as writer:
            writer.write_table(whole, rows)
    return sink.getvalue()


def packed(data):
    return gzip.compress(data, 1)


def each(name, make, count=50):
    return {name.format(n): make(LONG[n : n + count]) for n in range(0, len(LONG), count)}


# Each function gives the names and contents of the files in a folder.
INPUTS = {
    **{form.__name__: lambda form=form: {"data": form(LONG)} for form in FORMS},
    **{form: lambda form=form: {"data": table(form)} for form in ("parquet", "file", "stream")},
    "one row group": lambda: {"a.parquet": table("parquet", rows=len(LONG))},
    "gzip": lambda: {"a.jsonl.gz": packed(jsonl(LONG).encode())},
    "gzip of a table": lambda: {"a.parquet.gz": packed(table("parquet"))},
    "utf-16": lambda: {"a.conll": conll(LONG).encode("utf-16")},
    "json files": lambda: each("{}.json", lambda records: json.dumps(records[0]), 1),
    "small gzip files": lambda: each("{}.conll.gz", lambda records: packed(conll(records).encode())),
    "small tables": lambda: each("{}.parquet", lambda records: table("parquet", records)),
    "small files with no suffix": lambda: each("part-{}", jsonl, 5),
}


def parts(source, executor=None, **options):
    reading = replace(SourceOptions.of(**options), executor=executor)
    return list(InputSource.of(source, reading, "/nowhere", print, print).parts)


def contents(found):
    return [
        (piece.continues, [(record, str(run.place(n))) for run in piece.read() for n, record in enumerate(run.records)])
        for part in found
        for piece in subparts(part)
    ]


def bytes_read():
    """From files, and from the pipes to workers."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
@pytest.mark.parametrize("kind", INPUTS)
def test_the_driver_reads_little_and_its_small_parts_give_those_of_a_local_write(tmp_path, monkeypatch, kind):
    size = sum(save(tmp_path / "in" / name, data).stat().st_size for name, data in INPUTS[kind]().items())
    monkeypatch.chdir(tmp_path)
    local = contents(parts("in", rename={"token": "word"}))
    assert len(local) > 1 and sum(len(records) for _, records in local) == len(LONG)
    with ProcessPoolExecutor(1) as executor:
        before = bytes_read()
        sent = [pickle.dumps(part) for part in parts("in", rename={"token": "word"}, executor=executor)]
        assert bytes_read() - before < size / 20
    assert sum(map(len, sent)) < size / 50
    assert (len(sent) > 1) == (not re.fullmatch("array|pretty|.*_table|stream|one row group|gzip.*|utf-16", kind))
    monkeypatch.chdir("/")
    assert contents(map(pickle.loads, sent)) == local


@pytest.mark.parametrize("form", ["parquet", "file"])
@pytest.mark.parametrize("first", [3, 100, 1500])
def test_joined_tables_are_found_from_the_footer(tmp_path, form, first):
    path = save(tmp_path / "data", table(form, LONG[:first]) + table(form, LONG[:1000]))
    with ThreadPoolExecutor(1) as executor, pytest.raises(InputError, match="joined with cat"):
        parts(path, executor=executor)


def test_a_field_that_no_record_has_is_refused(tmp_path):
    path = save(tmp_path / "a.jsonl.gz", packed(jsonl(LONG).encode()))
    with ThreadPoolExecutor(1) as executor, pytest.raises(InputError, match="no field 'tga'; it has 'token', 'tag'"):
        parts(path, fields=["token", "tga"], executor=executor)


@pytest.mark.parametrize("kind", ["gzip", "parquet", "small gzip files"])
def test_an_executor_writes_the_bytes_of_a_local_write(tmp_path, kind):
    for name, data in INPUTS[kind]().items():
        save(tmp_path / "in" / name, data)
    with ThreadPoolExecutor(2) as executor:
        assert write_shards(tmp_path / "in", tmp_path / "a", executor=executor) == len(LONG)
    write_shards(tmp_path / "in", tmp_path / "b", workers=1)
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.parametrize(
    ("make", "place"),
    [
        (lambda records: packed(jsonl(records).encode()), "line"),
        (lambda records: array(records, None), "record"),
        (lambda records: table("parquet", records), "row"),
    ],
)
def test_a_fault_in_a_task_has_its_true_place(tmp_path, make, place):
    path = save(tmp_path / "data", make([*LONG, {"token": ["a"], "tag": []}]))
    with ThreadPoolExecutor(2) as executor, pytest.raises(InputError, match=f"data, {place} {len(LONG) + 1}: "):
        write_shards(path, tmp_path / "out", executor=executor)


def test_rows_are_counted_across_the_small_sections_of_a_small_table(tmp_path):
    records = [{"token": ["a"], "tag": ["O"] * (n != 19), "long": f"{n:1000000}"} for n in range(20)]
    save(tmp_path / "in" / "1.jsonl", jsonl(RECORDS))
    save(tmp_path / "in" / "2.parquet", table("parquet", records, 1, compression="zstd"))
    with pytest.raises(InputError, match="parquet, row 20: "):
        write_shards(tmp_path / "in", tmp_path / "out", fields=["token", "tag"], workers=1)


def test_a_surprising_dialect_gets_a_notice_after_the_first_hundred_files(tmp_path):
    for number in range(101):
        save(tmp_path / "in" / f"{number}.jsonl", jsonl(RECORDS))
    save(tmp_path / "in" / "last.conll.gz", packed(conll(RECORDS, "{2}\t{1}").encode()))
    with ThreadPoolExecutor(1) as executor, pytest.warns(ShardWarning, match=r"last\.conll\.gz: "):
        write_shards(tmp_path / "in", tmp_path / "out", executor=executor)
