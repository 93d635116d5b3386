"""manifest.json: the schema, the files and their digests. Publishing it commits a dataset."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

import orjson

from shardio.errors import CorruptError, InputError
from shardio.format.frames import decoding
from shardio.format.schema import LABEL_PAD, ColumnType

NAME = "manifest.json"
STAGING, LOCK, RECEIPT = ".shardio-staging", ".shardio-lock", ".shardio-receipt"  # there only during a write
COMMITS = ".shardio-commits"  # in an object store, for writers alone
MAX_BLOCK_EXAMPLES = 4096
MAX_BYTES = 256 << 20
VERSION = 1
DATA_FILE = r"[0-9]{5,}-[0-9a-f]{16}\.(?:shard|dict|index)"
_HEAD = b'{\n  "checksum": "%s",'
_HEAD_SIZE = len(_HEAD % bytes(64))


@dataclass(frozen=True)
class File:
    name: str
    bytes: int
    sha256: str

    def __post_init__(self) -> None:
        if not re.fullmatch(DATA_FILE, self.name):  # a manifest must not lead out of its folder
            raise ValueError(f"{self.name!r} is not the name of a data file")


@dataclass(frozen=True)
class ShardFile(File):
    examples: int
    blocks: int


@dataclass(frozen=True)
class FrameFile(File):
    """A file that ends with a frame that is read whole: the block table, or a dictionary."""

    offset: int
    raw: int
    crc: int


@dataclass(frozen=True)
class Column:
    """`kind` is labels, words, numbers or other. An `optional` column is null or absent in some record.

    The labels of an `ordered` column were put in their order by the user, not by frequency.
    """

    name: str
    type: ColumnType
    kind: str
    pad: int = 0
    optional: bool = False
    ordered: bool = False
    vocab_size: int = 0
    dictionary: FrameFile | None = None

    @classmethod
    def of(cls, name: str, type: ColumnType, *, labels: bool, optional: bool) -> "Column":
        if type.is_object:
            return cls(name, type, "other", optional=optional)
        if labels and type.item in ("int", "code", "none") and not type.width:
            return cls(name, type, "labels", LABEL_PAD, optional)
        return cls(name, type, "words" if type.item == "code" else "numbers", optional=optional)


@dataclass(frozen=True)
class Manifest:
    examples: int
    columns: tuple[Column, ...]
    shards: tuple[ShardFile, ...]
    index: FrameFile
    checksum: str = field(default="", compare=False)  # as it was read; empty in a manifest that is new

    def files(self) -> Iterator[File]:
        yield self.index
        yield from (column.dictionary for column in self.columns if column.dictionary)
        yield from self.shards

    @cached_property
    def digest(self) -> str:
        """Identifies the dataset in checkpoints, so it follows the stored bytes and not how this release encodes."""
        return (self.checksum or str(orjson.loads(self.encode())["checksum"]))[:16]

    @property
    def size(self) -> int:
        """The bytes of all files, this one included."""
        return len(self.encode()) + sum(file.bytes for file in self.files())

    def encode(self) -> bytes:
        value = {"format": "shardio", "version": VERSION, **asdict(self)}
        del value["checksum"]
        value["columns"] = [{**asdict(column), "type": str(column.type)} for column in self.columns]
        body = orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)[1:]
        return _head(body) + body

    @classmethod
    def decode(cls, data: bytes, place: str) -> "Manifest":
        if not is_ours(data):
            raise (InputError if data else CorruptError)(f"{place} is not a shardio manifest, or is damaged")
        with decoding(place):
            value = orjson.loads(data)
            whole = data[:_HEAD_SIZE] == _head(data[_HEAD_SIZE:])
            if value["version"] != VERSION:
                versions = f"format version {value['version']!r:.20}, and this shardio reads version {VERSION}"
                if whole:
                    raise InputError(f"{place} has {versions}: upgrade shardio")
                raise CorruptError(f"{place} is damaged, or needs an upgrade of shardio: it has {versions}")
            if not whole:
                raise ValueError("the checksum does not match")
            columns = tuple(map(_column, value["columns"]))
            shards = tuple(_checked(ShardFile(**shard)) for shard in value["shards"])
            if len({column.name for column in columns}) < len(columns):
                raise ValueError("two columns have one name")
            if not all(0 < shard.blocks <= shard.examples <= shard.blocks * MAX_BLOCK_EXAMPLES for shard in shards):
                raise ValueError(f"a shard declares blocks that are empty or over {MAX_BLOCK_EXAMPLES:,} examples")
            if value["examples"] != sum(shard.examples for shard in shards):
                raise ValueError("the shards' examples do not add up")
            index = _checked(FrameFile(**value["index"]))
            return _checked(cls(value["examples"], columns, shards, index, value["checksum"]))


_Entry = TypeVar("_Entry", ShardFile, FrameFile, Column, Manifest)


def is_ours(data: bytes) -> bool:
    """Whether a manifest.json, whole or damaged, was written by shardio. Other tools use the name too."""
    head = _HEAD.partition(b"%")[0]
    return bool(data) and (data.startswith(head) or head.startswith(data) or b'"format": "shardio"' in data)


def file_name(number: int, sha256: str, suffix: str) -> str:
    return f"{number:05}-{sha256[:16]}.{suffix}"


def _head(body: bytes) -> bytes:
    return _HEAD % hashlib.sha256(body).hexdigest().encode()


def _column(value: dict[str, Any]) -> Column:
    dictionary = None if value["dictionary"] is None else _checked(FrameFile(**value["dictionary"]))
    column = _checked(Column(**{**value, "type": ColumnType.parse(value["type"]), "dictionary": dictionary}))
    usual = Column.of(column.name, column.type, labels=column.kind == "labels", optional=column.optional)
    named = column.ordered and column.kind == "labels"
    if (column.kind, column.ordered, bool(dictionary)) != (usual.kind, named, named or column.type.item == "code"):
        raise ValueError(f"the type, kind and dictionary of column {column.name!r} do not go together")
    return column


def _checked(entry: _Entry) -> _Entry:
    """JSON can put any value anywhere, and a valid checksum only says that someone meant it."""
    for each in fields(entry):
        value = getattr(entry, each.name)
        if each.type in (int, str, bool) and type(value) is not each.type:
            raise ValueError(f"{each.name} is {value!r:.40}")
        if each.type is int and not (-(2**31) if each.name == "pad" else 0) <= value < 2**62:
            raise ValueError(f"{each.name} is {value}")
    return entry
