"""Scanning JSON lines into columns gives the same records as parsing each line."""

import json
import random
from collections import defaultdict

import pytest

from shardio import InputError, ShardReader, write_shards
from shardio.format.infer import Coder
from shardio.sources import scan
from shardio.sources.formats.json import JsonLinesParser

WORDS = ["", "a", ",", '"', "\\", '","', '\\"', "],", '],"n":[', "]}\n", "\0", "é", "北京", "😀", "1"]
WORDS += ["x" * size + end for size in (5, 6, 7, 8, 22, 23, 24, 40) for end in ("", "y", '"', "\\")]
NUMBERS = [0, 1, -1, 12, 1234567, 12345678, 123456789, 2**31 - 1, -(2**31)]
DAMAGE = [b"", b" ", b"\0", b"\xff", b"\t", b"null", b"true", b"9" * 10, b"9" * 20, b'"x"', b',"n":[]', b"\\ud800"]
DAMAGE += [bytes([byte]) for byte in b'"\\,:[]{}0-.e']
ROUNDS = 150
STYLES = [{"separators": (",", ":"), "ensure_ascii": False}, {}]


def record(rng, least=0):
    size = rng.randint(least, 4)
    other = rng.choice([1, 2.5, None, "a,b", {"k": [1]}]) if not least else 0
    return {"w": rng.choices(WORDS, k=size), "n": rng.choices(NUMBERS, k=size), "id": other}


def lines(rng, count, style, end="\n"):
    return [(json.dumps(record(rng, int(not at)), **style) + end).encode() for at in range(count)]


def scanned(scanner, coders, texts):
    ((_, chunks),) = scanner.batches(JsonLinesParser().parse(b"".join(texts), "text"))
    columns = {name: chunk.to_python(coders[name].words()) for name, chunk in (chunks or {}).items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("slot_bits", [2, 10])
def test_a_damaged_line_is_left_to_the_parser_or_read_as_it_would(monkeypatch, style, slot_bits):
    monkeypatch.setattr(scan, "_MIN_BYTES", 0)
    monkeypatch.setattr(scan, "_SLOT_BITS", slot_bits)
    rng, taken = random.Random(slot_bits), 0
    for _ in range(ROUNDS):
        coders = defaultdict(Coder)
        scanner, texts = scan.ColumnScanner(coders.__getitem__), lines(rng, 6, style, rng.choice(["\n", "\r\n"]))
        assert scanned(scanner, coders, texts) == list(map(json.loads, texts))
        for row in rng.choices(range(6), k=rng.randint(1, 2)):
            at = rng.randrange(1, len(texts[row]) - 2)
            texts[row] = texts[row][:at] + rng.choice(DAMAGE) + texts[row][at + rng.randint(0, 1) :]
        if found := scanned(scanner, coders, texts):
            assert repr(found) == repr([json.loads(text.decode()) for text in texts])
            taken += 1
    assert 0 < taken < ROUNDS


@pytest.mark.parametrize("style", STYLES)
def test_the_dataset_is_the_same_without_scanning(tmp_path, monkeypatch, style):
    texts = lines(random.Random(0), 4000, style)
    texts[1024], texts[2048] = texts[0], texts[0]
    texts[3500:3500] = [b"\n", b'{"n": [1.5], "more": true}\n']
    (source := tmp_path / "in.jsonl").write_bytes(b"".join(texts))
    write_shards(source, tmp_path / "scanned")
    monkeypatch.setattr(scan, "_MAX_FIELDS", 0)
    write_shards(source, tmp_path / "parsed")
    assert (tmp_path / "scanned/manifest.json").read_bytes() == (tmp_path / "parsed/manifest.json").read_bytes()
    assert list(ShardReader(tmp_path / "scanned")) == [json.loads(text) for text in texts if text.strip()]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ('{"token":["a","b"],"tag_idx":[1]}', "has length 1"),
        ('{"token":["a"],"tag_idx":[01]}', "broken JSON"),
        ('{"token":["a"],"tag_idx":["1"]}', "is a list of strings"),
    ],
)
def test_a_bad_line_among_like_ones_is_named(tmp_path, bad, reason):
    good = json.dumps({"token": ["a"] * 20, "tag_idx": [1] * 20}, separators=(",", ":"))
    (source := tmp_path / "in.jsonl").write_text("\n".join([*[good] * 1500, bad, *[good] * 1500]))
    with pytest.raises(InputError, match=f"line 1501: .*{reason}"):
        write_shards(source, tmp_path / "out")
