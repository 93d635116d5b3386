"""`ShardReader`: records by position and by iteration."""

import math

import numpy as np
import pytest

from shardio import ShardError, ShardReader
from tests.support import cat, python, write


def test_positions_slices_lists_and_iteration(shards, records):
    reader = ShardReader(shards)
    assert len(reader) == 1000 and list(reader) == records
    assert [reader[0], reader[np.int64(731)], reader[-1]] == [records[0], records[731], records[-1]]
    for piece in (slice(95, 410), slice(None, None, -97), slice(5, 5), slice(990, 2000)):
        assert reader[piece] == records[piece]
    positions = [999, 0, 500, 0, -2, 501]
    assert reader[positions] == reader[np.array(positions)] == [records[i] for i in positions]
    assert reader[[]] == []


def test_chosen_columns(shards, records):
    assert ShardReader(shards, columns=["tag"])[3] == {"tag": records[3]["tag"]}
    with pytest.raises(ShardError, match="no column 'tags'"):
        ShardReader(shards, columns=["tags"])


@pytest.mark.parametrize("key", [1000, -1001, [0, 1000]])
def test_a_position_outside_is_an_index_error(shards, key):
    with pytest.raises(IndexError, match="1,000 examples") as caught:
        ShardReader(shards)[key]
    assert isinstance(caught.value, ShardError)


@pytest.mark.parametrize("key", ["token", 1.0, [True, False]])
def test_what_is_no_position_is_refused(shards, key):
    with pytest.raises(ShardError, match="position"):
        ShardReader(shards)[key]


def test_changing_a_record_does_not_change_the_next_read(tmp_path):
    reader = ShardReader(write(tmp_path / "data", [{"token": ["a"], "meta": {"k": [1]}}]))
    reader[0]["token"].clear()
    reader[0]["meta"]["k"].clear()
    assert reader[0] == {"token": ["a"], "meta": {"k": [1]}}


def test_fields_that_whole_blocks_lack_are_left_out(tmp_path):
    records = [{"n": n, f"field{n // 40}": [n], "meta": None} if n % 80 < 60 else {} for n in range(200)]
    path = write(tmp_path / "data", records, shard_size=100)
    assert list(ShardReader(path)) == records
    assert ShardReader(path, columns="field4")[[0, 160, 199]] == [{}, {"field4": [160]}, {"field4": [199]}]


def test_numbers_come_back_exactly_and_as_the_type_they_were(tmp_path):
    records = [{"x": [0.1, 1, -0.0, 1e300], "y": 2**63 - 1, "z": [True, 1]}, {"x": [math.inf, math.nan], "y": None}]
    path = write(tmp_path / "data", records)
    assert repr(list(ShardReader(path))) == repr(cat(path)) == repr(records)


def test_neither_the_reader_nor_the_commands_import_torch(shards):
    script = """
import sys
from shardio import ShardReader, ShardWriter, Vocab
from shardio.cli.main import main
ShardReader(sys.argv[1])[0]
for args in (["--help"], ["inspect", sys.argv[1], "--batch-size", "8"]):
    main(args, standalone_mode=False)
print("torch" in sys.modules)
"""
    assert python("-c", script, shards).stdout.endswith("\nFalse\n")
