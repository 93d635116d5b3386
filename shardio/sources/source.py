"""The way into this package: whatever a user has, as parts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any, cast

from shardio.errors import UsageError, listing
from shardio.sources import files, objects, paths, tables, urltree
from shardio.sources.bundles import bundled
from shardio.sources.chosen import chosen, chosen_labels
from shardio.sources.options import SourceOptions
from shardio.sources.parts import Part
from shardio.sources.pieces import Context, Piece
from shardio.storage.urls import path_text

_NAME = "the source"


@dataclass(frozen=True)
class Source:
    parts: Iterator[Part]
    labels: tables.LabelNames  # the names that the input has for its int labels
    size: int | None = None  # bytes, if they are known

    @classmethod
    def of(cls, source: Any, options: SourceOptions, out: str, notice: paths.Notice, note: paths.Notice) -> "Source":
        """From a path, several paths, a Hugging Face dataset or any iterable of records, to be written to `out`.

        `notice` hears why a file is left out, and `note` of a choice in how one is read.
        """
        if isinstance(source, str | os.PathLike):
            source = [source]
        if isinstance(source, Mapping):
            raise UsageError(f"the source is a dict of {listing(source)}: give one split, or a list of records")
        if (
            not (hasattr(source, "__iter__") or hasattr(source, "__getitem__"))
            or isinstance(source, bytes)
            or hasattr(source, "read")
        ):
            raise UsageError(f"the source must be paths or an iterable of dicts, not {type(source).__name__}")
        if hasattr(source, "iloc"):  # it would give its column names
            raise UsageError("the source is a DataFrame: give frame.to_dict('records')")
        view = getattr(source, "format", None) if hasattr(source, "with_format") else None  # of a Hugging Face Dataset
        transformed = isinstance(view, dict) and view["type"] == "custom"  # only iterating applies a transform
        if isinstance(view, dict) and not transformed:
            source = source if view["output_all_columns"] else source.select_columns(view["columns"])
            found = source.with_format("arrow").iter(1024)
            batches = (batch for table in found for batch in table.combine_chunks().to_batches())
            cut = enumerate(tables.cut_batches(batches, _NAME, options.fields))
            parts: Iterator[Part] = (Piece(_NAME, data, len(data), n > 0, tables.Rows()) for n, data in cut)
        else:
            items = iter(source)
            first = list(islice(items, 1))
            if first and isinstance(first[0], str | os.PathLike):
                return cls._of_paths(_paths([*first, *items]), options, out, notice, note)
            packed = objects.cut(chain(first, items), options.fields)
            parts = (Piece(_NAME, data, len(data), False, parser) for data, parser in packed)
        if options.format or options.encoding or options.eos:
            raise UsageError("format, encoding and eos are for files, and the source holds records")
        features = None if transformed else getattr(source, "features", None)  # a transform may renumber the labels
        labels = tables.label_names(features) if isinstance(features, dict) else {}
        return cls(chosen(parts, options), chosen_labels(labels, options))

    @classmethod
    def _of_paths(
        cls, names: Sequence[str], options: SourceOptions, out: str, notice: paths.Notice, note: paths.Notice
    ) -> "Source":
        located = [urltree.locate(name, options.storage_options) for name in names]
        size = paths.total_size(located)
        labels, found = paths.first_labels(paths.find(located, options, urltree.identity(out), notice), options)
        parts = _parts(found, Context(options, labels), note)
        return cls(chosen(parts, options), chosen_labels(labels, options), size)


def _parts(found: Iterator[paths.Found], context: Context, note: paths.Notice) -> Iterator[Part]:
    for readable, group in groupby(found, lambda file: isinstance(file, files.File)):
        if readable:
            yield from bundled(cast(Iterator[files.File], group), context, note)
        else:
            yield from cast(Iterator[paths.Unreadable], group)


def _paths(items: Sequence[Any]) -> list[str]:
    if odd := [item for item in items if not isinstance(item, str | os.PathLike)]:
        raise UsageError(f"the source mixes paths with {type(odd[0]).__name__}")
    return [os.path.expanduser(path_text(item, "the path of a source")) for item in items]
