"""Accidental damage: reading gives the right data or an error, and verify names the file."""

import os
import random
import shutil

import pytest

from shardio import CorruptError, ShardDataset, ShardError, ShardReader, StorageError
from shardio.read.store import Store
from shardio.read.verify import faults
from shardio.storage.local import LocalFolder
from tests.storage.support import FIXTURE, exact, read, read_or_error, refusal, run, trials
from tests.support import write


@pytest.fixture
def copy(shards, tmp_path):
    return shutil.copytree(shards, tmp_path / "data")


def flip(path, at=-5):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.timeout(1800)
def test_seeded_bit_flips_and_cuts(tmp_path):
    folder, rng = shutil.copytree(FIXTURE, tmp_path / "data"), random.Random(0)
    right, paths = exact(read(folder)), sorted(folder.iterdir())
    for trial in range(trials(200)):
        path = rng.choice(paths)
        whole = path.read_bytes()
        at = rng.randrange(len(whole))
        flipped = bytes([whole[at] ^ 1 << rng.randrange(8)])
        path.write_bytes(whole[:at] + (flipped + whole[at + 1 :] if trial % 4 else b""))
        found = read_or_error(folder)
        assert found == right or (isinstance(found, ShardError) and path.name in str(found)), (trial, found)
        message = refusal("verify", folder)
        assert [other for other in paths if other.name in message] == [path], trial
        path.write_bytes(whole)


@pytest.mark.parametrize("pattern", ["manifest.json", "*.shard", "*.index", "*.dict"])
@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: path.write_bytes(b"")], ids=["flip", "gone", "empty"])
def test_each_kind_of_file_is_named(copy, pattern, harm):
    harm(path := max(copy.glob(pattern)))
    for command in ("verify", "cat"):
        assert path.name in refusal(command, copy)
    with pytest.raises(CorruptError, match=path.name):
        read(copy)


def test_verify_names_every_damaged_file_and_no_other(copy):
    first, second, whole, *_ = sorted(copy.glob("*.shard"))
    flip(first)
    second.write_bytes(second.read_bytes() + b"\0")
    (index := next(copy.glob("*.index"))).unlink()
    message = refusal("verify", copy)
    assert all(path.name in message for path in (first, second, index)) and whole.name not in message
    assert "in 3 of its" in message


def test_swapped_shards_are_caught_even_if_alike_in_size(tmp_path):
    out = write(tmp_path / "out", [{"id": 1}, {"id": 2}], shard_size=1)
    a, b = sorted(out.glob("*.shard"))
    data = a.read_bytes(), b.read_bytes()
    assert len(data[0]) == len(data[1])
    a.write_bytes(data[1]), b.write_bytes(data[0])
    assert f"{a.name} is damaged: it holds what belongs in {b.name}" in refusal("verify", out)
    with pytest.raises(CorruptError):
        ShardReader(out)[0]


def test_training_stops_at_a_damaged_shard(copy):
    flip(shard := min(copy.glob("*.shard")), at=100)
    with pytest.raises(CorruptError, match=shard.name):
        list(ShardDataset(copy, batch_size=8).batches())


def test_damage_spares_other_shards_and_the_summary(copy, records):
    flip(min(copy.glob("*.shard")))
    assert ShardReader(copy)[-1] == records[-1]
    run("inspect", copy)


def test_an_unreadable_file_is_not_called_damaged(copy):
    (shard := min(copy.glob("*.shard"))).unlink()
    shard.mkdir()
    with pytest.raises(StorageError, match="cannot read"):
        read(copy)
    assert shard.name in refusal("verify", copy)


def test_a_dataset_replaced_during_verify_is_not_called_damaged(copy):
    store = Store(LocalFolder(copy))
    write(copy, [{"id": 1}], overwrite=True)
    with pytest.raises(StorageError, match="replaced"):
        list(faults(store))
