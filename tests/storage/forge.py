"""Take a dataset apart and put it together again with valid checksums, whatever was changed in between."""

import hashlib
import json
import zlib

import msgpack
import numpy as np
import zstandard

from tests.storage.stock_reader import array


class Forgery:
    """Change `manifest`, `table` or any frame's value, then `save`. A frame may also be set to `Raw` bytes."""

    def __init__(self, folder):
        self.manifest = json.loads((folder / "manifest.json").read_bytes())
        index = self.manifest["index"]
        data = (folder / index["name"]).read_bytes()
        self.table = _value(data[index["offset"] :])
        sizes = np.reshape(array(self.table["size"]), (-1, 1 + len(self.manifest["columns"])))
        self.pages = _values(data, sizes[:, 0])
        frames = _values(
            b"".join((folder / s["name"]).read_bytes() for s in self.manifest["shards"]), sizes[:, 1:].flat
        )
        self.blocks = [frames[at : at + sizes.shape[1] - 1] for at in range(0, len(frames), sizes.shape[1] - 1)]
        self.dictionaries = {
            number: _value((folder / column["dictionary"]["name"]).read_bytes())
            for number, column in enumerate(self.manifest["columns"])
            if column["dictionary"]
        }

    def save(self, folder, table=lambda table: None, manifest=lambda manifest: None):
        """`table` and `manifest` may change those two after their sizes and checksums have been filled in."""
        folder.mkdir(exist_ok=True)
        rows = [list(map(_frame, [page, *block])) for page, block in zip(self.pages, self.blocks, strict=True)]
        for key, field in (("size", lambda f: len(f.data)), ("raw", lambda f: f.raw), ("crc", lambda f: f.crc)):
            self.table[key] = ["u4", np.array([list(map(field, row)) for row in rows], "<u4").tobytes()]
        left = iter(rows)
        for shard in self.manifest["shards"]:
            _put(folder, shard, b"".join(frame.data for _ in range(shard["blocks"]) for frame in next(left)[1:]))
        for number, value in self.dictionaries.items():
            _put(folder, self.manifest["columns"][number]["dictionary"], b"", _frame(value))
        table(self.table)
        _put(folder, self.manifest["index"], b"".join(row[0].data for row in rows), _frame(self.table))
        del self.manifest["checksum"]
        manifest(self.manifest)
        body = json.dumps(self.manifest).encode()[1:]
        (folder / "manifest.json").write_bytes(b'{\n  "checksum": "%s",%s' % (_sha256(body).encode(), body))
        return folder


class Raw:
    """A frame's compressed bytes, and the size that the index is to declare for it."""

    def __init__(self, data, raw):
        self.data, self.raw, self.crc = data, raw, zlib.crc32(data)


def _frame(value):
    if isinstance(value, Raw):
        return value
    packed = msgpack.packb(value)
    return Raw(b"", 0) if value is None else Raw(zstandard.compress(packed, 1), len(packed))


def _put(folder, entry, data, last=None):
    if last:
        entry.update(offset=len(data), raw=last.raw, crc=last.crc)
        data += last.data
    entry.update(bytes=len(data), sha256=_sha256(data))
    (folder / entry["name"]).write_bytes(data)


def _value(data):
    return msgpack.unpackb(zstandard.decompress(data)) if data else None


def _values(data, sizes):
    ends = np.cumsum(list(sizes)).tolist()
    return [_value(data[start:stop]) for start, stop in zip([0, *ends], ends, strict=False)]


def _sha256(data):
    return hashlib.sha256(data).hexdigest()
