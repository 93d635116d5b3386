"""The options that decide which records an input gives."""

import codecs
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardio.errors import UsageError, listing, name_list
from shardio.sources.registry import FORMAT_NAMES

T = TypeVar("T")


@dataclass(frozen=True)
class SourceOptions:
    """How to read the input. The fields are the arguments of `write_shards` that have the same names.

    With an `executor` (the user's or a cluster's, never the local pool), this process reads no file's records. It
    leaves samples to `run`, and makes a `LazyPart` of whatever must be read to be split. `is_dry_run` says that only
    the first part is wanted, so no format needs to look at all of a file. `labels` has the names of the columns that
    are to be labels. `keeps_lines` says that the lines of plain text are wanted whole, and not cut into words.
    """

    format: str | None = None
    encoding: str | None = None
    eos: str | None = None
    fields: tuple[str, ...] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    group_by: str | None = None
    separator: str | None = None
    parallel: tuple[str, ...] | None = None
    spans: str | None = None
    # The repr goes into the keys of parts, so it leaves out what is secret and what changes no record.
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    executor: Executor | None = field(default=None, repr=False)
    is_dry_run: bool = field(default=False, repr=False)
    labels: tuple[str, ...] = field(default=(), repr=False)  # The fields that these add are in the parser's repr.
    keeps_lines: bool = False

    @classmethod
    def of(
        cls,
        *,
        format: str | None = None,
        encoding: str | None = None,
        eos: str | None = None,
        fields: str | Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        group_by: str | None = None,
        separator: str | None = None,
        parallel: str | Iterable[str] | None = None,
        spans: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "SourceOptions":
        """Check the user's arguments, and raise a UsageError for one that is wrong."""
        if format is not None and format not in FORMAT_NAMES:
            raise UsageError(f"the format must be one of {listing(FORMAT_NAMES)}, not {format!r}")
        if encoding and not _is_text_encoding(encoding):
            raise UsageError(f"{encoding!r} is not a text encoding such as 'cp1252' or 'gb18030'")
        if eos is not None and eos.split() != [eos]:
            raise UsageError(f"eos must be one word, not {eos!r}")
        kept = None if fields is None else tuple(dict.fromkeys(name_list(fields)))
        rename = dict(rename or {})
        _check_field_names(kept, rename)
        separator = "\t" if separator == r"\t" else separator  # A tab is hard to type in a shell.
        if separator is not None and (len(separator) != 1 or separator.isalnum() or separator in ' "\r\n'):
            raise UsageError(f"the separator must be one character such as '/' or ';', not {separator!r}")
        for option, name in {"group_by": group_by, "spans": spans}.items():
            if not (name is None or (isinstance(name, str) and name)):
                raise UsageError(f"{option} must be the name of a field, not {name!r}")
        if group_by and (spans or format not in (None, "csv")):
            raise UsageError("group_by is for a table with one token to a row, and goes with no other format or spans")
        columns = None if parallel is None else _parallel_columns(parallel)
        if columns and (group_by or separator or spans or format not in (None, "text")):
            raise UsageError("parallel files are plain text, and go with no other format, group_by, separator or spans")
        return cls(format, encoding, eos, kept, rename, group_by, separator, columns, spans, storage_options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"executor": None}  # A worker does its task itself.

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that reads some of the input: on the executor if there is one, or else here."""
        return self.executor.submit(function, *arguments).result() if self.executor else function(*arguments)

    @property
    def required_fields(self) -> tuple[str, ...]:
        """The fields that the user named, and that the input must therefore have."""
        return self.fields or tuple(self.rename)


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        return False
    return codecs.lookup(name).name not in ("idna", "punycode")  # These two encode host names, not files.


def _parallel_columns(names: str | Iterable[str]) -> tuple[str, ...]:
    columns = tuple(map(str.strip, names.split(",")) if isinstance(names, str) else names)
    if len(set(columns)) < max(len(columns), 2) or not all(isinstance(name, str) and name for name in columns):
        raise UsageError(f"parallel must name two or more different columns, such as token,tag, not {listing(columns)}")
    return columns


def _check_field_names(kept: tuple[str, ...] | None, rename: dict[str, str]) -> None:
    given = [*(kept or ()), *rename, *rename.values()]
    if kept == () or not all(isinstance(name, str) and name for name in given):
        raise UsageError("fields and rename must hold the names of fields")
    dropped = [name for name in rename if kept and name not in kept]
    if kept and dropped:
        raise UsageError(f"{listing(dropped)} is to be renamed, but is not among the fields {listing(kept)}")
    new_names = [rename.get(name, name) for name in kept or rename]
    repeated = {name for name in new_names if new_names.count(name) > 1}
    if repeated:
        raise UsageError(f"two fields would be named {listing(sorted(repeated))}")
