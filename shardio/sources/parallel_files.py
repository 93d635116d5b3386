"""Parallel files: line N of each file is a field of example N, as with words, tags and classes, or two languages."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import msgpack

from shardio.errors import InputError, UsageError
from shardio.format.schema import WORD_NAMES, is_aligned_name, is_label_name
from shardio.format.tags import are_known_tags, fraction
from shardio.sources.content import Content, decode_lines
from shardio.sources.cuts import stream_lines
from shardio.sources.detect import open_input
from shardio.sources.options import SourceOptions
from shardio.sources.parts import (
    PART_BYTES,
    BadRecord,
    DataPart,
    Layout,
    LazyPart,
    Parser,
    Part,
    Place,
    Records,
    group_into_runs,
)
from shardio.storage.listing import SourceFile

CLASS_NAME = re.compile(r"(?i)(?<![a-z])(?:labels?|intents?|class(?:es)?|category|sentiment|domain|topic)(?![a-z])")
SOURCE_SIDES = ("src", "source", "in", "input", "inputs")
TARGET_SIDES = ("tgt", "trg", "target", "out", "output", "outputs")
is_language = re.compile(
    "ar|bg|bn|ca|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hr|hu|id|it|ja|ko|lt|lv|nl|no|pl|pt|ro|ru|sk|sl|sr|sv|sw|ta|th|tr"
    "|uk|ur|vi|zh"
).fullmatch


def parallel_parts(files: Sequence[SourceFile], options: SourceOptions) -> Iterator[Part]:
    """The parts of the files for the columns of `options.parallel`."""
    columns = options.parallel or ()
    if len(files) != len(columns):
        raise UsageError(f"parallel names {len(columns)} columns, so it needs as many files, not {len(files)}")
    if options.executor and not any(file.is_pipe for file in files):
        return iter([LazyPart(sum(file.size or 0 for file in files), partial(_split, files, options))])
    return _split(files, options)


def _split(files: Sequence[SourceFile], options: SourceOptions) -> Iterator[Part]:
    with ExitStack() as stack:
        contents = [stack.enter_context(open_input(file, SourceOptions("text", options.encoding)))[1] for file in files]
        parser = _learn_parser(options.parallel or (), contents, options.eos)
        for number, pieces in enumerate(_cut_together(contents)):
            yield DataPart(files[0].path, msgpack.packb(pieces), sum(map(len, pieces)), number > 0, parser)


def _cut_together(contents: Sequence[Content]) -> Iterator[list[bytes]]:
    """Pieces of all the files that have the same lines. Only blank lines may follow the end of another file."""
    lines = [stream_lines(content.chunks(), content.name) for content in contents]
    held: list[tuple[bytes, ...]] = []
    size = 0
    for number, row in enumerate(zip_longest(*lines, fillvalue=b""), 1):
        if b"" in row:
            longer = [content for content, line in zip(contents, row, strict=True) if line.strip(b" \t\r\n\x1a")]
            if longer:
                raise InputError(
                    f"{longer[0].name}, line {number}: {contents[row.index(b'')].name} has ended before this line, "
                    "but parallel files must have the same number of lines"
                )
            continue
        held.append(row)
        size += sum(map(len, row))
        if size >= PART_BYTES:
            yield list(map(b"".join, zip(*held, strict=True)))
            held, size = [], 0
    if held:
        yield list(map(b"".join, zip(*held, strict=True)))


class _ParallelColumn(NamedTuple):
    """A field, and the file that it comes from."""

    name: str
    file: str
    is_class: bool  # Whether each line is one value. Otherwise it is a list of words.
    is_tags: bool  # Whether each line must have one item for each word.


def _learn_parser(names: Sequence[str], contents: Sequence[Content], eos: str | None) -> "_ParallelParser":
    samples = [[line.split() for line in content.sample_lines] for content in contents]
    words = next((column for column, name in enumerate(names) if name in WORD_NAMES), 0)
    columns = []
    for name, content, sample in zip(names, contents, samples, strict=True):
        is_tags = _holds_tags(name, sample, samples[words])
        is_class = not is_tags and _holds_classes(name, sample, is_first=sample is samples[words])
        columns.append(_ParallelColumn(name, content.name, is_class, is_tags))
    if columns[words].is_class or columns[words].is_tags:
        words = next(
            (number for number, column in enumerate(columns) if not (column.is_class or column.is_tags)), words
        )
    if eos and any(column.is_tags for column in columns):
        raise InputError("--eos would leave its word with no tag, so it is only for parallel files that have no tags")
    return _ParallelParser(tuple(columns), columns[words], eos)


def _holds_tags(name: str, lines: Sequence[list[str]], word_lines: Sequence[list[str]]) -> bool:
    if name in WORD_NAMES:
        return False
    if is_aligned_name(name) or (max(map(len, lines)) > 1 and are_lines_of_tags(lines)):
        return True
    return is_label_name(name) and lines is not word_lines and share_of_equal_lengths(word_lines, lines) > 0.5


def _holds_classes(name: str, lines: Sequence[list[str]], is_first: bool) -> bool:
    if name in (*WORD_NAMES, *SOURCE_SIDES, *TARGET_SIDES, "text") or (name != "id" and is_language(name)):
        return False
    return bool(CLASS_NAME.search(name)) or (not is_first and max(map(len, lines)) <= 1)


def share_of_equal_lengths(first: Sequence[list[str]], second: Sequence[list[str]]) -> float:
    """Among the lines on which the first file has several words."""
    pairs = [(len(one), len(other)) for one, other in zip(first, second, strict=False) if len(one) > 1]
    return fraction(lambda pair: pair[0] == pair[1], pairs)


def are_lines_of_tags(lines: Sequence[list[str]]) -> bool:
    return are_known_tags([word for line in lines[:200] for word in line])


@dataclass(frozen=True)
class _ParallelParser(Parser):
    """Parses a list of what `_cut_together` gave."""

    columns: tuple[_ParallelColumn, ...]
    words: _ParallelColumn  # The one that tags must match.
    eos: str | None

    def layout(self) -> Layout:
        fields = tuple(
            (column.name, f"{'each line' if column.is_class else 'the words'} of {column.file}")
            for column in self.columns
        )
        return Layout("parallel files, with one example to a line", fields)

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        all_lines, all_faults = zip(*map(decode_lines, msgpack.unpackb(data)), strict=True)

        def entries() -> Iterator[tuple[Any, int, Place]]:
            for index, lines in enumerate(zip(*all_lines, strict=True)):
                if any(map(str.strip, lines)):
                    record, file = self._parse_lines(lines, [faults.get(index) for faults in all_faults])
                    yield record, sum(map(len, lines)), Place(file, index + 1)

        return group_into_runs(entries(), len(all_lines[0]))

    def _parse_lines(self, lines: Sequence[str], faults: Sequence[BadRecord | None]) -> tuple[Any, str]:
        """The record, and the file to name for it."""
        record: dict[str, Any] = {}
        for column, line, fault in zip(self.columns, lines, faults, strict=True):
            if fault or (column.is_class and not line.strip()):
                return fault or BadRecord("the line has no class"), column.file
            record[column.name] = line.strip() if column.is_class else line.split() + ([self.eos] if self.eos else [])
        words = record[self.words.name]
        for column in self.columns:
            if column.is_tags and isinstance(words, list) and len(record[column.name]) != len(words):
                expected = f"the same line of {self.words.file} has {len(words)} words"
                return BadRecord(f"the line has {len(record[column.name])} tags, but {expected}"), column.file
        return record, self.columns[0].file
