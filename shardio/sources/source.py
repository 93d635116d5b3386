"""The entry to this package: turns any source into parts, and selects and renames the fields of their records."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from shardio.errors import InputError, UsageError, listing
from shardio.sources.discover import find_files, total_size
from shardio.sources.formats.json import UnparsedLines
from shardio.sources.formats.tables import class_label_names, hugging_face_parts
from shardio.sources.objects import object_parts
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord, LabelNames, LazyPart, Part, Records
from shardio.sources.split import Notify, split_files
from shardio.storage.listing import locate

_SOURCE_NAME = "the source"  # Stands for a file's name in messages about records that are in no file.


@dataclass(frozen=True)
class InputSource:
    """The input of a write."""

    parts: Iterator[Part]  # They are found as they are asked for.
    labels: LabelNames
    size: int | None = None  # In bytes, if that is known ahead.

    @classmethod
    def of(cls, source: Any, options: SourceOptions, out: str, left_out: Notify, note: Notify) -> "InputSource":
        """Open a path, several paths, a Hugging Face dataset or any iterable of records, for a write to `out`.

        `left_out` is told why a file is not read, and `note` of a choice in how one is read that may surprise.
        """
        whole = _open_source(source, options, out, left_out, note)
        kept = [name for name in whole.labels if options.fields is None or name in options.fields]
        labels = {options.rename.get(name, name): whole.labels[name] for name in kept}
        return cls(_select_fields(whole.parts, options) if options.required_fields else whole.parts, labels, whole.size)


def _open_source(source: Any, options: SourceOptions, out: str, left_out: Notify, note: Notify) -> InputSource:
    """The source with all its fields, under their own names."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    _check_type(source)
    # A Hugging Face Dataset has a `format`. If that is a transform, only iterating applies it.
    output_format = getattr(source, "format", None) if hasattr(source, "with_format") else None
    has_transform = isinstance(output_format, dict) and output_format["type"] == "custom"
    if isinstance(output_format, dict) and not has_transform:
        if not output_format["output_all_columns"]:
            source = source.select_columns(output_format["columns"])
        parts = hugging_face_parts(source, _SOURCE_NAME, options.fields)
    else:
        items = iter(source)
        first = list(islice(items, 1))
        if first and isinstance(first[0], str | os.PathLike):
            return _open_paths([*first, *items], options, out, left_out, note)
        parts = object_parts(chain(first, items), _SOURCE_NAME, options.fields)
    if options.format or options.encoding or options.eos:
        raise UsageError("format, encoding and eos are for files, and the source holds records")
    features = None if has_transform else getattr(source, "features", None)  # A transform may renumber the labels.
    return InputSource(parts, class_label_names(features) if isinstance(features, dict) else {})


def _open_paths(paths: list[Any], options: SourceOptions, out: str, left_out: Notify, note: Notify) -> InputSource:
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"the source mixes paths with {type(path).__name__}")
    locations = locate(paths, options.storage_options)
    size = total_size(locations)
    parts, labels = split_files(find_files(locations, options, out, left_out), options, note)
    return InputSource(parts, labels, size)


def _check_type(source: Any) -> None:
    if isinstance(source, Mapping):
        raise UsageError(f"the source is a dict of {listing(source)}: give one split, or a list of records")
    is_iterable = hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    if not is_iterable or isinstance(source, bytes) or hasattr(source, "read"):
        raise UsageError(f"the source must be paths or an iterable of dicts, not {type(source).__name__}")
    if hasattr(source, "iloc"):  # Iterating over a DataFrame gives its column names.
        raise UsageError("the source is a DataFrame: give frame.to_dict('records')")


# Selecting and renaming fields


def _select_fields(parts: Iterable[Part], options: SourceOptions) -> Iterator[Part]:
    """Apply --fields and --rename, and refuse a name that no record has."""
    missing = set(options.required_fields)
    seen: dict[str, None] = {}
    for part in parts:
        if missing:  # Some records may lack a field, so parts are searched until each one has turned up.
            missing, seen = options.run(_search_fields, part, missing, seen)
        if isinstance(part, LazyPart):
            yield replace(part, split=partial(_selected_subparts, part, options))
        else:
            yield _SelectedFields(part, options)
    if missing and seen:
        raise InputError(f"the input has no field {listing(sorted(missing))}; it has {listing(seen, 40)}")


def _search_fields(part: Part, missing: set[str], seen: dict[str, None]) -> tuple[set[str], dict[str, None]]:
    """The names that are still missing after this part, and the first names that were seen, for a message."""
    for run in part.read():
        names = dict.fromkeys(name for record in run.records if isinstance(record, dict) for name in record)
        if len(seen) < 100:
            seen = seen | names
        missing = missing - names.keys()
        if not missing:
            break
    return missing, seen


def _selected_subparts(part: LazyPart, options: SourceOptions) -> Iterator[Part]:
    return (_SelectedFields(subpart, options) for subpart in part.split())


@dataclass(frozen=True)
class _SelectedFields:
    """A part whose records have only the wanted fields, under their new names."""

    part: Part
    options: SourceOptions

    @property
    def size(self) -> int:
        return self.part.size

    @property
    def continues(self) -> bool:
        return self.part.continues

    def key(self) -> str:
        return repr((self.part.key(), self.options))

    def read(self) -> Iterator[Records]:
        for run in self.part.read():
            if isinstance(run.records, UnparsedLines):
                yield replace(run, records=replace(run.records, select=self._select))
            else:
                yield replace(run, records=list(map(self._select, run.records)))

    def _select(self, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        fields, rename = self.options.fields, self.options.rename
        names = record if fields is None else [name for name in fields if name in record]
        selected = {rename.get(name, name): record[name] for name in names}
        if len(selected) == len(names):
            return selected
        old = next(old for old, new in rename.items() if old in record and new in record and new not in rename)
        clash = f"field {old!r} cannot be renamed: there is a field {rename[old]!r}"
        return BadRecord(f"{clash}; leave it out with --fields")
