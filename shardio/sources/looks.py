"""What the files of a folder hold, judged by their names and by a short look inside."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from shardio.errors import ShardError
from shardio.sources import detect, files
from shardio.sources.files import File
from shardio.sources.jsonl import parse_value
from shardio.sources.options import SourceOptions
from shardio.sources.pieces import Content, Context, split

_AT_ONCE = 256  # files
_LONG_NOTE, _LONG_METADATA = 64 << 10, 4 << 20
_FAMILIES = {"jsonl": "json", "conllu": "conll", "arrow": "parquet"}
DIGITS = re.compile(r"[0-9]+")
_NOTES = re.compile(r"(?i)(?<![a-z])(?:notes?|todo|readme|about|info|log|requirements|labels|vocab)(?![a-z])")
_METADATA = re.compile(
    r"(?i)(?<![a-z])(?:meta(?:data)?|config|info|labels?|vocab|schema|stats|[a-z]+2id|id2[a-z]+)(?![a-z])[^0-9]*$"
)
T = TypeVar("T")


class Look(NamedTuple):
    kind: str | None  # the family of the file's format
    why: str | None = None  # it has none
    lone: tuple[str, ...] = ()  # the fields of its one object, if that may be metadata


def of(found: Iterator[T], options: SourceOptions) -> Iterator[tuple[T, Look]]:
    while batch := list(islice(found, _AT_ONCE)):
        named = [_by_name(file) if isinstance(file, File) else Look(None) for file in batch]
        unknown = [file for file, look in zip(batch, named, strict=True) if look is None]
        opened = iter(options.run(_inside, unknown, options) if unknown else ())
        yield from ((file, look or next(opened)) for file, look in zip(batch, named, strict=True))


def _by_name(file: File) -> Look | None:
    """Files that are named as data, which may be millions, are not opened, unless one may be metadata."""
    if file.is_pipe:
        return Look(None, f"{file.name} is not a regular file")
    hinted, name = detect.hint(file.path), os.path.basename(file.path)
    if not hinted or (hinted == "json" and (_METADATA.search(name) or not DIGITS.search(name))):
        return None
    return Look(family(hinted))


def _inside(found: list[File], options: SourceOptions) -> list[Look]:
    return list(files.each(lambda file: Look(*_kind(file, options), tuple(_lone_object(file) or ())), found))


def _kind(file: File, options: SourceOptions) -> tuple[str | None, str | None]:
    if hinted := detect.hint(file.path):
        return family(hinted), None
    if not file.size:
        return None, f"{file.name} is empty"
    lines = options.format in ("text", "conll")  # which the content cannot rule out
    try:
        with file.open(checked=False) as stream:
            kind = family(Content.of(file, stream, replace(options, format=None)).format)
    except detect.Unsure as error:
        if lines:
            return options.format, None
        if options.format or _NOTES.search(os.path.basename(file.path)):
            return None, str(error)
        raise
    except detect.Foreign as error:
        return None, str(error)
    if lines and (kind in ("text", "conll") or detect.suffix(file.path) == ".txt"):
        return options.format, None
    return kind, None


def family(format: str | None) -> str | None:
    return format and _FAMILIES.get(format, format)


def could_be_the_data(texts: list[File], structured: list[File], options: SourceOptions) -> bool:
    """Whether text files are too many or too long to be notes, or the other files too slight to be the data."""
    texts = [file for file in texts if not _NOTES.search(os.path.basename(file.path))]
    text_size, other_size = (sum(file.size or 0 for file in each) for each in (texts, structured))
    if len(texts) > 3 * len(structured) + 3 or text_size > max(other_size, _LONG_NOTE):
        return True
    if all(_METADATA.search(os.path.basename(file.path)) and detect.hint(file.path) == "json" for file in structured):
        return bool(texts)
    return len(texts) >= len(structured) and all(
        _lone_object(file) or (detect.suffix(file.path) == ".txt" and not _first_records(file, options))
        for file in structured
    )


def _lone_object(file: File) -> dict[str, object] | None:
    """The object, if a .json file holds just one."""
    if detect.hint(file.path) != "json" or (file.size or 0) > _LONG_METADATA:
        return None
    value = parse_value(file.read().removeprefix(codecs.BOM_UTF8))
    return value if isinstance(value, dict) else None


def _first_records(file: File, options: SourceOptions) -> list[dict[str, object]]:
    with suppress(ShardError):  # it is reported when the file is read
        for part in split(file, Context(options, {})):
            return [record for run in islice(part.read(), 1) for record in run.records if isinstance(record, dict)]
    return []


def usual_fields(sample: list[File], options: SourceOptions) -> Counter[str]:
    """How many of the first records have each field."""
    data = [file for file in sample if not _METADATA.search(os.path.basename(file.path))]
    firsts = files.each(partial(_first_records, options=SourceOptions(options.format, options.encoding)), data)
    return Counter(name for records in firsts for record in records for name in record)


def is_metadata(file: File, fields: tuple[str, ...], usual: Counter[str]) -> bool:
    """Whether a file's one object shares no field with the others."""
    own = 0 if _METADATA.search(os.path.basename(file.path)) else 1  # the file itself may have been counted
    return all(usual[field] <= own for field in fields) and any(count > own for count in usual.values())
