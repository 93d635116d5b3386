"""Finds the data files among the paths that a user gives, and among whatever else lies in their folders."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

from shardio.errors import InputError, ShardError, listing
from shardio.format import manifest
from shardio.sources.content import is_named_as_compressed, suffix
from shardio.sources.detect import FORMATS, format_by_suffix, open_input
from shardio.sources.formats.base import AmbiguousFormatError, ReadContext, UnsupportedFormatError
from shardio.sources.formats.csv import CSV
from shardio.sources.formats.csv_layout import CSV_SUFFIXES
from shardio.sources.formats.json import parse_json
from shardio.sources.options import SourceOptions
from shardio.sources.parallel_sets import refuse_parallel_set
from shardio.sources.split import SAMPLE_FILES, FoundFile, Notify, UnreadableFile, split_file
from shardio.storage.listing import FileTree, Location, SourceFile, folder_identity, map_files

_STRUCTURED_FAMILIES = {entry.family for entry in FORMATS.values()} - {"text", "csv"}
_CLASSIFY_AT_ONCE = 256
_MAX_NAME_PATTERNS = 1000
_MAX_NOTE_BYTES = 64 << 10
_MAX_METADATA_BYTES = 4 << 20
_DIGITS = re.compile(r"[0-9]+")
_PARTITION = re.compile(r"(\w+)=[^/]*(?=/)")  # As in "lang=en/".
_NOTE_NAME = re.compile(r"(?i)(?<![a-z])(?:notes?|todo|readme|about|info|log|requirements|labels|vocab)(?![a-z])")
_METADATA_NAME = re.compile(
    r"(?i)(?<![a-z])(?:meta(?:data)?|config|info|labels?|vocab|schema|stats|[a-z]+2id|id2[a-z]+)(?![a-z])[^0-9]*$"
)
_HIDDEN_NAME = re.compile(r"\..*|~\$.*|__MACOSX|__pycache__|\$RECYCLE\.BIN|dataset_infos?\.json", re.DOTALL)
_CLUTTER_NAME = re.compile(
    r"(?i)thumbs\.db|desktop\.ini|_success|_(?:common_)?metadata|.*(?:~|\.bak|\.orig|\.swp|\.crc|:zone\.identifier)"
)
_README_NAME = re.compile(
    r"(?i)(?:readme|licen[cs]e|copying|changelog|contributing|citation)(?:[._-](?:[a-z]{2,3}|markdown|html))*"
)


def named_files(locations: Sequence[Location], options: SourceOptions) -> list[SourceFile]:
    """The files for --parallel. Their order matters, so each must be named."""
    for tree, path in locations:
        if tree.is_folder_or_glob(path):
            columns = ",".join(options.parallel or ())
            raise InputError(
                f"{path} is not a file: --parallel {columns} needs one file for each column, in that order"
            )
    return [tree.file(path) for tree, path in locations]


def total_size(locations: Sequence[Location]) -> int | None:
    """The input's size in bytes, if only single files are named. This also finds a missing one before any work."""

    def size(location: Location) -> int | None:
        tree, path = location
        return None if tree.is_folder_or_glob(path) else _look_up(tree, path).size

    sizes = list(map_files(size, locations))
    return None if None in sizes else sum(filter(None, sizes))


def find_files(
    locations: Sequence[Location], options: SourceOptions, output: str, left_out: Notify
) -> Iterator[FoundFile]:
    """The files to read, in order, for a write to the folder `output`. `left_out` is told why any other is not read."""
    if len(locations) > 1:
        named = [tree.file(path) for tree, path in locations[:SAMPLE_FILES] if _may_be_text_file(tree, path)]
        refuse_parallel_set(named, options, are_named=True)
    for tree, path in locations:
        if tree.is_folder_or_glob(path):
            paths = _FolderWalker(tree, folder_identity(output), left_out).files(path)
            files = _refuse_copies(_data_files(tree, path, paths, options, left_out))
            yield from _tell_of_partitions(files, path if tree.is_folder(path) else "", left_out)
        elif len(locations) == 1:
            yield _look_up(tree, path)
        # Several names may come from a glob that the shell expanded, as for data/*.
        elif _is_dataset_file(tree, path):
            left_out(f"{path} is part of a shardio dataset")
        elif not (options.format or format_by_suffix(path)) and (_is_clutter(path) or _is_readme(path)):
            left_out(f"{path} is not data")
        else:
            yield _look_up(tree, path)


def _may_be_text_file(tree: FileTree, path: str) -> bool:
    return not (format_by_suffix(path) or tree.is_folder_or_glob(path) or tree.is_broken_link(path))


def _look_up(tree: FileTree, path: str) -> FoundFile:
    """Look up a file. A missing one is an error, but one that is there and cannot be data is only a bad record."""
    try:
        file = tree.file(path)
    except ShardError:
        if tree.is_broken_link(path):
            return UnreadableFile(path, "the link is broken")
        raise
    if file.size == 0 and is_named_as_compressed(path):  # Even nothing takes some bytes when it is compressed.
        return UnreadableFile(path, "the file is named as compressed, but is empty")
    return file


def _refuse_copies(files: Iterator[FoundFile]) -> Iterator[FoundFile]:
    """Refuse a file beside its compressed copy."""
    recent: dict[str, str] = {}  # Files come in order, so only those that begin the current path can have a copy.
    for file in files:
        if isinstance(file, SourceFile):
            stem = os.path.splitext(file.path)[0] if is_named_as_compressed(file.path) else file.path
            if stem in recent:
                raise InputError(
                    f"{recent[stem]} and {file.path} look like copies of one file: choose with a glob, or name both"
                )
            recent = {other: path for other, path in recent.items() if stem.startswith(other)}
            recent[stem] = file.path
        yield file


def _tell_of_partitions(files: Iterator[FoundFile], folder: str, left_out: Notify) -> Iterator[FoundFile]:
    """Tell once of each column that exists only in the names of folders below `folder`."""
    told = set(_PARTITION.findall(folder + "/"))
    for file in files:
        for match in _PARTITION.finditer(file.path) if "=" in file.path else ():
            if match[1] not in told:
                told.add(match[1])
                left_out(f"the partition column {match[1]!r}: folder names such as {match[0]} do not become fields")
        yield file


# Walking folders and globs, past the files whose name or place shows that they are not data


def _is_clutter(path: str) -> bool:
    """Whether a file is hidden, a backup, or another of those that systems and tools leave in folders."""
    name = os.path.basename(path)
    return bool(_HIDDEN_NAME.fullmatch(name) or (_CLUTTER_NAME.fullmatch(name) and not format_by_suffix(name)))


def _is_readme(path: str) -> bool:
    """Whether a file is named as a README, a licence or the like."""
    return bool(_README_NAME.fullmatch(os.path.basename(path)) and not format_by_suffix(path))


def _is_dataset_file(tree: FileTree, path: str) -> bool:
    """Whether a file belongs to a shardio dataset."""
    folder, name = os.path.split(path)
    return bool(name == manifest.NAME or re.fullmatch(manifest.DATA_FILE, name)) and _is_dataset(tree, folder)


def _is_dataset(tree: FileTree, folder: str) -> bool:
    return manifest.is_ours(tree.read_if_present(os.path.join(folder, manifest.NAME), 4096))


class _FolderWalker:
    """Lists files in natural order. `output` is the identity of the folder being written, which is never entered."""

    def __init__(self, tree: FileTree, output: str, left_out: Notify) -> None:
        self._tree, self._output, self._left_out = tree, output, left_out

    def files(self, path: str) -> Iterator[str]:
        """The files under a folder, or those that match a glob."""
        if not self._tree.is_folder(path):
            return self._glob(path)
        self._tree.prefetch(path)
        if _is_dataset(self._tree, path):
            raise InputError(f"{path} is already a shardio dataset: use `shardio merge` or `shardio cat` on it")
        return self._contents(path, (self._tree.identity(path),))

    def _subfolder(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        """The files under a folder that the user did not name. `ancestors` are the identities of those above it."""
        identity = self._tree.identity(folder)
        if identity in ancestors or identity == self._output:  # A link to an ancestor would loop.
            return
        self._tree.prefetch(folder)
        if _is_dataset(self._tree, folder):
            self._left_out(f"{folder} is a shardio dataset")
        else:
            yield from self._contents(folder, (*ancestors, identity))

    def _contents(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        tables = self._hugging_face_tables(folder)
        if tables is not None:
            yield from tables
            return
        for name, is_folder in self._tree.entries(folder):
            if is_folder and not _HIDDEN_NAME.fullmatch(name):
                yield from self._subfolder(os.path.join(folder, name), ancestors)
            elif not is_folder and not _is_clutter(name):
                yield os.path.join(folder, name)

    def _glob(self, pattern: str) -> Iterator[str]:
        """Each file once, although a glob may match a file and a folder that holds it."""
        tree, spelt_out = self._tree, pattern.split(os.sep)
        walked: set[str] = set()

        @lru_cache(maxsize=1024)
        def lineage(folder: str) -> tuple[str, ...] | None:
            """The identities of the folders down to this one. None if one of them is hidden, or a link that loops."""
            parent, name = os.path.split(folder)
            identity = tree.identity(folder)
            if not name:
                return (identity,)
            ancestors = lineage(parent)
            if ancestors is None or (name not in spelt_out and (_HIDDEN_NAME.fullmatch(name) or identity in ancestors)):
                return None
            return (*ancestors, identity)

        for path, is_folder in tree.matches(pattern):
            folders = lineage(path if is_folder else os.path.dirname(path))
            if folders is None or not walked.isdisjoint(folders):
                continue
            if is_folder:
                walked.add(folders[-1])
                yield from self._subfolder(path, ())
            elif _is_dataset_file(tree, path):
                if os.path.basename(path) == manifest.NAME and folders[-1] != self._output:
                    self._left_out(f"{path} is part of a shardio dataset")
            elif not _is_clutter(path):
                yield path

    def _hugging_face_tables(self, folder: str) -> list[str] | None:
        """The tables of a folder that `save_to_disk` wrote, without the cached ones. None for any other folder."""
        splits = self._list_in_json(os.path.join(folder, "dataset_dict.json"), "splits")
        if splits:
            first_split = os.path.join(folder, str(splits[0]))
            if len(splits) > 1:
                raise InputError(f"{folder} holds the splits {listing(splits)}: name one, as in {first_split}")
            folder = first_split
        tables = self._list_in_json(os.path.join(folder, "state.json"), "_data_files")
        if tables is None or not all(isinstance(table, dict) for table in tables):
            return None
        return [os.path.join(folder, str(table.get("filename"))) for table in tables]

    def _list_in_json(self, path: str, key: str) -> list[Any] | None:
        try:
            value = json.loads(self._tree.read_if_present(path, 16 << 20) or "{}").get(key)
        except (ValueError, AttributeError, RecursionError):  # The file is an example that happens to have this name.
            return None
        return value if isinstance(value, list) else None


# Telling data from notes and metadata


class FileKind(NamedTuple):
    """What a file in a folder holds."""

    family: str | None  # The family of its format, or None if it cannot be data.
    reason: str = ""  # Why it cannot be data.
    object_fields: tuple[str, ...] = ()  # If it is one JSON object that may be metadata, that object's fields.


def _data_files(
    tree: FileTree, path: str, paths: Iterator[str], options: SourceOptions, left_out: Notify
) -> Iterator[FoundFile]:
    """The data among the `paths` of a folder or a glob. The first files decide which kinds count as data."""
    readmes: list[str] = []
    files = _set_readmes_aside(tree, paths, readmes)
    first_files = list(islice(files, SAMPLE_FILES))
    unnamed = [file for file in first_files if isinstance(file, SourceFile) and not format_by_suffix(file.path)]
    if len(unnamed) > len(first_files) // 2:
        refuse_parallel_set(unnamed, options, are_named=False)
    classified = _classify(chain(first_files, files), options)
    first = list(islice(classified, SAMPLE_FILES))
    if not first:
        raise InputError(f"{path} holds no data files" if tree.is_folder(path) else f"no file matches {path}")
    families = [(file, kind.family) for file, kind in first if isinstance(file, SourceFile)]
    wanted = _wanted_families(path, families, options)
    sample = [file for file, family in families if family in wanted]
    patterns = {_name_pattern(file) for file in sample}
    field_counts = cache(partial(options.run, _count_fields, sample, options))

    for file, kind in chain(first, classified):
        if isinstance(file, UnreadableFile):
            yield file
        elif kind.family not in wanted:
            reason = kind.reason or f"{file.path} is {kind.family}, unlike the data around it"
            if file.size and _name_pattern(file) in patterns:
                problem = reason.removeprefix(file.path).strip()
                yield UnreadableFile(file.path, f"it is named like the data files, but {problem}")
            else:
                left_out(reason)
        elif kind.object_fields and _is_metadata(file, kind.object_fields, field_counts()):
            left_out(f"{file.path} shares no field with the examples around it; to keep it, give it as a source")
        else:
            if len(patterns) < _MAX_NAME_PATTERNS and not format_by_suffix(file.path):
                patterns.add(_name_pattern(file))
            yield file
    if "text" in wanted:
        for readme in readmes:
            left_out(f"{readme} is not taken for data; to keep it, give it as a source with --format text")


def _set_readmes_aside(tree: FileTree, paths: Iterator[str], readmes: list[str]) -> Iterator[FoundFile]:
    """Look up all files but READMEs and the like. Those that could pass for plain text data go into `readmes`."""
    for path in paths:
        if not _is_readme(path):
            yield _look_up(tree, path)
        elif suffix(path) == ".txt":
            readmes.append(path)


def _wanted_families(path: str, families: list[tuple[SourceFile, str | None]], options: SourceOptions) -> set[str]:
    """Notes are plain text and statistics are tables, so those count as data only where there is nothing else."""
    if options.format or options.group_by:
        return {FORMATS[options.format or "csv"].family}
    texts = [file for file, family in families if family == "text"]
    structured = [file for file, family in families if family in _STRUCTURED_FAMILIES]
    tables = [file for file, family in families if family == "csv"]
    if tables and structured and all(map(_is_named_as_metadata_json, structured)):
        return {_text_or_tables(path, texts, tables)}
    if not structured:
        return {_text_or_tables(path, texts, tables), *_STRUCTURED_FAMILIES}
    is_unclear: bool = options.run(_texts_could_be_the_data, texts, structured, options) if texts else False
    if is_unclear:
        raise InputError(
            f"{path} holds both plain text ({texts[0].path}) and other data ({structured[0].path}): "
            "choose with --format, or with a glob"
        )
    return _STRUCTURED_FAMILIES


def _text_or_tables(path: str, texts: list[SourceFile], tables: list[SourceFile]) -> str:
    """The family of the data in a folder of plain text, tables or both. A table may list facts about the texts."""
    texts = [file for file in texts if not _is_named_as_note(file)]
    if tables and not texts:
        return "csv"
    tables = [file for file in tables if not _is_named_as_metadata(file)]
    if texts and sum(file.size or 0 for file in tables) > sum(file.size or 0 for file in texts):
        raise InputError(
            f"{path} holds both plain text ({texts[0].path}) and tables ({tables[0].path}): "
            "choose with --format csv or --format text, or with a glob"
        )
    return "text"


def _classify(files: Iterator[FoundFile], options: SourceOptions) -> Iterator[tuple[FoundFile, FileKind]]:
    """Pair each file with its kind. Files that are named as data may be millions, so they are not opened."""
    while batch := list(islice(files, _CLASSIFY_AT_ONCE)):
        by_name = [_kind_by_name(file) for file in batch]
        unknown = [file for file, kind in zip(batch, by_name, strict=True) if kind is None]
        by_content = iter(options.run(_kinds_by_content, unknown, options) if unknown else ())
        for file, kind in zip(batch, by_name, strict=True):
            yield file, kind or next(by_content)


def _kind_by_name(file: FoundFile) -> FileKind | None:
    """None if the file has to be opened."""
    if isinstance(file, UnreadableFile) or file.is_pipe:
        return FileKind(None, f"{file.path} is not a regular file")
    named_as = format_by_suffix(file.path)
    if named_as is None:
        return None
    name = os.path.basename(file.path)
    may_be_metadata = named_as.name == "json" and (not _DIGITS.search(name) or _METADATA_NAME.search(name))
    return None if may_be_metadata else FileKind(named_as.family)


def _kinds_by_content(files: list[SourceFile], options: SourceOptions) -> list[FileKind]:
    return list(map_files(partial(_kind_by_content, options=options), files))


def _kind_by_content(file: SourceFile, options: SourceOptions) -> FileKind:
    """The kind that detection finds, unless --format names a format that the content cannot rule out."""
    if suffix(file.path) == ".json":
        return FileKind("json", object_fields=tuple(_single_object(file) or ()))
    if not file.size:
        return FileKind(None, f"{file.path} is empty")
    requested = FORMATS[options.format or "csv"] if options.format or options.group_by else None
    if requested is CSV and suffix(file.path) in CSV_SUFFIXES:
        return FileKind(CSV.family)
    try:
        with open_input(file, replace(options, format=None, group_by=None), verify_unchanged=False) as (detected, _):
            may_be_any_text = FORMATS[detected.family].reads_any_text or suffix(file.path) == ".txt"
    except UnsupportedFormatError as error:
        return FileKind(None, str(error))
    except AmbiguousFormatError as error:
        if requested and requested.reads_any_text:
            return FileKind(requested.family)
        if requested or _is_named_as_note(file):
            return FileKind(None, str(error))
        raise
    return FileKind(requested.family if requested and requested.reads_any_text and may_be_any_text else detected.family)


def _texts_could_be_the_data(texts: list[SourceFile], structured: list[SourceFile], options: SourceOptions) -> bool:
    """Whether the texts are too many or too long to be notes, or the other files too slight to be the data."""
    texts = [file for file in texts if not _is_named_as_note(file)]
    text_bytes = sum(file.size or 0 for file in texts)
    structured_bytes = sum(file.size or 0 for file in structured)
    if len(texts) > 3 * len(structured) + 3 or text_bytes > max(structured_bytes, _MAX_NOTE_BYTES):
        return True
    if all(map(_is_named_as_metadata_json, structured)):
        return bool(texts)
    return len(texts) >= len(structured) and all(
        _single_object(file) or (suffix(file.path) == ".txt" and not _first_records(file, options))
        for file in structured
    )


def _count_fields(sample: list[SourceFile], options: SourceOptions) -> Counter[str]:
    """How many of the first records of these files have each field."""
    files = [file for file in sample if not _is_named_as_metadata(file)]
    read = partial(_first_records, options=SourceOptions(options.format, options.encoding))
    return Counter(name for records in map_files(read, files) for record in records for name in record)


def _is_metadata(file: SourceFile, fields: tuple[str, ...], field_counts: Counter[str]) -> bool:
    """Whether a file's one object shares no field with the other records."""
    own_count = 0 if _is_named_as_metadata(file) else 1  # The file itself may have been counted.
    are_unshared = all(field_counts[field] <= own_count for field in fields)
    return are_unshared and any(count > own_count for count in field_counts.values())


def _single_object(file: SourceFile) -> dict[str, Any] | None:
    """The object, if this is a small .json file that holds just one."""
    if suffix(file.path) != ".json" or (file.size or 0) > _MAX_METADATA_BYTES:
        return None
    value = parse_json(file.read())
    return value if isinstance(value, dict) else None


def _first_records(file: SourceFile, options: SourceOptions) -> list[dict[str, Any]]:
    with suppress(ShardError):  # The fault is reported when the file is read.
        for part in split_file(file, ReadContext(options)):
            return [record for run in islice(part.read(), 1) for record in run.records if isinstance(record, dict)]
    return []


def _is_named_as_note(file: SourceFile) -> bool:
    return bool(_NOTE_NAME.search(os.path.basename(file.path)))


def _is_named_as_metadata(file: SourceFile) -> bool:
    return bool(_METADATA_NAME.search(os.path.basename(file.path)))


def _is_named_as_metadata_json(file: SourceFile) -> bool:
    return _is_named_as_metadata(file) and suffix(file.path) == ".json"


def _name_pattern(file: SourceFile) -> str:
    """A string that is the same for all files of a numbered series."""
    return _DIGITS.sub("0", os.path.basename(file.path))
