"""Many small files as one part."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from shardio.errors import InputError
from shardio.sources import detect, files, tables
from shardio.sources.base import MAX_RECORD, PART_BYTES, Bad, Part, Place, Records, Uncut, in_runs
from shardio.sources.compression import SUFFIXES
from shardio.sources.conll import FEW_LINES, Conll
from shardio.sources.conllu import Conllu
from shardio.sources.files import File
from shardio.sources.jsonl import parse_value
from shardio.sources.options import SourceOptions
from shardio.sources.pieces import Content, FileRange, Piece, described, line_parser, split

_SMALL = 1 << 20
_SAMPLE = 100  # files
_LEAST_WEIGHT = 2 << 10  # opening a file takes as long as parsing this much
_Member = File | FileRange | Piece  # a whole file: not yet opened, or already cut into its one piece
_Dialects = tuple[Conll | None, list[tuple[str, object]]]


@dataclass(frozen=True)
class Bundle:
    members: list[_Member]
    options: SourceOptions
    labels: tables.LabelNames
    usual: Conll | None
    continues = False

    @property
    def size(self) -> int:
        return sum(member.size or 0 for member in self.members)

    def key(self) -> str:
        keys = [member if isinstance(member, File) else member.key() for member in self.members]
        return hashlib.sha256(ascii((keys, self.options, self.labels, self.usual)).encode()).hexdigest()

    def read(self) -> Iterator[Records]:
        return in_runs(self._entries())

    def _entries(self) -> Iterator[tuple[Any, int, Place]]:
        expanded = 0
        remote = any(isinstance(member, File) and member.remote for member in self.members)
        for member in files.together(_fetched, self.members, remote):
            if isinstance(member, File) and (entry := self._one_record(member)):
                yield entry
                continue
            first_line = 0
            try:
                parts = split(member, self.options, self.labels, self.usual) if isinstance(member, File) else [member]
                for part in parts:
                    if isinstance(member, File) and (expanded := expanded + _weight(part)) > MAX_RECORD:
                        raise InputError(f"{member.name} is compressed: end its name with .gz, .zst, .bz2 or .xz")
                    lines = 0
                    for run in part.read():
                        places = (run.place(index).after(first_line) for index in range(len(run.records)))
                        yield from zip(run.records, run.sizes, places, strict=True)
                        lines += run.lines
                    first_line += lines
            except detect.Foreign as error:
                if len(self.members) == 1 or not isinstance(member, File):
                    raise
                yield Bad(str(error).removeprefix(member.name).strip()), 0, Place(member.name)  # one of many: skippable

    def _one_record(self, file: File) -> tuple[Any, int, Place] | None:
        """The short way for a file that is one example."""
        options = self.options
        if detect.hint(file.path) != "json" or options.encoding or options.eos or options.format not in (None, "json"):
            return None
        data = file.read()
        if not data.strip():
            return Bad("the file is empty"), 0, Place(file.name)
        if data.startswith(b"{") and isinstance(record := parse_value(data), dict):
            return record, len(data), Place(file.name, 1)
        return None


def bundled(
    found: Iterable[File],
    options: SourceOptions,
    labels: tables.LabelNames,
    note: Callable[[str], None],
) -> Iterator[Part]:
    """The parts of some files: a large file's own, and bundles of the small ones between."""
    said = {""}

    def announce(name: str, parser: object) -> None:
        if isinstance(parser, Conll | Conllu) and parser.notice not in said:
            said.add(parser.notice)
            note(f"{name}: {parser.notice}")

    found = iter(found)
    first = list(islice(found, _SAMPLE))
    usual, parsers = _dialects(first, options)
    for name, parser in parsers:  # here, because workers open the small ones
        announce(name, parser)
    for group in _groups(chain(first, found)):
        if not options.executor or group[0].is_pipe:
            yield from _cut(group, options, labels, usual, announce)
            continue
        for name, parser in _dialects([file for file in group if not _is_small_text(file)], options, [usual])[1]:
            announce(name, parser)
        if _is_small(group[0]):
            yield Uncut(sum(file.size or 0 for file in group), partial(_cut, group, options, labels, usual))
        else:
            yield from described(group[0], options, labels, usual)


def _groups(found: Iterable[File]) -> Iterator[list[File]]:
    """A large file alone, or small ones of about PART_BYTES. No part spans two groups, so each can be a task."""
    group: list[File] = []
    weight = 0
    for file in found:
        small = _is_small(file)
        if group and (not small or weight >= PART_BYTES):
            yield group
            group, weight = [], 0
        if small:
            group.append(file)
            weight += max(file.size or 0, _LEAST_WEIGHT)
        else:
            yield [file]
    if group:
        yield group


def _cut(
    group: list[File],
    options: SourceOptions,
    labels: tables.LabelNames,
    usual: Conll | None,
    announce: Callable[[str, object], None] | None = None,
) -> Iterator[Part]:
    members: list[_Member] = []
    weight = 0
    for file in files.each(_fetched_to_cut, group):
        for member, whole in _members(file, options, labels, usual):
            if announce and not isinstance(member, File):
                announce(file.name, member.parser)
            if members and (not whole or weight >= PART_BYTES):
                yield _part(members, options, labels, usual)
                members, weight = [], 0
            if whole:
                members.append(member)
                weight += max(_weight(member), _LEAST_WEIGHT)
            else:
                yield _part([member], options, labels, usual)
    if members:
        yield _part(members, options, labels, usual)


def _dialects(found: list[File], options: SourceOptions, known: Sequence[Conll | None] = ()) -> _Dialects:
    """The usual CoNLL dialect, unless it is known, and the name and parser of each CoNLL file."""
    found = [file for file in found if not file.is_pipe and detect.hint(file.path) in (None, "conll", "conllu")]
    return options.run(_read_dialects, found, options, known) if found else (None, [])


def _read_dialects(found: list[File], options: SourceOptions, known: Sequence[Conll | None]) -> _Dialects:
    heads = {
        file: head
        for file, head in zip(found, files.each(partial(_conll_head, options=options), found), strict=True)
        if head
    }
    usual = known[0] if known else _usual_dialect(heads.values())
    return usual, [(file.name, line_parser(head, options, usual)) for file, head in heads.items()]


def _conll_head(file: File, options: SourceOptions) -> Content | None:
    with suppress(InputError), file.open(checked=False) as stream:  # a fault is reported when the file's turn comes
        if (content := Content.of(file, stream, options)).format in ("conll", "conllu"):
            return replace(content, chunks=iter(()))
    return None


def _usual_dialect(heads: Iterable[Content]) -> Conll | None:
    """That of some CoNLL files taken as one."""
    starts = [detect.head_lines(content.head)[:FEW_LINES] for content in heads if content.format == "conll"]
    starts = [lines for lines in starts if not Conll.learn(lines, ()).header]
    return Conll.learn([line for lines in starts for line in (*lines, "")], ()) if len(starts) > 1 else None


def _members(
    file: File, options: SourceOptions, labels: tables.LabelNames, usual: Conll | None
) -> Iterator[tuple[_Member, bool]]:
    """Each with whether it is a whole small file."""
    if _is_small_text(file):
        yield file, True
        return
    parts = split(file, options, labels, usual)
    for part in parts:
        if part.continues or _weight(part) >= _SMALL:
            yield part, False
            continue
        second = next(parts, None)  # a section of a table may be small, and not the last
        yield part, second is None
        if second:
            yield second, False


def _fetched(member: _Member) -> _Member:
    return files.fetched(member) if isinstance(member, File) else member


def _fetched_to_cut(file: File) -> File:
    return files.fetched(file) if file.remote and _is_small(file) and not _is_small_text(file) else file


def _is_small(file: File) -> bool:
    return file.size is not None and file.size < _SMALL


def _is_small_text(file: File) -> bool:
    """The size of its content is known without opening it, which is left to the worker."""
    is_text = detect.hint(file.path) not in (None, *detect.TABLES) and not file.path.lower().endswith(SUFFIXES)
    return is_text and _is_small(file)


def _part(members: list[_Member], options: SourceOptions, labels: tables.LabelNames, usual: Conll | None) -> Part:
    if len(members) == 1 and not isinstance(members[0], File):
        return members[0]
    return Bundle(members, options, labels, usual)


def _weight(member: _Member) -> int:
    return len(member.data) if isinstance(member, Piece) else member.size or 0
