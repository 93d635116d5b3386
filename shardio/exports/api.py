"""`export`, and the choice of its format."""

import os
from collections.abc import Iterable
from typing import Literal

from shardio.errors import UsageError, listing
from shardio.exports.conll import encode_conll
from shardio.exports.jsonl import encode_jsonl
from shardio.exports.parquet import encode_parquet
from shardio.exports.table import AddedColumns, ExportTable
from shardio.read.subset import OpenSubset, Subset
from shardio.storage.folder import open_folder, write_large_file
from shardio.storage.interface import PathLike, StorageOptions
from shardio.storage.urls import path_text, redact

_ENCODERS = {"conll": encode_conll, "jsonl": encode_jsonl, "parquet": encode_parquet}
_SUFFIXES = {
    **dict.fromkeys([".conll", ".iob", ".iob2", ".bio", ".bioes", ".bmes"], "conll"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}


def export(
    source: PathLike | Subset,
    file: PathLike,
    *,
    format: Literal["conll", "jsonl", "parquet"] | None = None,
    columns: str | Iterable[str] | None = None,
    add: AddedColumns | None = None,
    storage_options: StorageOptions = None,
) -> int:
    """Writes the records of a dataset to one file, in stored order, with any predictions beside them.

    CoNLL has tabs between its columns, and the names of int labels in place of the ints. What a format cannot hold,
    such as a token with a space in CoNLL or NaN in JSONL, raises an `InputError` that gives the example's position.
    The file appears, or replaces an earlier one, only when it is whole.

    Args:
        source: A folder, a URL or a subset.
        file: The path or URL to write, outside the source's folder.
        format: "conll", "jsonl" or "parquet". By default the file's suffix tells.
        columns: The stored columns to write, in this order. All by default. For CoNLL the default is the tokens, then
            the other columns with a value for each token, and last the labels.
        add: Columns to append, as in `{"pred": {position: tags}}`. Each needs every stored position of the source, as
            `batch.ids` and `to_words` give them, and no other. A value is a list, array or tensor with an item for
            each token, or else one value for the example. Ids are written as they are, so turn them into names with
            `decode` of the vocabulary that the model was trained with.
        storage_options: Options for the file systems of the URLs.

    Returns:
        The number of examples that were written.

    Example:
        >>> from shardio import ShardReader, export
        >>> tags = {position: ["NOUN"] * len(record["token"]) for position, record in enumerate(ShardReader("out/"))}
        >>> export("out/", "tagged.conll", columns=["token", "tag"], add={"pred": tags}) == len(tags)
        True
    """
    file = path_text(file, "the path of a file")
    label = redact(file)
    chosen = _SUFFIXES.get(os.path.splitext(label)[1].lower()) if format is None else format
    if chosen is None:
        raise UsageError(f"{label} does not end in .conll, .jsonl or .parquet: rename it, or name the format")
    if chosen not in _ENCODERS:
        raise UsageError(f"format must be one of {listing(_ENCODERS)}, not {format!r}")
    data = OpenSubset.of(source, storage_options)
    # Either the file or its folder may be a link, so both are resolved.
    for place in (file, os.path.dirname(file) or "."):
        if f"{open_folder(place, storage_options).path}/".startswith(f"{data.store.folder.path}/"):
            raise UsageError(f"{label} is inside the source, {data.store.folder.label}: choose a file outside it")
    table = ExportTable(data, columns, add)
    write_large_file(file, _ENCODERS[chosen](table), storage_options)
    return table.examples
