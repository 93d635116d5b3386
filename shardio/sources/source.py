"""The entry to this package: turns any source into parts, whose records have the fields that the options ask for."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from shardio.errors import UsageError, listing
from shardio.sources.data_frames import arrow_rows, data_frame_rows, is_arrow_table, is_data_frame, join_token_rows
from shardio.sources.discover import find_files, named_files, total_size
from shardio.sources.formats.arrow import BATCH_ROWS, class_label_names, in_memory_parts, stored_label_names
from shardio.sources.objects import object_parts
from shardio.sources.options import SourceOptions
from shardio.sources.parallel_files import parallel_parts
from shardio.sources.parts import LabelNames, Part, converted
from shardio.sources.selection import FieldSelector, require_fields
from shardio.sources.spans import TEXT_FIELDS, SpanTagger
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
        """Open paths, a table, a Hugging Face dataset or any iterable of records, for a write to `out`.

        `left_out` is told why a file is not read, and `note` of a doubtful choice in how a table in memory is read.
        What there is to say about the layout of a file travels with its records, as their remarks.
        """
        # Spans need a record's text and tokens, whichever fields are kept in the end.
        reading = replace(options, fields=None, rename={}) if options.spans else options
        whole = _open_source(source, reading, out, left_out, note)
        parts = whole.parts
        if options.spans:
            renamed_to_text = tuple(old for old, new in options.rename.items() if new == "text")
            tagger = SpanTagger(options.spans, options.required_fields, renamed_to_text or TEXT_FIELDS)
            parts = (converted(part, tagger) for part in require_fields(parts, [options.spans], options))
        if options.required_fields:
            selector = FieldSelector(options.fields, options.rename)
            parts = (converted(part, selector) for part in require_fields(parts, options.required_fields, options))
        kept = [name for name in whole.labels if options.fields is None or name in options.fields]
        return cls(parts, {options.rename.get(name, name): whole.labels[name] for name in kept}, whole.size)


def _open_source(source: Any, options: SourceOptions, out: str, left_out: Notify, note: Notify) -> InputSource:
    """The source with its fields under their own names."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    _check_type(source)
    if is_data_frame(source) or is_arrow_table(source):
        found = _open_table(source, options, note)
    elif _is_hugging_face_table(source) and not options.group_by:
        if not source.format["output_all_columns"]:
            source = source.select_columns(source.format["columns"])
        tables = (table.combine_chunks() for table in source.with_format("arrow").iter(BATCH_ROWS))
        found = InputSource(in_memory_parts(tables, _SOURCE_NAME, options.fields), class_label_names(source.features))
    else:
        items = iter(source)
        first = list(islice(items, 1))
        if first and isinstance(first[0], str | os.PathLike):
            return _open_paths([*first, *items], options, out, left_out)
        found = _open_records(source, chain(first, items), options, note)
    if options.format or options.encoding or options.eos or options.separator or options.parallel:
        raise UsageError("format, encoding, eos, separator and parallel are for files, and the source holds records")
    return found


def _open_paths(paths: list[Any], options: SourceOptions, out: str, left_out: Notify) -> InputSource:
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"the source mixes paths with {type(path).__name__}")
    locations = locate(paths, options.storage_options)
    size = total_size(locations)
    if options.parallel:
        return InputSource(parallel_parts(named_files(locations, options), options), {}, size)
    parts, labels = split_files(find_files(locations, options, out, left_out), options)
    return InputSource(parts, labels, size)


def _open_table(table: Any, options: SourceOptions, note: Notify) -> InputSource:
    """Open a DataFrame or a pyarrow table. Like a CSV file, it may hold one token to a row."""

    def rows() -> Iterator[dict[str, Any]]:
        return data_frame_rows(table, _SOURCE_NAME) if is_data_frame(table) else arrow_rows(table)

    sentences = None if options.spans else join_token_rows(rows(), options, _SOURCE_NAME, note)
    if sentences is not None or is_data_frame(table):
        return InputSource(object_parts(sentences or rows(), _SOURCE_NAME, options.fields), {})
    return InputSource(in_memory_parts([table], _SOURCE_NAME, options.fields), stored_label_names(table.schema))


def _open_records(source: Any, records: Iterator[Any], options: SourceOptions, note: Notify) -> InputSource:
    if options.group_by:
        sentences = join_token_rows(records, options, _SOURCE_NAME, note)
        return InputSource(object_parts(sentences or (), _SOURCE_NAME, options.fields), {})
    # A Hugging Face dataset has features. Its transform, if it has one, may renumber the labels.
    features = None if _hugging_face_format(source) == "custom" else getattr(source, "features", None)
    labels = class_label_names(features) if isinstance(features, dict) else {}
    return InputSource(object_parts(records, _SOURCE_NAME, options.fields), labels)


def _is_hugging_face_table(source: Any) -> bool:
    """Whether the source is a Hugging Face Dataset with no transform, which only iterating would apply."""
    return _hugging_face_format(source) not in (None, "custom")


def _hugging_face_format(source: Any) -> str | None:
    output_format = getattr(source, "format", None) if hasattr(source, "with_format") else None
    return output_format["type"] or "python" if isinstance(output_format, dict) else None


def _check_type(source: Any) -> None:
    if isinstance(source, Mapping):
        raise UsageError(f"the source is a dict of {listing(source)}: give one split, or a list of records")
    is_iterable = hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    if not is_iterable or isinstance(source, bytes) or hasattr(source, "read"):
        raise UsageError(f"the source must be paths or an iterable of dicts, not {type(source).__name__}")
