"""Settle the columns and dictionaries of a dataset that joins several others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice, repeat
from operator import add

import numpy as np

from shardio.errors import InputError, listing
from shardio.format.manifest import STAGING, Column
from shardio.format.schema import CODES, JSON, NULL, STRINGS, ColumnType, is_aligned_name, join
from shardio.format.vocab import UNKNOWN, Vocab
from shardio.read.store import Store
from shardio.write.checks import limit_columns
from shardio.write.options import WriteOptions
from shardio.write.sections import Section, loaded, sections
from shardio.write.tasks import Runner

MAX_WORDS, MAX_WORD_TEXT = 2_000_000, 100_000_000  # strings and characters; past either, a column has no dictionary

Demoted = Callable[[str, str], None]  # hears a column's name, and why it gets no typed array or no dictionary
Order = tuple[str, ...]


@dataclass
class _Found:
    """One column, as far as it has been seen."""

    name: str
    labels: bool
    type: ColumnType = NULL
    origins: dict[ColumnType, str] = field(default_factory=dict)  # the first input that holds each type
    present: int = 0  # examples of the inputs in which it is never missing
    counts: dict[str, int] = field(default_factory=dict)
    text: int = 0
    set_orders: dict[Order, str] = field(default_factory=dict)  # with the first input that sets each
    shared_order: Order | None = ()  # None once two inputs give one label different ids
    pads: dict[int, str] = field(default_factory=dict)  # of whole datasets of numbers, with the first of each

    def add(self, store: Store, column: Column) -> None:
        self.type = join(self.type, column.type)
        self.origins.setdefault(column.type, _origin(store))
        self.present += 0 if column.optional else store.manifest.examples
        self.labels |= column.kind == "labels"
        if column.kind == "numbers" and (column.pad or column.type.item != "none") and not _is_staged(store):
            self.pads.setdefault(column.pad, _origin(store))
        if column.ordered:
            self.set_orders.setdefault(store.vocab(self.name).words, _origin(store))
        if column.type == CODES and self.type == CODES:
            self._count(store.vocab(self.name))
        if self.type != CODES:
            self.counts.clear()

    def _count(self, vocab: Vocab) -> None:
        words, counts = vocab.words[vocab.first :], self.counts
        known = len(counts)
        totals = map(add, map(counts.get, words, repeat(0)), vocab.counts[vocab.first :])
        counts.update(zip(words, totals, strict=True))
        self.text += sum(map(len, islice(reversed(counts), len(counts) - known)))
        if counts.get(UNKNOWN) == 0:  # every vocabulary of words lists it, and it must not turn into a label
            del counts[UNKNOWN]
        if len(counts) > MAX_WORDS or self.text > MAX_WORD_TEXT:
            self.type = STRINGS
        shared = self.shared_order
        self.shared_order = _longer(shared, words) if shared is not None and vocab.kind == "labels" else None


def survey(
    inputs: Sequence[Store], base: Store | None, options: WriteOptions, demoted: Demoted, runner: Runner
) -> tuple[list[Column], dict[str, Vocab]]:
    """The ids of `base`, the dataset that the inputs are appended to, never change."""
    stores = [base, *inputs] if base else inputs
    found: dict[str, _Found] = {}
    for store in loaded(stores, tables=False, dictionaries=True):
        for name, column in store.columns.items():
            seen = found.setdefault(name, _Found(name, options.is_labels(name)))
            limit_columns(len(found), name, "the input")
            seen.add(store, column)
    if unknown := [name for name in options.labels if name not in found]:
        raise InputError(f"there is no field {listing(unknown)} to take as labels; the fields are {listing(found, 40)}")
    examples = sum(store.manifest.examples for store in stores)
    columns, vocabs = [], {}
    for name, seen in found.items():
        if seen.type.item == "float" and not _fits_float(stores, name, runner):
            seen.type = JSON
        _review(seen, demoted)
        column = Column.of(name, seen.type, labels=seen.labels, optional=seen.present < examples)
        if column.kind == "numbers":
            column = replace(column, pad=_pad(seen, options))
        kept = base.vocab(name) if base and name in base.columns and base.columns[name].dictionary else None
        if name in options.inherited and name not in options.labels:
            _inherit(seen, *options.inherited[name])
        if (vocab := _vocab(column, seen, kept, options)) is not None:
            vocabs[name] = vocab
            if column.type.item == "int":
                _require_names(stores, name, vocab, runner)
            column = replace(column, ordered=bool(seen.set_orders) or options.labels.get(name) is not None)
        columns.append(column)
    return columns, vocabs


def _is_staged(store: Store) -> bool:
    return STAGING in store.folder.path


def _origin(store: Store) -> str:
    """Staged parts are one input to the user."""
    return "the input" if _is_staged(store) else store.folder.label


def _pad(seen: _Found, options: WriteOptions) -> int:
    pads = {options.pads[seen.name]: "the input", **seen.pads} if seen.name in options.pads else seen.pads
    if len(pads) > 1:  # such as the ids of two tokenizers
        held = ", but ".join(f"{pad} in {origin}" for pad, origin in pads.items())
        raise InputError(f"field {seen.name!r} is padded with {held}")
    return next(iter(pads), 0)


def _inherit(seen: _Found, source: Column, order: Order | None) -> None:
    """Ints that stand where strings stood, or the reverse, need not mean the same, so they inherit no names."""
    if order is not None and seen.type.item == source.type.item and not seen.type.width:
        seen.shared_order = order
        seen.set_orders = {order: "the source"} if source.ordered else {}


def _review(seen: _Found, demoted: Demoted) -> None:
    """Refuse a change of type that would spoil training, and tell of those that only cost speed or a vocabulary."""
    types = {type: origin for type, origin in seen.origins.items() if type.item != "none"} or seen.origins
    if seen.type == JSON and set(seen.origins) - {JSON, NULL}:
        types = types if len(types) > 1 else {type: at for type, at in seen.origins.items() if type != NULL}
        # Between the parts of one input, each record has been checked already.
        if seen.set_orders or (is_aligned_name(seen.name) and len(set(types.values())) > 1):
            held = ", but ".join(f"{type.describe()} in {origin}" for type, origin in types.items())
            raise InputError(f"field {seen.name!r} holds {held}")
        demoted(seen.name, disagreement([type.describe() for type in types]))
    elif seen.type == STRINGS and CODES in types:
        limits = f"{MAX_WORDS:,} distinct strings or {MAX_WORD_TEXT:,} characters in them"
        demoted(seen.name, f"has over {limits}, so it is stored as plain strings and has no vocabulary")


def disagreement(kinds: Sequence[str]) -> str:
    return f"mixes {' with '.join(dict.fromkeys(kinds))}, so it is stored as other JSON and will not be a tensor"


def _vocab(column: Column, seen: _Found, kept: Vocab | None, options: WriteOptions) -> Vocab | None:
    name, given = column.name, options.labels.get(column.name)
    if column.kind != "labels" and (name in options.labels or seen.set_orders):
        raise InputError(f"field {name!r} holds {column.type.describe()}; labels are ints, or lists of ints or strings")
    if column.kind == "other":
        return None
    order = given if given is not None else _set_order(seen, kept)
    if kept is not None and (kept.kind != column.kind or (order is not None and order[: len(kept)] != kept.words)):
        raise InputError(f"these labels would change the ids that {name!r} already has: {listing(kept.words)}")
    if column.type != CODES:
        return None if order is None else Vocab(order, kind="labels")
    counts = seen.counts
    known = order if order is not None else kept.words[kept.first :] if kept is not None else seen.shared_order or ()
    # Ties go by spelling, so the order of the rows does not matter.
    new = sorted(filter(counts.__getitem__, filterfalse(set(known).__contains__, counts)))
    if given is not None and new:
        raise InputError(f"field {name!r} has labels that are not in the given order: {listing(new)}")
    new.sort(key=counts.__getitem__, reverse=True)
    words = [*known, *new]
    totals = np.fromiter(map(counts.get, words, repeat(0)), np.int64, len(words))
    counts.clear()  # before the vocabulary takes as much memory again
    return Vocab(words, kind="labels" if column.kind == "labels" else "words", counts=totals)


def _set_order(seen: _Found, kept: Vocab | None) -> Order | None:
    """The order that the inputs set. One may extend another."""
    if not seen.set_orders or (kept is not None and seen.type == CODES):  # strings take on the ids that are there
        return None
    order: Order = ()
    for other, origin in seen.set_orders.items():
        if (longer := _longer(order, other)) is None:
            raise InputError(
                f"the labels of {seen.name!r} are {listing(order)} in {seen.set_orders[order]}, but {listing(other)} "
                f"in {origin}" + f": choose an order with --labels {seen.name}=A,B,..." * (seen.type == CODES)
            )
        order = longer
    return order


def _longer(a: Order, b: Order) -> Order | None:
    """The one that begins with the other, if there is one."""
    short, long = sorted((a, b), key=len)
    return long if long[: len(short)] == short else None


def _require_names(stores: Sequence[Store], name: str, vocab: Vocab, runner: Runner) -> None:
    """Every int label must have a name, but for negative ones, which stand for no label."""
    unnamed = [store for store in _with_ints(stores, name) if not 0 < store.columns[name].vocab_size <= len(vocab)]
    for origin, _, largest in _ranges(unnamed, name, runner):
        if largest >= max(len(vocab), 1):
            raise InputError(
                f"field {name!r} holds the label {largest} in {origin}, but has only {len(vocab)} names "
                f"({listing(vocab.words)}): name them all with --labels {name}=A,B,..."
            )


def _fits_float(stores: Sequence[Store], name: str, runner: Runner) -> bool:
    """Whether the inputs that hold ints in this column hold none that a float would round."""
    found = _ranges(_with_ints(stores, name), name, runner)
    return max((max(-least, largest) for _, least, largest in found), default=0) <= 2**53


def _with_ints(stores: Sequence[Store], name: str) -> list[Store]:
    return [store for store in stores if name in store.columns and store.columns[name].type.item == "int"]


def _ranges(stores: Sequence[Store], name: str, runner: Runner) -> Iterator[tuple[str, int, int]]:
    opened = loaded(stores, tables=True, dictionaries=False)
    return runner.map(_range, ((section, name) for store in opened for section in sections(store)))


def _range(section: Section, name: str) -> tuple[str, int, int]:
    """Where a section is from, and the least and the largest of its ints and 0."""
    store, least, largest = section.open(), 0, 0
    for blocks in store.batches_of_blocks():
        values = store.read(blocks, [name])[name].values
        least, largest = min(least, int(values.min(initial=0))), max(largest, int(values.max(initial=0)))
    return _origin(store), least, largest
