"""Records that each have one of very many fields. Their cost must follow the values, not records times columns."""

import json
import os
import random
import tracemalloc

import pytest

from shardio import InputError, ShardWarning, write_shards
from tests.storage import stock_reader
from tests.storage.support import exact, read, run
from tests.support import write, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:field .* mixes")

VALUES = [
    lambda number: number,
    lambda number: number / 7,
    lambda number: number % 2 == 0,
    lambda number: f"text {number}",
    lambda number: [number] * (number % 3),
    lambda number: [f"w{number % 9}"] * (number % 3),
    lambda number: [[number, 0.5]],
    lambda number: [number, 1.5, None, [{"deep": number}]][number % 4],
    lambda number: [number, 1.5, None][number % 3],
]


def sparse_records(count, fields, layout, kinds=VALUES):
    """Each record has `token` and one other field, which is chosen at random or is the same for a run of records."""
    rng = random.Random(0)
    records = []
    for number in range(count):
        field = rng.randrange(fields) if layout == "random" else number * fields // count
        records.append({"token": [f"t{number}"], f"field{field}": kinds[field % len(kinds)](number)})
    return records


def prepare(way, records, folder):
    """A function that writes the records to `folder / "out"` in this way. Its input is made beforehand."""
    out, half = folder / "out", len(records) // 2
    if way == "file":
        source = write_jsonl(folder / "in.jsonl", records)
        return lambda: write_shards(source, out, workers=1)
    if way == "writer":
        return lambda: write(out, records)
    if way == "append":
        write(out, records[:half])
        return lambda: write_shards(records[half:], out, append=True, workers=1)
    if way == "merge":
        inputs = [write(folder / "a", records[:half]), write(folder / "b", records[half:])]
        return lambda: run("merge", *inputs, out)
    return lambda: write_shards(records, out, shuffle=way == "shuffle", workers=1)


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("layout", ["random", "runs"])
@pytest.mark.parametrize("way", ["file", "iterable", "writer", "append", "merge", "shuffle"])
def test_sparse_records_of_every_type_read_back(tmp_path, way, layout):
    records = sparse_records(1500, 90, layout)
    prepare(way, records, tmp_path)()
    found, wanted = exact(read(tmp_path / "out")), exact(records)
    assert exact(stock_reader.read(tmp_path / "out")) == found
    assert (found == wanted) == (way != "shuffle") and sorted(found) == sorted(wanted)
    run("verify", tmp_path / "out")


@pytest.mark.parametrize(
    ("way", "layout"), [("file", "random"), ("writer", "runs"), ("merge", "runs"), ("shuffle", "runs")]
)
def test_memory_does_not_follow_records_times_columns(tmp_path, way, layout):
    """Full columns would hold 12 million rows, of nine bytes each."""
    records = sparse_records(12_000, 1000, layout, [VALUES[0], VALUES[3], VALUES[4]])
    work = prepare(way, records, tmp_path)
    tracemalloc.start()
    try:
        work()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 35_000_000
    assert json.loads((tmp_path / "out" / "manifest.json").read_bytes())["examples"] == 12_000


@pytest.mark.filterwarnings("ignore:.* differ in length")
def test_a_field_may_be_common_in_some_records_and_rare_in_others(tmp_path):
    records = sparse_records(3000, 60, "random")
    for number in [*range(300, 900), *range(2000, 2300)]:
        records[number] |= {"field0": -number, "field5": ["common"]}
    write_shards(records, tmp_path / "out", shard_size="4KB")
    assert exact(read(tmp_path / "out")) == exact(records)
    write_shards(records, tmp_path / "shuffled", shuffle=True)
    assert sorted(exact(read(tmp_path / "shuffled"))) == sorted(exact(records))


@pytest.mark.parametrize(
    ("field", "reason"),
    [({"rare_tags": ["A", "B"]}, "has length 2"), ({"rare": {"too_large": 2**70}}, "field 'rare'")],
)
def test_a_bad_value_in_a_rare_field_is_found(tmp_path, field, reason):
    good = sparse_records(200, 100, "random")
    source = write_jsonl(tmp_path / "in.jsonl", [*good[:150], {"token": ["a"], **field}, *good[150:]])
    with pytest.raises(InputError, match=f"line 151: .*{reason}"):
        write_shards(source, tmp_path / "out")
    with pytest.warns(ShardWarning, match="line 151"):
        write_shards(source, tmp_path / "out", skip_bad=True)
    assert exact(read(tmp_path / "out")) == exact(good)
