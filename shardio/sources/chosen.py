"""Choose and rename the fields of any source."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardio.errors import InputError, listing
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord, Part, Records, Uncut, subparts
from shardio.sources.tables import LabelNames


@dataclass(frozen=True)
class _Chosen:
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
        return (replace(run, records=list(map(self._record, run.records))) for run in self.part.read())

    def _record(self, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        fields, rename = self.options.fields, self.options.rename
        names = record if fields is None else [name for name in fields if name in record]
        chosen = {rename.get(name, name): record[name] for name in names}
        if len(chosen) < len(names):
            old = next(old for old, new in rename.items() if old in record and new in record and new not in rename)
            return BadRecord(
                f"field {old!r} cannot be renamed: there is a field {rename[old]!r}; leave it out with --fields"
            )
        return chosen


def chosen(parts: Iterable[Part], options: SourceOptions) -> Iterator[Part]:
    """Refuses a name that no record has. Some may lack it, so the parts are searched until each name turns up."""
    missing = set(options.named)
    seen: dict[str, None] = {}
    for part in parts:
        if missing:
            missing, seen = options.run(_search, part, missing, seen)
        if options.named and isinstance(part, Uncut):
            yield replace(part, cut=partial(_chosen_pieces, part, options))
        else:
            yield _Chosen(part, options) if options.named else part
    if missing and seen:
        raise InputError(f"the input has no field {listing(sorted(missing))}; it has {listing(seen, 40)}")


def _search(part: Part, missing: set[str], seen: dict[str, None]) -> tuple[set[str], dict[str, None]]:
    for run in part.read():
        names = dict.fromkeys(name for record in run.records if isinstance(record, dict) for name in record)
        seen |= names if len(seen) < 100 else {}
        if not (missing := missing - names.keys()):
            break
    return missing, seen


def _chosen_pieces(part: Uncut, options: SourceOptions) -> Iterator[Part]:
    return (_Chosen(piece, options) for piece in subparts(part))


def chosen_labels(labels: LabelNames, options: SourceOptions) -> LabelNames:
    kept = (name for name in labels if options.fields is None or name in options.fields)
    return {options.rename.get(name, name): labels[name] for name in kept}
