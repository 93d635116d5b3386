"""Files whose checksums are valid and whose content is not."""

import copy
import random
import struct
import tracemalloc

import msgpack
import pytest
import zstandard

from shardio import CorruptError, InputError
from tests.storage import stock_reader
from tests.storage.forge import Forgery, Raw
from tests.storage.support import FIXTURE, exact, read, refusal, run, trials
from tests.support import cli, write

ODD = [None, True, -1, 0, 1, 3, 255, 2**31, 2**40, 2**63 - 1, 1.5, "", "x", "u1", "i8", "f8", "b1", "int", "code[]"]
ODD += ["json", "words", "labels", "float[][999999999]", "../x", [], {}, [[]], ["u1"], {"a": 1}]
ODD_ARRAYS = [b"", b"\xff" * 8, ["u1", b""], ["i8", b"\xff" * 8], ["u4", b"\xff" * 4], msgpack.ExtType(1, b"x")]


def mutate(root, rng, odd):
    """Change one value, anywhere in a tree of lists and dicts."""
    while True:
        key = rng.choice(list(root) if isinstance(root, dict) else range(len(root)))
        value = root[key]
        if not (isinstance(value, list | dict) and value and rng.random() < 0.85):
            break
        root = value
    chance = rng.random()
    if isinstance(value, bytes) and value and chance < 0.8:
        at = rng.randrange(len(value))
        root[key] = value[:at] + rng.choice([b"", b"\0", b"\xff", b"\1", b"\2\2"]) + value[at + 1 :]
    elif type(value) is int and chance < 0.5:
        root[key] = max(value + rng.choice([-1, 1]), 0) % 2**64
    elif chance < 0.9:
        root[key] = copy.deepcopy(rng.choice(odd))
    else:
        del root[key]


def scramble(value, rng):
    """A frame with a byte changed inside its msgpack, or inside its zstd."""
    packed = bytearray(msgpack.packb(value))
    if inner := rng.random() < 0.5:
        packed[rng.randrange(len(packed))] = rng.randrange(256)
    data = bytearray(zstandard.compress(packed))
    if not inner:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return Raw(bytes(data), len(packed))


@pytest.mark.timeout(1800)
def test_fuzzed_datasets_are_read_or_refused(tmp_path):
    original, refused = Forgery(FIXTURE), 0
    for trial in range(count := trials(60)):
        rng, forgery, late = random.Random(trial), copy.deepcopy(original), {}
        frames = rng.choice([forgery.pages, forgery.dictionaries, *forgery.blocks])
        key = rng.choice(list(frames) if isinstance(frames, dict) else range(len(frames)))
        if trial % 5 == 0:
            late["manifest"] = lambda manifest, rng=rng: mutate(manifest, rng, ODD)
        elif trial % 5 == 1:
            late["table"] = lambda table, rng=rng: mutate(table, rng, ODD + ODD_ARRAYS)
        elif trial % 5 == 2 or not frames[key]:
            frames[key] = scramble(frames[key], rng)
        else:
            mutate(frames[key], rng, ODD + ODD_ARRAYS)
        folder = forgery.save(tmp_path / "forged", **late)
        codes = [cli(*command, folder).exit_code for command in (["verify"], ["cat"], ["inspect", "--json"])]
        # What verify passes, everything reads.
        assert codes == [0, 0, 0] or (codes[0] == 1 and set(codes) <= {0, 1}), trial
        refused += codes[0]
    assert count / 2 < refused < count


def test_a_forgery_that_changes_nothing_is_sound(tmp_path):
    folder = Forgery(FIXTURE).save(tmp_path / "forged")
    run("verify", folder)
    assert exact(read(folder)) == exact(stock_reader.read(FIXTURE))


def declaring(size):
    """A zstd frame of one byte that says it holds `size`."""
    return b"\x28\xb5\x2f\xfd\xe0" + struct.pack("<Q", size) + b"\x09\0\0x"


def bomb(size):
    """A zstd frame that does hold `size` zeros, as blocks of one repeated byte."""
    count, head = size >> 17, 1 << 17 << 3 | 2
    blocks = (head.to_bytes(3, "little") + b"\0") * (count - 1) + (head | 1).to_bytes(3, "little") + b"\0"
    return b"\x28\xb5\x2f\xfd\xc0\x38" + struct.pack("<Q", size) + blocks


@pytest.fixture
def forgery(tmp_path):
    return Forgery(write(tmp_path / "small", [{"token": ["a", "b"], "meta": {}}]))


def refused_in_little_memory(folder, match):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptError, match=match):
            read(folder)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert "damaged" in refusal("verify", folder)


def test_the_bomb_is_real():
    assert zstandard.decompress(bomb(1 << 20)) == bytes(1 << 20)


@pytest.mark.parametrize(
    "where, frame, match",
    [
        ("meta", Raw(declaring(1 << 40), 30), "declares a size"),
        ("meta", Raw(bomb(1 << 29), 30), "declares a size"),
        ("meta", Raw(bomb(1 << 31), 1 << 31), "over the limit"),
        ("token", Raw(bomb(1 << 29), 1 << 29), "does not fit the values"),
        ("page", Raw(bomb(1 << 29), 1 << 29), "too large for its block"),
        ("dictionary", Raw(bomb(1 << 31), 1 << 31), "over 1,073,741,824"),
        ("meta", Raw(zstandard.ZstdCompressor(write_content_size=False).compress(b"\xc0"), 1), "declares a size"),
    ],
)
def test_declared_frame_sizes(forgery, tmp_path, where, frame, match):
    holder = {"page": forgery.pages, "dictionary": forgery.dictionaries}.get(where, forgery.blocks[0])
    holder[int(where == "meta")] = frame
    refused_in_little_memory(forgery.save(tmp_path / "forged"), match)


def test_a_block_of_too_many_examples(forgery, tmp_path):
    forgery.table["examples"] = ["i8", struct.pack("<q", 10**12)]
    forgery.manifest["examples"] = forgery.manifest["shards"][0]["examples"] = 10**12
    refused_in_little_memory(forgery.save(tmp_path / "forged"), "4,096 examples")


def test_an_example_longer_than_its_frame(forgery, tmp_path):
    forgery.pages[0][0] = ["u4", b"\xff" * 4]
    refused_in_little_memory(forgery.save(tmp_path / "forged"), "damaged")


def test_a_file_that_is_far_shorter_than_declared(forgery, tmp_path):
    folder = forgery.save(tmp_path / "forged", manifest=lambda manifest: manifest["index"].update(bytes=1 << 30))
    tracemalloc.start()
    assert "damaged" in refusal("verify", folder) and read(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000


def test_a_code_outside_the_dictionary(forgery, tmp_path):
    forgery.blocks[0][0]["values"] = ["u1", b"\2\4"]
    refused_in_little_memory(forgery.save(tmp_path / "forged"), "not in the dictionary")


def test_a_file_name_cannot_lead_out_of_the_folder(forgery, tmp_path):
    name = "../small/" + forgery.manifest["shards"][0]["name"]
    folder = forgery.save(tmp_path / "forged", manifest=lambda manifest: manifest["shards"][0].update(name=name))
    refused_in_little_memory(folder, "not the name of a data file")


def test_a_later_version_asks_for_an_upgrade(forgery, tmp_path):
    with pytest.raises(InputError, match=r"version 3.*upgrade"):
        read(forgery.save(tmp_path / "forged", manifest=lambda manifest: manifest.update(version=3)))


@pytest.mark.parametrize("value", [b"bytes", {"a": msgpack.ExtType(1, b"x")}, {b"key": 1}], ids=repr)
def test_a_value_that_is_not_json(forgery, tmp_path, value):
    forgery.blocks[0][1]["values"] = [value]
    assert "damaged" in refusal("cat", forgery.save(tmp_path / "forged"))
