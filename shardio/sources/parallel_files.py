"""Parallel files: line N of each file is a field of example N, as with words, tags and classes, or two languages."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import combinations, zip_longest
from statistics import StatisticsError, correlation
from typing import Any, NamedTuple

import msgpack

from shardio.errors import InputError, UsageError
from shardio.format.schema import WORD_NAMES, is_aligned_name, is_label_name
from shardio.format.tags import are_known_tags, fraction
from shardio.sources.content import Content, decode_lines
from shardio.sources.cuts import cut_stream
from shardio.sources.detect import open_input
from shardio.sources.options import SourceOptions
from shardio.sources.parts import (
    LINE_END,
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
from shardio.storage.listing import SourceFile, map_files

_CLASS_NAME = re.compile(r"(?i)(?<![a-z])(?:labels?|intents?|class(?:es)?|category|sentiment|domain|topic)(?![a-z])")
_TAG_FILE_NAME = re.compile(r"(?i)(?<![a-z])(?:tags?|labels?|slots?|pos|ner|out)(?![a-z])")
_SOURCE_SIDES = ("src", "source", "in", "input", "inputs")
_TARGET_SIDES = ("tgt", "trg", "target", "out", "output", "outputs")
_is_language = re.compile(
    "ar|bg|bn|ca|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hr|hu|id|it|ja|ko|lt|lv|nl|no|pl|pt|ro|ru|sk|sl|sr|sv|sw|ta|th|tr"
    "|uk|ur|vi|zh"
).fullmatch
_MOST_FILES_IN_A_SET = 20  # A folder of more texts is a corpus of documents.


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
        contents = [stack.enter_context(open_input(file, _as_text(options)))[1] for file in files]
        parser = _learn_parser(options.parallel or (), contents, options.eos)
        for number, pieces in enumerate(_cut_together(contents)):
            yield DataPart(files[0].path, msgpack.packb(pieces), sum(map(len, pieces)), number > 0, parser)


def _as_text(options: SourceOptions) -> SourceOptions:
    return SourceOptions("text", options.encoding)


def _cut_together(contents: Sequence[Content]) -> Iterator[list[bytes]]:
    """Pieces of all the files that have the same lines. Only blank lines may follow the end of another file."""

    def lines(content: Content) -> Iterator[bytes]:
        for piece in cut_stream(content.chunks(), LINE_END, content.name):
            yield from BytesIO(piece)

    held: list[tuple[bytes, ...]] = []
    size = 0
    for number, row in enumerate(zip_longest(*map(lines, contents), fillvalue=b""), 1):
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
    is_tags: bool  # Whether each line must have as many words as the first list has.


def _learn_parser(names: Sequence[str], contents: Sequence[Content], eos: str | None) -> "_ParallelParser":
    samples = [[line.split() for line in content.sample_lines] for content in contents]
    words = next((sample for name, sample in zip(names, samples, strict=True) if name in WORD_NAMES), samples[0])
    columns = []
    for name, content, sample in zip(names, contents, samples, strict=True):
        is_tag_name = is_aligned_name(name) and name not in WORD_NAMES
        is_aligned = sample is not words and _share_of_equal_lengths(words, sample) > 0.5
        is_tags = is_tag_name or (is_aligned and (is_label_name(name) or _are_lines_of_tags(sample)))
        is_text = name in (*WORD_NAMES, *_SOURCE_SIDES, *_TARGET_SIDES, "text") or (
            name != "id" and bool(_is_language(name))
        )
        is_class = bool(_CLASS_NAME.search(name)) or (sample is not words and max(map(len, sample)) <= 1)
        columns.append(_ParallelColumn(name, content.name, is_class and not (is_tags or is_text), is_tags))
    if eos and any(column.is_tags for column in columns):
        raise InputError("--eos would leave its word with no tag, so it is only for parallel files that have no tags")
    return _ParallelParser(tuple(columns), eos)


def _share_of_equal_lengths(first: Sequence[list[str]], second: Sequence[list[str]]) -> float:
    """Among the lines on which the first file has several words."""
    pairs = [(len(one), len(other)) for one, other in zip(first, second, strict=False) if len(one) > 1]
    return fraction(lambda pair: pair[0] == pair[1], pairs)


def _are_lines_of_tags(lines: Sequence[list[str]]) -> bool:
    return are_known_tags([word for line in lines[:200] for word in line])


@dataclass(frozen=True)
class _ParallelParser(Parser):
    """Parses a list of what `_cut_together` gave."""

    columns: tuple[_ParallelColumn, ...]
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
        words = next((column for column in self.columns if not (column.is_class or column.is_tags)), None)
        for column in self.columns:
            if words and column.is_tags and len(record[column.name]) != len(record[words.name]):
                counts = (
                    f"{len(record[column.name])} tags, but the same line of {words.file} has {len(record[words.name])}"
                )
                return BadRecord(f"the line has {counts} words"), column.file
        return record, self.columns[0].file


# Recognising a set of parallel files that the user gave with no option


class _TextStart(NamedTuple):
    """The words on the first lines of a file."""

    path: str
    lines: list[list[str]]
    is_whole: bool


def refuse_parallel_set(files: Sequence[SourceFile], options: SourceOptions, are_named: bool) -> None:
    """Ask for --parallel if some of these files are evidently such a set. One after another, they would be misread.

    If the user named each file, two languages may be meant as one text, so only tags and classes count.
    """
    if options.format or options.group_by or options.spans or options.separator:
        return
    folders = defaultdict(list)
    for file in files:
        if file.size:
            folders[os.path.dirname(file.path)].append(file)
    for siblings in folders.values():
        found = (
            options.run(_find_set, siblings, options, are_named) if 1 < len(siblings) <= _MOST_FILES_IN_A_SET else {}
        )
        if found:
            raise InputError(
                f"these are parallel files, whose lines belong together: give {shlex.join(found.values())} "
                f"as the sources, with --parallel {','.join(found)}"
            )


def _find_set(files: list[SourceFile], options: SourceOptions, are_named: bool) -> dict[str, str]:
    """The file of each column of the first set among these files, or nothing."""

    def read_start(file: SourceFile) -> _TextStart | None:
        try:
            with open_input(file, _as_text(options), verify_unchanged=False) as (_, content):
                lines = "\n".join(content.sample_lines).rstrip().split("\n")
                return _TextStart(file.path, [line.split() for line in lines], content.is_short)
        except InputError:  # It is not text, which is reported when the file is read.
            return None

    texts = list(filter(None, map_files(read_start, files)))
    for words in texts:
        if fraction(lambda line: len(line) > 1, words.lines) < 0.5 or _are_lines_of_tags(words.lines):
            continue
        others = [other for other in texts if other is not words and _may_have_same_lines(words, other)]
        others.sort(key=lambda other: -len(_name_pieces(words.path) & _name_pieces(other.path)))
        tags = [other.path for other in others if _holds_tags_of(words, other)]
        classes = [other.path for other in others if other.path not in tags and _holds_classes(other)]
        if tags or classes:
            return (
                {"token": words.path}
                | dict(zip(["tag"], tags, strict=False))
                | dict(zip(["label"], classes, strict=False))
            )
    for first, second in () if are_named else combinations(texts, 2):
        if sides := _translation_sides(first, second):
            return sides
    return {}


def _may_have_same_lines(first: _TextStart, second: _TextStart) -> bool:
    shorter, longer = sorted((first, second), key=lambda text: len(text.lines))
    return len(shorter.lines) == len(longer.lines) or not shorter.is_whole


def _holds_tags_of(words: _TextStart, other: _TextStart) -> bool:
    if _share_of_equal_lengths(words.lines, other.lines) < 0.6:
        return False
    return _are_lines_of_tags(other.lines) or (
        bool(_TAG_FILE_NAME.search(os.path.basename(other.path))) and _vocabulary(other) < _vocabulary(words)
    )


def _holds_classes(text: _TextStart) -> bool:
    """A list of the classes themselves has each of them once."""
    is_named_so = bool(_CLASS_NAME.search(os.path.basename(text.path)))
    return (
        is_named_so
        and all(len(line) == 1 for line in text.lines)
        and (len(text.lines) < 10 or _vocabulary(text) < len(text.lines))
    )


def _vocabulary(text: _TextStart) -> int:
    return len({word for line in text.lines[:200] for word in line})


def _name_pieces(path: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", os.path.basename(path).lower()))


def _translation_sides(first: _TextStart, second: _TextStart) -> dict[str, str]:
    """The source and the target, if the names differ only in a language or a side and the lines go together."""
    first_name, second_name = (re.findall(r"[^\W_]+", os.path.basename(text.path).lower()) for text in (first, second))
    differences = [(one, other) for one, other in zip_longest(first_name, second_name) if one != other]
    if len(differences) != 1 or not _may_have_same_lines(first, second):
        return {}
    ((one, other),) = differences
    if one in _TARGET_SIDES and other in _SOURCE_SIDES:
        first, second = second, first
    elif not (one in _SOURCE_SIDES and other in _TARGET_SIDES) and not (
        _is_language(one) and _is_language(other) and _lengths_go_together(first, second)
    ):
        return {}
    return {"src": first.path, "tgt": second.path}


def _lengths_go_together(first: _TextStart, second: _TextStart) -> bool:
    """Texts in two languages may be unrelated. In a translation, long lines stand beside long ones."""
    if first.is_whole and second.is_whole:
        return len(first.lines) > 1
    sizes = [(len("".join(one)), len("".join(other))) for one, other in zip(first.lines, second.lines, strict=False)]
    try:
        return correlation([one for one, _ in sizes], [other for _, other in sizes]) > 0.5
    except StatisticsError:
        return False
