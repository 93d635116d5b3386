"""Many small files as one part."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from shardio.errors import InputError
from shardio.sources import detect, files
from shardio.sources.compression import SUFFIXES
from shardio.sources.conll import Conll
from shardio.sources.conllu import Conllu
from shardio.sources.dialects import dialects
from shardio.sources.files import File
from shardio.sources.jsonl import parse_value
from shardio.sources.parts import MAX_RECORD, PART_BYTES, BadRecord, Part, Place, Records, Uncut, group_into_runs
from shardio.sources.pieces import Context, FileRange, Piece, described, split

_SMALL = 1 << 20
_SAMPLE = 100  # files
_LEAST_WEIGHT = 2 << 10  # opening a file takes as long as parsing this much
_Member = File | FileRange | Piece  # a whole file: not yet opened, or already cut into its one piece


@dataclass(frozen=True)
class Bundle:
    members: list[_Member]
    context: Context
    continues = False

    @property
    def size(self) -> int:
        return sum(member.size or 0 for member in self.members)

    def key(self) -> str:
        keys = [member if isinstance(member, File) else member.key() for member in self.members]
        return hashlib.sha256(ascii((keys, self.context)).encode()).hexdigest()

    def read(self) -> Iterator[Records]:
        return group_into_runs(self._entries())

    def _entries(self) -> Iterator[tuple[Any, int, Place]]:
        expanded = 0
        remote = any(isinstance(member, File) and member.remote for member in self.members)
        for member in files.together(_fetched, self.members, remote):
            if isinstance(member, File) and (entry := self._one_record(member)):
                yield entry
                continue
            first_line = 0
            try:
                parts = split(member, self.context) if isinstance(member, File) else [member]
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
                yield (
                    BadRecord(str(error).removeprefix(member.name).strip()),
                    0,
                    Place(member.name),
                )

    def _one_record(self, file: File) -> tuple[Any, int, Place] | None:
        """The short way for a file that is one example."""
        options = self.context.options
        if detect.hint(file.path) != "json" or options.encoding or options.eos or options.format not in (None, "json"):
            return None
        data = file.read()
        if not data.strip():
            return BadRecord("the file is empty"), 0, Place(file.name)
        if data.startswith(b"{") and isinstance(record := parse_value(data), dict):
            return record, len(data), Place(file.name, 1)
        return None


def bundled(found: Iterable[File], context: Context, note: Callable[[str], None]) -> Iterator[Part]:
    """The parts of some files: a large file's own, and bundles of the small ones between."""
    said = {""}

    def announce(name: str, parser: object) -> None:
        if isinstance(parser, Conll | Conllu) and parser.notice not in said:
            said.add(parser.notice)
            note(f"{name}: {parser.notice}")

    found, options = iter(found), context.options
    first = list(islice(found, _SAMPLE))
    usual, parsers = dialects(first, options)
    context = replace(context, usual=usual)
    for name, parser in parsers:  # here, because workers open the small ones
        announce(name, parser)
    for group in _groups(chain(first, found)):
        if not options.executor or group[0].is_pipe:
            yield from _cut(group, context, announce)
            continue
        for name, parser in dialects([file for file in group if not _is_small_text(file)], options, [usual])[1]:
            announce(name, parser)
        if _is_small(group[0]):
            yield Uncut(sum(file.size or 0 for file in group), partial(_cut, group, context))
        else:
            yield from described(group[0], context)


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


def _cut(group: list[File], context: Context, announce: Callable[[str, object], None] | None = None) -> Iterator[Part]:
    members: list[_Member] = []
    weight = 0
    for file in files.each(_fetched_to_cut, group):
        for member, whole in _members(file, context):
            if announce and not isinstance(member, File):
                announce(file.name, member.parser)
            if members and (not whole or weight >= PART_BYTES):
                yield _part(members, context)
                members, weight = [], 0
            if whole:
                members.append(member)
                weight += max(_weight(member), _LEAST_WEIGHT)
            else:
                yield _part([member], context)
    if members:
        yield _part(members, context)


def _members(file: File, context: Context) -> Iterator[tuple[_Member, bool]]:
    """Each with whether it is a whole small file."""
    if _is_small_text(file):
        yield file, True
        return
    parts = split(file, context)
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


def _part(members: list[_Member], context: Context) -> Part:
    if len(members) == 1 and not isinstance(members[0], File):
        return members[0]
    return Bundle(members, context)


def _weight(member: _Member) -> int:
    return len(member.data) if isinstance(member, Piece) else member.size or 0
