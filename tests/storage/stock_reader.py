"""A reader of formats 1 and 2, written from docs/format.md with stock libraries alone."""

import hashlib
import io
import json
import struct
import zlib

import msgpack
import zstandard

CODES = {"b1": "?", "u1": "B", "i1": "b", "u2": "H", "i2": "h", "u4": "I", "i4": "i", "i8": "q", "f4": "f", "f8": "d"}


def array(stored):
    return [value for (value,) in struct.iter_unpack("<" + CODES[stored[0]], stored[1])]


def frame(file, size, raw, crc):
    data = file.read(size)
    assert zlib.crc32(data) == crc and zstandard.frame_content_size(data) == raw
    return msgpack.unpackb(zstandard.decompress(data))


def last_frame(folder, entry):
    data = (folder / entry["name"]).read_bytes()[entry["offset"] :]
    return frame(io.BytesIO(data), -1, entry["raw"], entry["crc"])


def rows(value, lengths, words):
    item, is_list, width = value["type"].partition("[]")
    values = value["values"] if item in ("str", "json") else array(value["values"])
    if item == "code":
        values = [words[code] for code in values]
    if "was_int" in value:
        values = [int(number) if flag else number for number, flag in zip(values, array(value["was_int"]), strict=True)]
    if width:
        values = zip(*[iter(values)] * int(width.strip("[]")), strict=True)
    values = map(list, values) if width else iter(values)
    return [[next(values) for _ in range(length)] for length in lengths] if is_list else list(values)


def read(folder):
    manifest = json.loads(text := (folder / "manifest.json").read_bytes())
    assert manifest["version"] in (1, 2) and manifest["checksum"] == hashlib.sha256(text[83:]).hexdigest()
    table, index = last_frame(folder, manifest["index"]), io.BytesIO((folder / manifest["index"]["name"]).read_bytes())
    shards = io.BytesIO(b"".join((folder / shard["name"]).read_bytes() for shard in manifest["shards"]))
    words = [c["dictionary"] and last_frame(folder, c["dictionary"])["words"] for c in manifest["columns"]]
    entries = zip(*(array(table[key]) for key in ("size", "raw", "crc")), strict=True)
    for count in array(table["examples"]):
        records, page = [{} for _ in range(count)], frame(index, *next(entries))
        for number, column in enumerate(manifest["columns"]):
            if (entry := next(entries))[0]:
                value, lengths = frame(shards, *entry), page[page[number] if type(page[number]) is int else number]
                found = rows(value, array(lengths) if lengths else [0] * count, words[number])
                missing = array(value["missing"]) if "missing" in value else [0] * count
                for record, row, flag in zip(records, found, missing, strict=True):
                    record.update({} if flag == 2 else {column["name"]: None if flag else row})
        yield from records
