"""Applies --fields and --rename to the records of parts, and refuses the name of a field that no record has."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardio.errors import InputError, listing
from shardio.sources.formats.json import UnparsedLines
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord, Layout, Part, Records
from shardio.sources.spans import as_object


def require_fields(parts: Iterable[Part], names: Iterable[str], options: SourceOptions) -> Iterator[Part]:
    """Pass the parts on, and raise at their end if one of the names has not turned up."""
    missing = set(names)
    seen: dict[str, None] = {}
    for part in parts:
        if missing:  # Some records may lack a field, so parts are searched until each one has turned up.
            missing, seen = options.run(_search_fields, part, missing, seen)
        yield part
    if missing and seen:
        raise InputError(f"the input has no field {listing(sorted(missing))}; it has {listing(seen, 40)}")


def _search_fields(part: Part, missing: set[str], seen: dict[str, None]) -> tuple[set[str], dict[str, None]]:
    """The names that are still missing after this part, and the first names that were seen, for a message."""
    for run in part.read():
        records = map(as_object, run.records)
        names = dict.fromkeys(name for record in records if isinstance(record, dict) for name in record)
        if len(seen) < 100:
            seen = seen | names
        missing = missing - names.keys()
        if not missing:
            break
    return missing, seen


@dataclass(frozen=True)
class FieldSelector:
    """Converts runs, so that their records have only the wanted fields, under their new names."""

    fields: tuple[str, ...] | None
    rename: Mapping[str, str]

    def __call__(self, run: Records) -> Records:
        remarks = run.revised_remarks(lambda layout: self._describe(layout, run))
        if isinstance(run.records, UnparsedLines):
            return replace(run, records=replace(run.records, select=self._select), remarks=remarks)
        return replace(run, records=list(map(self._select, run.records)), remarks=remarks)

    def _select(self, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        fields, rename = self.fields, self.rename
        names = record if fields is None else [name for name in fields if name in record]
        selected = {rename.get(name, name): record[name] for name in names}
        if len(selected) == len(names):
            return selected
        old = next(old for old, new in rename.items() if old in record and new in record and new not in rename)
        clash = f"field {old!r} cannot be renamed: there is a field {rename[old]!r}"
        return BadRecord(f"{clash}; leave it out with --fields")

    def _describe(self, layout: Layout, run: Records) -> Layout:
        """A layout with the new names. JSON has no columns of its own, so the first record stands for all."""
        origins = dict(layout.fields)
        if run.records and isinstance(first := run.records[0], dict):
            origins |= {name: repr(name) for name in first if name not in origins}
        kept = self.fields or [*origins, *self.rename]
        fields = {self.rename.get(name, name): origins.get(name, repr(name)) for name in kept}
        dropped = [origin for name, origin in origins.items() if name not in kept]
        return replace(layout, fields=tuple(fields.items()), left_out=(*dropped, *layout.left_out))
