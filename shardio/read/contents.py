"""What is in a dataset's columns: the commonest values, unknown words and sample records."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shardio.errors import CorruptError, UsageError
from shardio.format.chunk import Array, Chunk
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, is_label_name
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.reader import as_records
from shardio.read.store import Store
from shardio.read.vocabs import Vocabs

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]  # passes on so many steps, and may show them under a title
_MOST_WORDS, _MOST_LABELS = 20, 60
_QUICK_BYTES = 2 << 20  # of dictionaries, decoded: about 200,000 words, which load in less time than Python starts in


def count_values(store: Store, scan: bool, track: Track) -> dict[str, Any]:
    """The `counts` of words and labels, and why any are `uncounted`. Without `scan`, from small dictionaries alone."""
    columns = [column for column in store.columns.values() if _has_labels(store, column) or _has_words(store, column)]
    sizes = {c.name: c.dictionary.raw for c in columns if c.dictionary and c.type == CODES}
    found: dict[str, tuple[Sequence[Any], Sequence[int]]] = {}
    uncounted, spent = {}, 0
    for name in sorted(sizes, key=sizes.__getitem__):
        spent += sizes[name]
        if scan or spent <= _QUICK_BYTES:
            try:
                found[name] = store.vocab(name).words, store.vocab(name).counts
            except CorruptError as error:  # what the index tells is still worth having
                if scan:
                    raise
                uncounted[name] = str(error)
    if scan:
        tallies = _scan(store, [column.name for column in columns if column.name not in sizes], track)
        found |= {name: (list(tally), list(tally.values())) for name, tally in tallies.items()}
    return {
        "counts": {c.name: _commonest(*found[c.name], _has_labels(store, c)) for c in columns if c.name in found},
        "uncounted": {c.name: uncounted.get(c.name, "needs --scan") for c in columns if c.name not in found},
    }


def _has_labels(store: Store, column: Column) -> bool:
    if column.type.item in ("none", "float") or column.type.width:
        return False
    return column.kind == "labels" or is_label_name(column.name) or _stands_in(store, column, "tag")


def _has_words(store: Store, column: Column) -> bool:
    return column.kind == "words" or _stands_in(store, column, "token")


def _stands_in(store: Store, column: Column, strings: str) -> bool:
    return column.name == f"{strings}_idx" and column.type == INTS and strings not in store.columns


def _scan(store: Store, names: list[str], track: Track) -> dict[str, Counter[Any]]:
    tallies: dict[str, Counter[Any]] = {name: Counter() for name in names}
    batches = list(store.batches_of_blocks())
    for blocks in track(fetch_blocks_ahead(store, names, batches), len(batches), "Counting values") if names else ():
        for name, chunk in store.read(blocks, names).items():
            tallies[name].update(_tally(chunk))
    for name in set(names) & set(Vocabs(store)):  # ints that have names
        named = dict(enumerate(store.vocab(name).words))
        tallies[name] = Counter({named.get(value, value): count for value, count in tallies[name].items()})
    return tallies


def _tally(chunk: Chunk) -> dict[Any, int]:
    values = chunk.values if chunk.type.is_list or chunk.missing is None else chunk.values[chunk.missing == 0]
    if chunk.type.is_object:
        return Counter(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values)
    return dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True))


def _commonest(values: Sequence[Any], numbers: Sequence[int], labels: bool) -> dict[str, Any]:
    counts = np.array(numbers, np.int64)
    distinct = int(np.count_nonzero(counts))
    top = np.argsort(-counts, kind="stable")[: min(distinct, _MOST_LABELS if labels else _MOST_WORDS)]
    commonest = [{"value": values[at], "count": numbers[at]} for at in top.tolist()]
    return {"total": int(counts.sum()), "distinct": distinct, "commonest": commonest}


def count_unknown(store: Store, other: Store) -> dict[str, Any]:
    """How much of `store` the vocabularies of `other` lack. Reads the dictionaries of both."""
    names = [name for name in Vocabs(other) if name in store.columns and store.columns[name].type == CODES]
    if not names:
        raise UsageError(f"{other.folder.label} has no vocabulary for any column of strings in {store.folder.label}")
    found = {}
    for name in names:
        own, theirs = store.vocab(name), other.vocab(name)
        counts = np.array(own.counts)
        missing = counts[(theirs.lookup(own.words) == theirs.unknown) & (counts > 0)]
        found[name] = {
            "distinct": len(missing),
            "tokens": int(missing.sum()),
            "share": missing.sum() / max(counts.sum(), 1),
        }
    return found


def sample(store: Store, wanted: int) -> list[dict[str, Any]]:
    """Records spread evenly from the first to the last. Reads only their blocks."""
    examples, starts, names = store.manifest.examples, store.table.starts, list(store.columns)
    positions: Array = np.linspace(0, examples - 1, min(wanted, examples)).round().astype(np.int64)
    homes = starts.searchsorted(positions, "right") - 1
    found: list[dict[str, Any]] = []
    for block in fetch_blocks_ahead(store, names, np.unique(homes)[:, None]):
        found += as_records(store, store.read(block, names), positions[homes == block] - starts[block])
    return [{"position": at, "record": record} for at, record in zip(positions.tolist(), found, strict=True)]
