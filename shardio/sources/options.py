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
    format: str | None = None
    encoding: str | None = None
    eos: str | None = None
    fields: tuple[str, ...] | None = None  # to keep, by the names that they have in the input
    rename: Mapping[str, str] = field(default_factory=dict)
    # The repr goes into the keys of parts, so it leaves out what is secret and what changes no record.
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    executor: Executor | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        format: str | None = None,
        encoding: str | None = None,
        eos: str | None = None,
        fields: str | Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        executor: Executor | None = None,
    ) -> "SourceOptions":
        """`storage_options` are for sources that are URLs.

        `executor` is the user's or the cluster's, never the local pool, and must be live from `Source.of` on. With
        it no part holds a file's records, and a part may stand for several. So a task must stage each of
        `base.subparts(part)` on its own, in order, up to the first with a fault, and report each. Those are the parts
        of a local write, which gives the same bytes in bounded memory.
        """
        if format is not None and format not in FORMAT_NAMES:
            raise UsageError(f"the format must be one of {listing(FORMAT_NAMES)}, not {format!r}")
        try:
            "a".encode(encoding or "utf-8")
            if codecs.lookup(encoding or "utf-8").name in ("idna", "punycode"):  # for host names, not for files
                raise LookupError(encoding)
        except (LookupError, UnicodeError):
            raise UsageError(f"{encoding!r} is not a text encoding such as 'cp1252' or 'gb18030'") from None
        if eos is not None and eos.split() != [eos]:
            raise UsageError(f"eos must be one word, not {eos!r}")
        kept, rename = None if fields is None else tuple(dict.fromkeys(name_list(fields))), dict(rename or {})
        if kept == () or not all(isinstance(name, str) and name for name in (*(kept or ()), *rename, *rename.values())):
            raise UsageError("fields and rename must hold the names of fields")
        if kept and (dropped := [name for name in rename if name not in kept]):
            raise UsageError(f"{listing(dropped)} is to be renamed, but is not among the fields {listing(kept)}")
        names = [rename.get(name, name) for name in kept or rename]
        if twice := {name for name in names if names.count(name) > 1}:
            raise UsageError(f"two fields would be named {listing(sorted(twice))}")
        return cls(format, encoding, eos, kept, rename, storage_options, executor)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"executor": None}  # a worker does its task itself

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """A look at records, which a cluster's driver leaves to a worker."""
        return self.executor.submit(function, *arguments).result() if self.executor else function(*arguments)

    @property
    def named(self) -> tuple[str, ...]:
        """The fields that the user counts on being in the input."""
        return self.fields or tuple(self.rename)
