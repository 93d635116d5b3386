"""From the paths that a user gives to the files that are read."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice

from shardio.errors import InputError, ShardError
from shardio.sources import detect, files, looks, tablefiles, tables, walk
from shardio.sources.compression import SUFFIXES
from shardio.sources.files import File, Tree
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord, Place, Records, group_into_runs
from shardio.sources.pieces import Content

Notice = Callable[[str], None]  # hears why a file is left out
_SAMPLE, _MOST_PATTERNS = 100, 1000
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
        return group_into_runs([(BadRecord(self.reason), 0, Place(self.path))])


Found = File | Unreadable
Located = tuple[Tree, str]


def total_size(paths: Sequence[Located]) -> int | None:
    """The input's bytes, if they are quick to know. Also finds a missing file before any work is done."""
    remote = any(tree.is_remote for tree, _ in paths)
    sizes = list(files.together(lambda each: None if each[0].is_many(each[1]) else _look_up(*each).size, paths, remote))
    return None if None in sizes else sum(filter(None, sizes))


def find(paths: Sequence[Located], options: SourceOptions, out: str, notice: Notice) -> Iterator[Found]:
    several = len(paths) > 1  # as the shell gives for data/*
    for tree, path in paths:
        if tree.is_many(path):
            yield from _checked(
                _data_files(tree, path, options, out, notice), path if tree.is_folder(path) else "", notice
            )
        elif several and walk.is_dataset_file(tree, path):
            notice(f"{path} is part of a shardio dataset")
        elif several and not (options.format or detect.hint(path)) and (walk.is_stray(path) or walk.is_about(path)):
            notice(f"{path} is not data")
        else:
            yield _look_up(tree, path)


def first_labels(found: Iterator[Found], options: SourceOptions) -> tuple[tables.LabelNames, Iterator[Found]]:
    """The label names of the first table that has any, and the files as they were."""
    first = list(islice(found, _SAMPLE))
    named = (None, *detect.TABLES)
    readable = [file for file in first if isinstance(file, File) and not file.is_pipe]
    possible = [file for file in readable if len(first) == 1 or detect.hint(file.path) in named]
    return options.run(_labels, possible, options) if possible else {}, chain(first, found)


def _labels(found: list[File], options: SourceOptions) -> tables.LabelNames:
    return next(filter(None, files.each(partial(_file_labels, options=options), found)), {})


def _file_labels(file: File, options: SourceOptions) -> tables.LabelNames:
    if file.size == 0:
        return {}
    with file.open(checked=False) as stream:
        content = Content.of(file, stream, options)
        if content.format not in detect.TABLES:
            return {}
        with tablefiles.opened(stream if content.plain else content.chunks, content.format, file.name) as table:
            return table.labels


def _look_up(tree: Tree, path: str) -> Found:
    try:
        file = tree.file(path)
    except ShardError:
        if tree.is_broken_link(path):
            return Unreadable(path, "the link is broken")
        raise
    if file.size == 0 and path.lower().endswith(SUFFIXES):  # even nothing takes some bytes when it is compressed
        return Unreadable(path, "the file is named as compressed, but is empty")
    return file


def _data_files(tree: Tree, path: str, options: SourceOptions, out: str, notice: Notice) -> Iterator[Found]:
    """Anything can be read as text, so text counts as data only where there is nothing else."""
    about: list[str] = []
    found = looks.of(_without_about(tree, walk.expand(tree, path, out, notice), about), options)
    first = list(islice(found, _SAMPLE))
    if not first:
        raise InputError(f"{path} holds no data files" if tree.is_folder(path) else f"no file matches {path}")
    kinds = {file: look.kind for file, look in first if isinstance(file, File)}
    structured = [file for file, kind in kinds.items() if kind not in ("text", None)]
    texts = [file for file, kind in kinds.items() if kind == "text"]
    if not options.format and structured and options.run(looks.could_be_the_data, texts, structured, options):
        raise InputError(
            f"{path} holds both plain text ({texts[0].name}) and other data ({structured[0].name}): "
            "choose with --format, or with a glob"
        )
    wanted = (
        {looks.family(options.format)} if options.format else {"json", "conll", "parquet"} if structured else {"text"}
    )
    sample = [file for file, kind in kinds.items() if kind in wanted]
    if not options.format:
        wanted |= {"json", "conll", "parquet"}
    patterns = {_pattern(file) for file in sample}
    usual = cache(partial(options.run, looks.usual_fields, sample, options))
    for file, (kind, why, lone) in chain(first, found):
        if isinstance(file, Unreadable):
            yield file
            continue
        why = why or f"{file.name} is {kind}, unlike the data around it"
        if lone and kind in wanted and looks.is_metadata(file, lone, usual()):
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


def _without_about(tree: Tree, paths: Iterator[str], about: list[str]) -> Iterator[Found]:
    """Sets aside READMEs and the like. Those that could pass for plain text data are added to `about`."""
    for path in paths:
        if not walk.is_about(path):
            yield _look_up(tree, path)
        elif detect.suffix(path) == ".txt":
            about.append(path)


def _pattern(file: File) -> str:
    """The same for the files of a numbered series."""
    return looks.DIGITS.sub("0", os.path.basename(file.path))


def _checked(found: Iterator[Found], folder: str, notice: Notice) -> Iterator[Found]:
    """Refuses a file beside its compressed copy, and tells of columns that are only in the names of folders."""
    stems: dict[str, str] = {}
    told = set(_PARTITION.findall(folder + "/"))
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
