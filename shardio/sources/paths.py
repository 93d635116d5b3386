"""From the paths that a user gives to the files that are read."""

import glob
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from shardio.errors import InputError
from shardio.sources import detect, files, folders, tables
from shardio.sources.files import File
from shardio.sources.options import SourceOptions
from shardio.sources.pieces import Content

Notice = Callable[[str], None]  # hears why a file is left out
_SAMPLE = 100
_FAMILIES = {"jsonl": "json", "conllu": "conll", "arrow": "parquet"}


def total_size(paths: Sequence[str]) -> int | None:
    """The input's bytes, if they are quick to know. Also finds a missing file before any work is done."""
    sizes = [None if _is_many(path) else File.at(path).size for path in paths]
    return None if None in sizes else sum(filter(None, sizes))


def find(paths: Sequence[str], options: SourceOptions, out: str | None, notice: Notice) -> Iterator[File]:
    for path in paths:
        if _is_many(path):
            yield from _data_files(path, options, out, notice)
        elif len(paths) > 1 and not options.format and folders.is_stray(path) and not detect.hint(path):
            notice(f"{path} is not data")  # as the shell gives for data/*
        else:
            yield File.at(path)


def first_labels(found: Iterator[File], options: SourceOptions) -> tuple[tables.LabelNames, Iterator[File]]:
    """The label names of the first table that has any, and the files as they were."""
    first = list(islice(found, _SAMPLE))
    for file in first:
        if file.size and (len(first) == 1 or detect.hint(file.path) in (None, *detect.TABLES)):
            with file.open() as stream:
                content = Content.of(file, stream, options)
                source = stream if content.plain else content.chunks
                if content.format in detect.TABLES and (
                    labels := tables.file_labels(source, content.format, file.name)
                ):
                    return labels, chain(first, found)
    return {}, chain(first, found)


def _is_many(path: str) -> bool:
    return files.is_folder(path) or (glob.has_magic(path) and not files.exists(path))


def _data_files(path: str, options: SourceOptions, out: str | None, notice: Notice) -> Iterator[File]:
    """Anything can be read as text, so text counts as data only where there is nothing else."""
    found = map(File.at, folders.expand(path, out, notice))
    first = list(islice(found, _SAMPLE))
    if not first:
        raise InputError(f"{path} holds no data files" if files.is_folder(path) else f"no file matches {path}")
    wanted = _family(options.format)
    kinds = Counter(() if wanted else (_kind(file, options)[0] for file in first))
    structured = kinds.total() - kinds["text"] - kinds[None]
    if structured and kinds["text"] > 3 * structured + 3:
        raise InputError(f"{path} holds both plain text and other data: choose with --format, or with a glob")
    for file in chain(first, found):
        kind, why = _kind(file, options)
        if wanted in ("text", "conll") and not detect.hint(file.path) and kind in ("text", "conll"):
            kind = wanted
        if kind and (kind == wanted if wanted else kind != "text" or not structured):
            yield file
        else:
            notice(why or f"{file.name} is {kind}, unlike the data around it")


def _kind(file: File, options: SourceOptions) -> tuple[str | None, str | None]:
    """The family of a file's format, or why it has none. One that is named as data is not opened here."""
    if file.size is None:
        return None, f"{file.name} is not a regular file"
    if hinted := detect.hint(file.path):
        return _family(hinted), None
    if not file.size:
        return None, f"{file.name} is empty"
    try:
        with file.open() as stream:
            return _family(Content.of(file, stream, replace(options, format=None)).format), None
    except detect.Unsure:
        if options.format in ("text", "conll"):
            return options.format, None
        raise
    except detect.Foreign as error:
        return None, str(error)


def _family(format: str | None) -> str | None:
    return format and _FAMILIES.get(format, format)
