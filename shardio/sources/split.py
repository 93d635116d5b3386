"""Turns files into parts: a large file is split by its format, and neighbouring small files are bundled.

A survey of the first files comes before that. It learns what a single file may not show, such as the dialect of CoNLL.
"""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from shardio.errors import InputError
from shardio.sources.content import Content, is_named_as_compressed, suffix
from shardio.sources.cuts import cut_stream, find_ranges
from shardio.sources.detect import format_by_suffix, open_input, refuse_unused_options
from shardio.sources.formats.base import InputFormat, ReadContext, UnsupportedFormatError, data_parts
from shardio.sources.formats.json import JSON_LAYOUT, parse_json
from shardio.sources.options import SourceOptions
from shardio.sources.parts import (
    MAX_RECORD_BYTES,
    PART_BYTES,
    BadRecord,
    DataPart,
    LabelNames,
    LazyPart,
    Parser,
    Part,
    Place,
    Records,
    group_into_runs,
)
from shardio.storage.listing import SourceFile, map_files

SAMPLE_FILES = 100  # What the files of an input have in common is judged by this many.
_SMALL_FILE_BYTES = 1 << 20
_MIN_WEIGHT = 2 << 10  # Opening a file takes as long as parsing this many bytes.

Notify = Callable[[str], None]


@dataclass(frozen=True)
class UnreadableFile:
    """A file that should be data and is not. As a part, it is one bad record."""

    path: str
    reason: str
    size = 0
    continues = False

    def key(self) -> str:
        return repr(self)

    def read(self) -> Iterator[Records]:
        return group_into_runs([(BadRecord(self.reason), 0, Place(self.path))])


@dataclass(frozen=True)
class FileRange:
    """A part that is a range of a plain file, which the worker reads for itself."""

    file: SourceFile
    start: int
    size: int
    parser: Parser

    @property
    def continues(self) -> bool:
        return self.start > 0

    def key(self) -> str:
        return repr((self.file.key(), self.start, self.size, self.parser))

    def read(self) -> Iterator[Records]:
        return self.parser.read(self.file.read(self.start, self.size), self.file.path)


FoundFile = SourceFile | UnreadableFile
_Member = SourceFile | FileRange | DataPart  # A whole file in a bundle: not yet opened, or already its one part.


def split_files(found: Iterator[FoundFile], options: SourceOptions) -> tuple[Iterator[Part], LabelNames]:
    """The parts of these files, and the names of their int labels."""
    first = list(islice(found, SAMPLE_FILES))
    # A lone file is surveyed whatever its name, in case it is a misnamed table.
    surveyed = [file for file in first if isinstance(file, SourceFile) and (len(first) == 1 or _needs_survey(file))]
    context = _survey(surveyed, options)
    return _all_parts(chain(first, found), context), context.labels


def split_file(file: SourceFile, context: ReadContext) -> Iterator[FileRange | DataPart]:
    with open_input(file, context.options) as (input_format, content):
        yield from _split_content(input_format, content, context)


def _split_content(input_format: InputFormat, content: Content, context: ReadContext) -> Iterator[FileRange | DataPart]:
    refuse_unused_options(input_format, content, context.options)
    if input_format.split:
        return input_format.split(content, context)
    assert input_format.parser
    parser = input_format.parser(content, context)
    if content.is_plain:
        ranges = find_ranges(content, parser.record_end())
        return (FileRange(content.file, start, size, parser) for start, size in ranges)
    return data_parts(content, cut_stream(content.chunks(), parser.record_end(), content.name), parser)


# The survey of the first files


def _needs_survey(file: SourceFile) -> bool:
    named_as = format_by_suffix(file.path)
    return named_as is None or named_as.needs_survey


def _survey(files: list[SourceFile], options: SourceOptions) -> ReadContext:
    """Learn what these files have in common."""
    files = [file for file in files if file.size != 0 and not file.is_pipe]
    context = options.run(_read_samples, files, options) if files else ReadContext(options)
    return replace(context, options=options)  # A worker's copy of the options has no executor.


def _read_samples(files: list[SourceFile], options: SourceOptions) -> ReadContext:
    def read_sample(file: SourceFile) -> tuple[InputFormat, Content, LabelNames] | None:
        try:
            with open_input(file, options, verify_unchanged=False) as (entry, content), closing(content):
                return (entry, content, entry.label_names(content)) if entry.needs_survey else None
        except InputError:
            if not _is_small_text(file):  # The fault of a small text is reported in its turn, and may be skipped then.
                raise
        return None

    samples = list(filter(None, map_files(read_sample, files)))
    contents: dict[InputFormat, list[Content]] = {}
    for entry, content, _ in samples:
        contents.setdefault(entry, []).append(content)
    layouts = {entry.name: entry.common_layout(contents[entry]) for entry in contents}
    return ReadContext(options, next((labels for _, _, labels in samples if labels), {}), layouts)


# Splitting and bundling


def _all_parts(found: Iterable[FoundFile], context: ReadContext) -> Iterator[Part]:
    """Split the files here, or with an executor leave as much of that as possible to its workers."""
    for group in _group_files(found):
        if isinstance(group, UnreadableFile):
            yield group
        elif context.options.executor and not group[0].is_pipe:
            yield from _split_unread(group, context)
        else:
            yield from _split_group(group, context)


def _group_files(found: Iterable[FoundFile]) -> Iterator[list[SourceFile] | UnreadableFile]:
    """Each large file alone, and small ones in groups of about PART_BYTES. No part spans two groups."""
    group: list[SourceFile] = []
    weight = 0
    for file in found:
        if group and (isinstance(file, UnreadableFile) or not _is_small(file) or weight >= PART_BYTES):
            yield group
            group, weight = [], 0
        if isinstance(file, UnreadableFile):
            yield file
        elif _is_small(file):
            group.append(file)
            weight += max(_weight(file), _MIN_WEIGHT)
        else:
            yield [file]
    if group:
        yield group


def _split_unread(group: list[SourceFile], context: ReadContext) -> Iterator[Part]:
    """Parts for a cluster, whose subparts are those of `_split_group`. They are found without reading any records."""
    file = group[0]
    if _weight(file) > PART_BYTES and not is_named_as_compressed(file.path):
        with open_input(file, context.options) as (input_format, content):
            refuse_unused_options(input_format, content, context.options)
            if content.is_plain and input_format.split is None:
                yield from _split_content(input_format, content, context)
                return
            if content.is_plain and input_format.split_unread:
                yield from input_format.split_unread(content, context)
                return
    yield LazyPart(sum(map(_weight, group)), partial(_split_group, group, context))


def _split_group(group: list[SourceFile], context: ReadContext) -> Iterator[Part]:
    """Split the files of a group. Those whose content is small too, once decompressed, are bundled."""
    members: list[_Member] = []
    weight = 0
    for file in map_files(_fetch_if_opened_here, group):
        for member, is_whole_file in _members(file, context):
            if members and (not is_whole_file or weight >= PART_BYTES):
                yield _bundle(members, context)
                members, weight = [], 0
            if is_whole_file:
                members.append(member)
                weight += max(_weight(member), _MIN_WEIGHT)
            else:
                yield _bundle([member], context)
    if members:
        yield _bundle(members, context)


def _fetch_if_opened_here(file: SourceFile) -> SourceFile:
    """Fetch a small file ahead of splitting it, so that the requests for many such files overlap."""
    return file.fetched() if file.high_latency and _is_small(file) and not _is_small_text(file) else file


def _members(file: SourceFile, context: ReadContext) -> Iterator[tuple[_Member, bool]]:
    """The parts of a file, each with whether it is the whole of a small file."""
    if _is_small_text(file):
        yield file, True
        return
    parts = split_file(file, context)
    for part in parts:
        if part.continues or _weight(part) >= _SMALL_FILE_BYTES:
            yield part, False
            continue
        second = next(parts, None)  # The first section of a table may be small, and yet not the last.
        yield part, second is None
        if second:
            yield second, False


def _bundle(members: list[_Member], context: ReadContext) -> Part:
    if len(members) == 1 and not isinstance(members[0], SourceFile):
        return members[0]
    return FileBundle(members, context)


def _is_small(file: SourceFile) -> bool:
    return file.size is not None and file.size < _SMALL_FILE_BYTES


def _is_small_text(file: SourceFile) -> bool:
    """Whether a file's name and size show that its content is small, so that opening it is left to a worker."""
    named_as = format_by_suffix(file.path)
    return _is_small(file) and bool(named_as and not named_as.is_binary) and not is_named_as_compressed(file.path)


def _weight(member: _Member) -> int:
    """How many bytes there are to parse, as far as that is known."""
    return len(member.data) if isinstance(member, DataPart) else member.size or 0


@dataclass(frozen=True)
class FileBundle:
    """A part made of whole small files."""

    members: list[_Member]
    context: ReadContext
    continues = False

    @property
    def size(self) -> int:
        return sum(member.size or 0 for member in self.members)

    def key(self) -> str:
        keys = [member.key() for member in self.members]
        return hashlib.sha256(ascii((keys, self.context)).encode()).hexdigest()

    def read(self) -> Iterator[Records]:
        return group_into_runs(self._entries())

    def _entries(self) -> Iterator[tuple[Any, int, Place]]:
        files = map_files(SourceFile.fetched, [member for member in self.members if isinstance(member, SourceFile)])
        expanded = single_objects = 0
        for member in self.members:
            if not isinstance(member, SourceFile):
                yield from _entries_of(member, 0)
                continue
            file = next(files)
            if entry := self._read_single_object(file):
                single_objects += 1
                if single_objects == 1:
                    yield JSON_LAYOUT, 0, Place(file.path)
                yield entry
                continue
            try:
                lines = 0
                for part in split_file(file, self.context):
                    expanded += _weight(part)
                    if expanded > MAX_RECORD_BYTES:
                        raise InputError(f"{file.path} is compressed: end its name with .gz, .zst, .bz2 or .xz")
                    lines = yield from _entries_of(part, lines)
            except UnsupportedFormatError as error:
                if len(self.members) == 1:
                    raise
                # One file among many is a bad record, which --skip-bad can leave out.
                yield BadRecord(str(error).removeprefix(file.path).strip()), 0, Place(file.path)

    def _read_single_object(self, file: SourceFile) -> tuple[Any, int, Place] | None:
        """Read a .json file that holds one example, without detecting its format. A folder may hold millions."""
        options = self.context.options
        has_options = options.encoding or options.eos or options.group_by or options.separator
        if suffix(file.path) != ".json" or has_options or options.format not in (None, "json"):
            return None
        data = file.read()
        if not data.strip():
            return BadRecord("the file is empty"), 0, Place(file.path)
        record = parse_json(data) if data.startswith(b"{") else None
        return (record, len(data), Place(file.path, 1)) if isinstance(record, dict) else None


def _entries_of(part: Part, earlier_lines: int) -> Generator[tuple[Any, int, Place], None, int]:
    """Yield a part's (record, size, place) entries, and return how many lines of its file have then been read."""
    lines = earlier_lines
    for run in part.read():
        yield from ((remark, 0, place.after(earlier_lines)) for remark, place in run.remarks)
        places = (run.place(index).after(earlier_lines) for index in range(len(run.records)))
        yield from zip(run.records, run.sizes, places, strict=True)
        lines += run.lines
    return lines
