"""From the paths that a user gives to the files that are read."""

import codecs
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice

from shardio.errors import InputError, ShardError
from shardio.sources import detect, files, folders, tablefiles, tables
from shardio.sources.base import Bad, Place, Records, in_runs
from shardio.sources.compression import SUFFIXES
from shardio.sources.files import File
from shardio.sources.jsonl import parse_value
from shardio.sources.options import SourceOptions
from shardio.sources.pieces import Content, split

Notice = Callable[[str], None]  # hears why a file is left out
_SAMPLE, _MOST_PATTERNS = 100, 1000
_LONG_NOTE, _LONG_METADATA = 64 << 10, 4 << 20
_FAMILIES = {"jsonl": "json", "conllu": "conll", "arrow": "parquet"}
_DIGITS = re.compile(r"[0-9]+")
_NOTES = re.compile(r"(?i)(?<![a-z])(?:notes?|todo|readme|about|info|log|requirements|labels|vocab)(?![a-z])")
_METADATA = re.compile(
    r"(?i)(?<![a-z])(?:meta(?:data)?|config|info|labels?|vocab|schema|stats|[a-z]+2id|id2[a-z]+)(?![a-z])[^0-9]*$"
)
_PARTITION = re.compile(r"(\w+)=[^/]*(?=/)")


@dataclass(frozen=True)
class Unreadable:
    """A file that should be data and is not. As a part, it is one bad record."""

    path: str
    reason: str
    size = 0
    continues = False

    def key(self) -> str:
        return repr(self)

    def read(self) -> Iterator[Records]:
        return in_runs([(Bad(self.reason), 0, Place(self.path))])


Found = File | Unreadable


def total_size(paths: Sequence[str]) -> int | None:
    """The input's bytes, if they are quick to know. Also finds a missing file before any work is done."""
    sizes = [None if _is_many(path) else _look_up(path).size for path in paths]
    return None if None in sizes else sum(filter(None, sizes))


def find(paths: Sequence[str], options: SourceOptions, out: str | None, notice: Notice) -> Iterator[Found]:
    several = len(paths) > 1  # as the shell gives for data/*
    for path in paths:
        if _is_many(path):
            yield from _checked(_data_files(path, options, out, notice), path, notice)
        elif several and folders.is_dataset_file(path):
            notice(f"{path} is part of a shardio dataset")
        elif (
            several and not (options.format or detect.hint(path)) and (folders.is_stray(path) or folders.is_about(path))
        ):
            notice(f"{path} is not data")
        else:
            yield _look_up(path)


def first_labels(found: Iterator[Found], options: SourceOptions) -> tuple[tables.LabelNames, Iterator[Found]]:
    """The label names of the first table that has any, and the files as they were."""
    first = list(islice(found, _SAMPLE))
    named = (None, *detect.TABLES)
    readable = [file for file in first if isinstance(file, File) and not file.is_pipe]
    possible = [file for file in readable if len(first) == 1 or detect.hint(file.path) in named]
    return options.run(_labels, possible, options) if possible else {}, chain(first, found)


def _labels(found: list[File], options: SourceOptions) -> tables.LabelNames:
    return next(filter(None, (_file_labels(file, options) for file in found)), {})


def _file_labels(file: File, options: SourceOptions) -> tables.LabelNames:
    if file.size == 0:
        return {}
    with file.open() as stream:
        content = Content.of(file, stream, options)
        if content.format not in detect.TABLES:
            return {}
        with tablefiles.opened(stream if content.plain else content.chunks, content.format, file.name) as table:
            return table.labels


def _is_many(path: str) -> bool:
    return files.is_folder(path) or (glob.has_magic(path) and not files.exists(path))


def _look_up(path: str) -> Found:
    try:
        file = File.at(path)
    except ShardError:
        if files.is_broken_link(path):
            return Unreadable(path, "the link is broken")
        raise
    if file.size == 0 and path.lower().endswith(SUFFIXES):  # even nothing takes some bytes when it is compressed
        return Unreadable(path, "the file is named as compressed, but is empty")
    return file


def _data_files(path: str, options: SourceOptions, out: str | None, notice: Notice) -> Iterator[Found]:
    """Anything can be read as text, so text counts as data only where there is nothing else."""
    about: list[str] = []
    found = _without_about(folders.expand(path, out, notice), about)
    first = list(islice(found, _SAMPLE))
    if not first:
        raise InputError(f"{path} holds no data files" if files.is_folder(path) else f"no file matches {path}")
    kinds = {file: _kind(file, options) for file in first if isinstance(file, File)}
    structured = [file for file, (kind, _) in kinds.items() if kind not in ("text", None)]
    texts = [file for file, (kind, _) in kinds.items() if kind == "text"]
    if not options.format and structured and _could_be_the_data(texts, structured, options):
        raise InputError(
            f"{path} holds both plain text ({texts[0].name}) and other data ({structured[0].name}): "
            "choose with --format, or with a glob"
        )
    wanted = {_family(options.format)} if options.format else {"json", "conll", "parquet"} if structured else {"text"}
    sample = [file for file, (kind, _) in kinds.items() if kind in wanted]
    if not options.format:
        wanted |= {"json", "conll", "parquet"}
    patterns = {_pattern(file) for file in sample}
    usual = cache(partial(_usual_fields, sample, options))
    for file in chain(first, found):
        if isinstance(file, Unreadable):
            yield file
            continue
        kind, why = kinds.get(file) or _kind(file, options)
        why = why or f"{file.name} is {kind}, unlike the data around it"
        if kind == "json" and kind in wanted and _is_metadata(file, usual):
            notice(f"{file.name} shares no field with the examples around it; to keep it, give it as a source")
        elif kind in wanted:
            if len(patterns) < _MOST_PATTERNS and not detect.hint(file.path):
                patterns.add(_pattern(file))
            yield file
        elif file.size and _pattern(file) in patterns:
            yield Unreadable(file.path, f"it is named like the data files, but {why.removeprefix(file.name).strip()}")
        else:
            notice(why)
    for name in about if "text" in wanted else ():
        notice(f"{name} is not taken for data; to keep it, give it as a source with --format text")


def _without_about(paths: Iterator[str], about: list[str]) -> Iterator[Found]:
    """Sets aside READMEs and the like. Those that could pass for plain text data are added to `about`."""
    for path in paths:
        if not folders.is_about(path):
            yield _look_up(path)
        elif detect.suffix(path) == ".txt":
            about.append(path)


def _could_be_the_data(texts: list[File], structured: list[File], options: SourceOptions) -> bool:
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


def _pattern(file: File) -> str:
    """The same for the files of a numbered series."""
    return _DIGITS.sub("0", os.path.basename(file.path))


def _lone_object(file: File) -> dict[str, object] | None:
    """The object, if a .json file holds just one."""
    if detect.hint(file.path) != "json" or (file.size or 0) > _LONG_METADATA:
        return None
    value = parse_value(file.read().removeprefix(codecs.BOM_UTF8))
    return value if isinstance(value, dict) else None


def _first_records(file: File, options: SourceOptions) -> list[dict[str, object]]:
    with suppress(ShardError):  # it is reported when the file is read
        for part in split(file, options, {}):
            return [record for run in islice(part.read(), 1) for record in run.records if isinstance(record, dict)]
    return []


def _usual_fields(sample: list[File], options: SourceOptions) -> Counter[str]:
    """How many of the first records have each field."""
    options = SourceOptions(options.format, options.encoding)
    data = (file for file in sample if not _METADATA.search(os.path.basename(file.path)))
    return Counter(name for file in data for record in _first_records(file, options) for name in record)


def _is_metadata(file: File, usual: Callable[[], Counter[str]]) -> bool:
    """One object that shares no field with the others. Numbered files, which may be millions, are not opened."""
    name = os.path.basename(file.path)
    named = _METADATA.search(name)
    if (not named and _DIGITS.search(name)) or not (record := _lone_object(file)):
        return False
    own = 0 if named else 1  # the file itself may have been counted
    counts = usual()
    return all(counts[field] <= own for field in record) and any(count > own for count in counts.values())


def _checked(found: Iterator[Found], path: str, notice: Notice) -> Iterator[Found]:
    """Refuses a file beside its compressed copy, and tells of columns that are only in the names of folders."""
    stems: dict[str, str] = {}
    told = set(_PARTITION.findall(path + "/")) if files.is_folder(path) else set()
    for file in found:
        stem = os.path.splitext(file.path)[0] if file.path.lower().endswith(SUFFIXES) else file.path
        if isinstance(file, File):
            if stem in stems:
                raise InputError(
                    f"{stems[stem]} and {file.path} look like copies of one file: choose with a glob, or name both"
                )
            stems = {other: name for other, name in stems.items() if stem.startswith(other)} | {stem: file.path}
        for match in _PARTITION.finditer(file.path) if "=" in file.path else ():
            if match[1] not in told:
                told.add(match[1])
                notice(f"the partition column {match[1]!r}: folder names such as {match[0]} do not become fields")
        yield file


def _kind(file: File, options: SourceOptions) -> tuple[str | None, str | None]:
    """The family of a file's format, or why it has none. One that is named as data is not opened here."""
    if file.size is None:
        return None, f"{file.name} is not a regular file"
    if hinted := detect.hint(file.path):
        return _family(hinted), None
    if not file.size:
        return None, f"{file.name} is empty"
    lines = options.format in ("text", "conll")  # which the content cannot rule out
    try:
        with file.open() as stream:
            kind = _family(Content.of(file, stream, replace(options, format=None)).format)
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


def _family(format: str | None) -> str | None:
    return format and _FAMILIES.get(format, format)
