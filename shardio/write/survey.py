"""Settle the columns and dictionaries of a dataset that joins several others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, repeat
from operator import add

import numpy as np

from shardio.errors import InputError, listing
from shardio.format.manifest import Column
from shardio.format.schema import CODES, JSON, NULL, STRINGS, Type, join
from shardio.format.vocab import Vocab
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.checks import limit_columns
from shardio.write.options import Options

MAX_WORDS, MAX_WORD_TEXT = 2_000_000, 100_000_000  # strings and characters; past either, a column has no dictionary


@dataclass
class _Found:
    """One column, as far as it has been seen."""

    type: Type = NULL
    present: int = 0  # examples of the inputs in which it is never missing
    labels: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    text: int = 0
    names: Vocab | None = None  # of int labels

    def count(self, vocab: Vocab) -> None:
        words, counts = vocab.words[vocab.first :], self.counts
        self.text += sum(map(len, filterfalse(counts.__contains__, words)))
        totals = map(add, map(counts.get, words, repeat(0)), vocab.counts[vocab.first :])
        counts.update(zip(words, totals, strict=True))
        if len(counts) > MAX_WORDS or self.text > MAX_WORD_TEXT:
            self.type = STRINGS


def survey(
    inputs: Sequence[Folder], options: Options, keep_ids: Sequence[str]
) -> tuple[list[Column], dict[str, Vocab]]:
    """The columns of kinds in `keep_ids` keep the first input's ids; other dictionaries go by frequency."""
    found: dict[str, _Found] = {}
    examples = 0
    for store in map(Store, inputs):
        examples += store.manifest.examples
        for name, column in store.columns.items():
            seen = found.setdefault(name, _Found(labels=options.is_labels(name)))
            limit_columns(len(found), name, "the input")
            _add(seen, store, column)
    if unknown := [name for name in options.labels if name not in found]:
        raise InputError(f"there is no field {listing(unknown)} to take as labels; the fields are {listing(found, 40)}")
    first = Store(inputs[0]) if inputs else None
    columns, vocabs = [], {}
    for name, seen in found.items():
        if seen.type.item == "float" and not _fits_float(inputs, name):
            seen.type = JSON
        column = Column.of(name, seen.type, labels=seen.labels, optional=seen.present < examples)
        columns.append(column)
        old = first.columns.get(name) if first else None
        kept = first.vocab(name) if first and old and old.dictionary and old.kind in keep_ids else None
        if (vocab := _vocab(column, seen, kept, options)) is not None:
            vocabs[name] = vocab
    return columns, vocabs


def _add(seen: _Found, store: Store, column: Column) -> None:
    seen.type = join(seen.type, column.type)
    seen.present += 0 if column.optional else store.manifest.examples
    seen.labels |= column.kind == "labels"
    if column.type == CODES and seen.type == CODES:
        seen.count(store.vocab(column.name))
    elif column.dictionary and column.type != CODES:
        names = store.vocab(column.name)
        if seen.names not in (None, names):
            raise InputError(
                f"{store.folder.label} names the int labels of {column.name!r} differently from the others"
            )
        seen.names = names
    if seen.type != CODES:
        seen.counts.clear()


def _vocab(column: Column, seen: _Found, kept: Vocab | None, options: Options) -> Vocab | None:
    name, order = column.name, options.labels.get(column.name)
    if name in options.labels and column.kind != "labels":
        raise InputError(f"field {name!r} holds {column.type.describe()}; labels are ints, or lists of ints or strings")
    if kept is not None and (kept.kind != column.kind or (order is not None and order[: len(kept)] != kept.words)):
        if column.kind == "other":
            return None
        raise InputError(f"these labels would change the ids that {name!r} already has: {listing(kept.words)}")
    if column.type != CODES:
        if column.kind != "labels" or (order is None and seen.names is None):
            return None
        return seen.names if order is None else Vocab(order, kind="labels")
    counts = seen.counts
    known = order if order is not None else () if kept is None else kept.words[kept.first :]
    new = sorted(counts.keys() - set(known))  # ties go by spelling, so the order of the rows does not matter
    if order is not None and new:
        raise InputError(f"field {name!r} has labels that are not in the given order: {listing(new)}")
    words = [*known, *sorted(new, key=counts.__getitem__, reverse=True)]
    return Vocab(words, kind=column.kind, counts=[counts.get(word, 0) for word in words])


def _fits_float(inputs: Sequence[Folder], name: str) -> bool:
    """Whether the inputs that hold ints in this column hold none that a float would round."""
    return all(
        store.read(np.array([block]), [name])[name].fits_float()
        for store in map(Store, inputs)
        if name in store.columns and store.columns[name].type.item == "int"
        for block in range(len(store.table.examples))
    )
