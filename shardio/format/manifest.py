"""manifest.json, which lists a dataset's columns and files. Publishing it commits the dataset.

The stored keys and their order are spelled out in `to_json` and `from_json`, so the fields here can be renamed freely.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import orjson

from shardio.errors import CorruptError, InputError
from shardio.format.frames import decoding
from shardio.format.schema import CODE, LABEL_PAD, ColumnType

NAME = "manifest.json"
VERSIONS = (1, 2)
MAX_BYTES = 256 << 20
MAX_BLOCK_EXAMPLES = 4096
DATA_FILE = r"[0-9]{5,}-[0-9a-f]{16}\.(?:shard|dict|index)"

# These names in a dataset's folder belong to its writers. docs/format.md describes their use.
STAGING = ".shardio-staging"
LOCK = ".shardio-lock"
RECEIPT = ".shardio-receipt"
COMMITS = ".shardio-commits"

_HEAD = b'{\n  "checksum": "%s",'
_HEAD_SIZE = len(_HEAD % bytes(64))

T = TypeVar("T")
ColumnKind = Literal["words", "labels", "numbers", "other"]


@dataclass(frozen=True)
class File:
    """A shard, an index or a dictionary."""

    name: str
    bytes: int
    sha256: str

    def __post_init__(self) -> None:
        if not re.fullmatch(DATA_FILE, self.name):  # A manifest must not lead out of its folder.
            raise ValueError(f"{self.name!r} is not the name of a data file")

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "bytes": self.bytes, "sha256": self.sha256}


@dataclass(frozen=True)
class ShardFile(File):
    """A file of blocks."""

    examples: int
    blocks: int

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "examples": self.examples, "blocks": self.blocks}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "ShardFile":
        name, size, sha256 = _get(value, "name", str), _get_int(value, "bytes"), _get(value, "sha256", str)
        return cls(name, size, sha256, _get_int(value, "examples"), _get_int(value, "blocks"))


@dataclass(frozen=True)
class FrameFile(File):
    """A file that ends with a frame that is read whole: the block table, or a dictionary."""

    offset: int
    raw: int
    crc: int

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "offset": self.offset, "raw": self.raw, "crc": self.crc}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "FrameFile":
        name, size, sha256 = _get(value, "name", str), _get_int(value, "bytes"), _get(value, "sha256", str)
        return cls(name, size, sha256, _get_int(value, "offset"), _get_int(value, "raw"), _get_int(value, "crc"))


@dataclass(frozen=True)
class Column:
    """What the manifest says of one field of the records.

    Attributes:
        pad: The value with which batches are padded.
        optional: Whether the field may be null or absent in some record.
        ordered: Whether the user set the order of the labels. Otherwise they are ordered by frequency.
    """

    name: str
    type: ColumnType
    kind: ColumnKind
    pad: int = 0
    optional: bool = False
    ordered: bool = False
    vocab_size: int = 0
    dictionary: FrameFile | None = None

    @classmethod
    def of(cls, name: str, type: ColumnType, *, labels: bool, optional: bool) -> "Column":
        """A column of the kind that suits its type. It holds labels if `labels` is set and the type allows it."""
        if type.is_object:
            return cls(name, type, "other", optional=optional)
        if type == CODE or (labels and type.item in ("int", "code", "none") and not type.width):
            return cls(name, type, "labels", LABEL_PAD, optional)
        return cls(name, type, "words" if type.item == "code" else "numbers", optional=optional)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "type": str(self.type),
            "kind": self.kind,
            "pad": self.pad,
            "optional": self.optional,
            "ordered": self.ordered,
            "vocab_size": self.vocab_size,
            "dictionary": None if self.dictionary is None else self.dictionary.to_json(),
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Column":
        column = cls(
            name=_get(value, "name", str),
            type=ColumnType.parse(value["type"]),
            kind=value["kind"],
            pad=_get_int(value, "pad", least=-(2**31)),
            optional=_get(value, "optional", bool),
            ordered=_get(value, "ordered", bool),
            vocab_size=_get_int(value, "vocab_size"),
            dictionary=None if value["dictionary"] is None else FrameFile.from_json(value["dictionary"]),
        )
        is_labels = column.kind == "labels"
        needs_dictionary = column.ordered or column.type.item == "code"
        if (
            column.kind != cls.of(column.name, column.type, labels=is_labels, optional=column.optional).kind
            or (column.ordered and not is_labels)
            or needs_dictionary != (column.dictionary is not None)
        ):
            raise ValueError(f"the type, kind and dictionary of column {column.name!r} do not go together")
        return column


@dataclass(frozen=True)
class TokenizerRecord:
    """The tokenizer that made a dataset. Two records are equal if their digests are, whatever their names.

    Attributes:
        name: What people call the tokenizer, for messages.
        digest: A hash of what decides its ids.
        chat_template: If the dataset holds chats, a hash of the template that they went through. It is apart from the
            digest, so that chats can be joined with plain text that was tokenized before the template was set.
    """

    name: str = field(compare=False)
    digest: str
    chat_template: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.name!r} (digest {self.digest[:12]})"

    def to_json(self) -> dict[str, Any]:
        chats = {"chat_template": self.chat_template} if self.chat_template else {}
        return {"name": self.name, "digest": self.digest, **chats}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "TokenizerRecord":
        name, digest = _get(value, "name", str), _get(value, "digest", str)
        return cls(name, digest, _get(value, "chat_template", str) if "chat_template" in value else "")


def require_same_tokenizer(labelled: Iterable[tuple[str, TokenizerRecord | None]]) -> TokenizerRecord | None:
    """Return the tokenizer of some data, each given with its name for messages, or raise an InputError if two differ.

    Data with no record passes, since nothing shows that it differs. The result is None if none has a record.
    """
    recorded = [(label, record) for label, record in labelled if record is not None]
    if not recorded:
        return None
    first_label, first = next((each for each in recorded if each[1].chat_template), recorded[0])
    for label, record in recorded:
        if record != first:
            raise InputError(
                f"the tokenizer of {first_label} is {first}, but that of {label} is {record}, so the same id would "
                "stand for different tokens: make both with one tokenizer"
            )
        if record.chat_template not in ("", first.chat_template):
            raise InputError(
                f"the chats of {first_label} and of {label} went through different chat templates, so a model would "
                "learn two formats: make both with one template"
            )
    return first


@dataclass(frozen=True)
class Manifest:
    """One version of a dataset. `checksum` is the one that was read, and is empty in a new manifest."""

    examples: int
    columns: tuple[Column, ...]
    shards: tuple[ShardFile, ...]
    index: FrameFile
    checksum: str = field(default="", compare=False)
    tokenizer: TokenizerRecord | None = None

    @property
    def version(self) -> int:
        """The lowest format version that can hold the dataset, so that older readers open all that they can."""
        return 2 if any(column.type == CODE for column in self.columns) else 1

    def files(self) -> Iterator[File]:
        """All files of the dataset, except the manifest itself."""
        yield self.index
        yield from (column.dictionary for column in self.columns if column.dictionary)
        yield from self.shards

    @cached_property
    def digest(self) -> str:
        """Identifies the dataset in checkpoints. It follows the stored bytes, however this release would encode."""
        return (self.checksum or str(orjson.loads(self.encode())["checksum"]))[:16]

    @property
    def size(self) -> int:
        """The bytes of all files, the manifest included."""
        return len(self.encode()) + sum(file.bytes for file in self.files())

    def to_json(self) -> dict[str, Any]:
        return {
            "format": "shardio",
            "version": self.version,
            "examples": self.examples,
            "columns": [column.to_json() for column in self.columns],
            "shards": [shard.to_json() for shard in self.shards],
            "index": self.index.to_json(),
            **({"tokenizer": self.tokenizer.to_json()} if self.tokenizer else {}),
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Manifest":
        examples = _get_int(value, "examples")
        columns = tuple(Column.from_json(column) for column in value["columns"])
        shards = tuple(ShardFile.from_json(shard) for shard in value["shards"])
        if len({column.name for column in columns}) < len(columns):
            raise ValueError("two columns have one name")
        if not all(0 < shard.blocks <= shard.examples <= shard.blocks * MAX_BLOCK_EXAMPLES for shard in shards):
            raise ValueError(f"a shard declares blocks that are empty or over {MAX_BLOCK_EXAMPLES:,} examples")
        if examples != sum(shard.examples for shard in shards):
            raise ValueError("the shards' examples do not add up")
        index, checksum = FrameFile.from_json(value["index"]), _get(value, "checksum", str)
        tokenizer = TokenizerRecord.from_json(value["tokenizer"]) if "tokenizer" in value else None
        manifest = cls(examples, columns, shards, index, checksum, tokenizer)
        if value["version"] != manifest.version:
            raise ValueError(f"it has format version {value['version']}, and the columns of version {manifest.version}")
        return manifest

    def encode(self) -> bytes:
        """The file's bytes. Its first key is the checksum of everything after that key."""
        text = orjson.dumps(self.to_json(), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
        body = text.removeprefix(b"{")
        return _head(body) + body

    @classmethod
    def decode(cls, data: bytes, place: str) -> "Manifest":
        """Parse and check the file's bytes. `place` names the file in errors."""
        if not is_ours(data):
            error = InputError if data else CorruptError
            raise error(f"{place} is not a shardio manifest, or is damaged")
        with decoding(place):
            value = orjson.loads(data)
            is_intact = data[:_HEAD_SIZE] == _head(data[_HEAD_SIZE:])
            if value["version"] not in VERSIONS:
                versions = (
                    f"format version {value['version']!r:.20}, and this shardio reads up to version {VERSIONS[-1]}"
                )
                if is_intact:
                    raise InputError(f"{place} has {versions}: upgrade shardio")
                raise CorruptError(f"{place} is damaged, or needs an upgrade of shardio: it has {versions}")
            if not is_intact:
                raise ValueError("the checksum does not match")
            return cls.from_json(value)


def is_ours(data: bytes) -> bool:
    """Whether a manifest.json, whole or damaged, was written by shardio. Other tools use the name too."""
    head = _HEAD.partition(b"%")[0]
    return bool(data) and (data.startswith(head) or head.startswith(data) or b'"format": "shardio"' in data)


def file_name(number: int, sha256: str, suffix: str) -> str:
    """The name of a data file, which holds the start of its digest."""
    return f"{number:05}-{sha256[:16]}.{suffix}"


def _head(body: bytes) -> bytes:
    return _HEAD % hashlib.sha256(body).hexdigest().encode()


def _get(value: dict[str, Any], key: str, expected: type[T]) -> T:
    """Read one key and check its type, since anyone can compute a valid checksum."""
    found = value[key]
    if type(found) is not expected:
        raise ValueError(f"{key} is {found!r:.40}")
    return found


def _get_int(value: dict[str, Any], key: str, least: int = 0) -> int:
    number = _get(value, key, int)
    if not least <= number < 2**62:
        raise ValueError(f"{key} is {number}")
    return number
