"""Unifying: settles the columns and dictionaries of a dataset that joins staged parts or other datasets."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice, repeat
from operator import add
from typing import NamedTuple

import numpy as np

from shardio.errors import InputError, listing
from shardio.format.manifest import STAGING, Column, TokenizerRecord, require_same_tokenizer
from shardio.format.schema import (
    CODE,
    CODES,
    INTS,
    JSON,
    LABEL_PAD,
    NO_TAG,
    NULL,
    STRINGS,
    ColumnType,
    is_aligned_name,
    join,
)
from shardio.format.vocab import UNKNOWN, Vocab
from shardio.read.store import Store
from shardio.sources.parts import Place
from shardio.write.executors import RunTasks
from shardio.write.options import LabelOrder, Observer, WriteOptions
from shardio.write.recode import load_ahead
from shardio.write.report import explain_zero_padding
from shardio.write.survey import ExactnessSurvey, LabelSurvey, NegativeSurvey, StringSurvey, survey_columns
from shardio.write.validate import limit_columns

# A column with more distinct strings, or more characters in them, gets no dictionary.
MAX_WORDS = 2_000_000
MAX_WORD_TEXT = 100_000_000


class UnifiedSchema(NamedTuple):
    """The columns of the new dataset, and by name the vocabularies of those that have one."""

    columns: list[Column]
    vocabs: dict[str, Vocab]


class InputTally:
    """The inputs of a write so far, and what each of their columns holds.

    Counting words is the driver's longest job, so inputs can be added one by one, while later ones are still staged.

    Args:
        base: The dataset that the inputs are appended to, if there is one. It is counted first, and keeps its ids.
        string_tags: As in `WriteOptions`. The base holds the ids of these, and is counted as if it held the strings.
    """

    def __init__(self, base: Store | None, string_tags: Container[str]) -> None:
        self._string_tags = string_tags
        self.base = base
        self.inputs: list[Store] = []
        self.columns: dict[str, _ColumnTally] = {}

    @property
    def stores(self) -> list[Store]:
        """The base, if there is one, and then the inputs."""
        return [self.base, *self.inputs] if self.base else self.inputs

    def add(self, inputs: Sequence[Store]) -> None:
        """Count the next inputs. The base waits for the first call, so that workers are forked without its words."""
        stores = [self.base, *inputs] if self.base and not self.inputs else inputs
        self.inputs += inputs
        for store in load_ahead(stores, tables=False, dictionaries=True):
            for name, column in store.columns.items():
                if name not in self.columns:
                    limit_columns(len(self.columns) + 1, name, "the input")
                    self.columns[name] = _ColumnTally(name)
                if name in self._string_tags and not _is_staged(store):
                    if column.type != INTS or not column.dictionary:
                        raise InputError(f"the input has tags for {name!r}, which has no tags in {_origin(store)}")
                    column = replace(column, type=CODES)
                self.columns[name].add(store, column)


def unify_schemas(counted: InputTally, options: WriteOptions, observer: Observer, run: RunTasks) -> UnifiedSchema:
    """Join the columns and dictionaries of all inputs."""
    base, stores, tallies = counted.base, counted.stores, counted.columns
    options = options.for_columns(tallies)
    for name, tally in tallies.items():
        tally.is_labels |= name in options.labels or options.implies_labels(name)
    if unknown := [name for name in options.labels if name not in tallies]:
        fields = listing(tallies, 40)
        cause = ", and --fields leaves out all others" if options.has_chosen_fields else ""
        raise InputError(f"there is no field {listing(unknown)} to take as labels; the fields are {fields}{cause}")
    _demote_inexact_floats(stores, tallies, run)
    _find_classes(stores, tallies, options, run)
    with_ignored_labels = _find_ignored_labels(stores, tallies, run)

    examples = sum(store.manifest.examples for store in stores)
    schema = UnifiedSchema([], {})
    for name, tally in tallies.items():
        _review_type(tally, observer)
        column = Column.of(name, tally.type, labels=tally.is_labels, optional=tally.present < examples)
        if column.kind == "numbers":
            column = replace(column, pad=_choose_pad(tally, options, name in with_ignored_labels))
            is_new = not (base and name in base.columns)
            if is_new and name.endswith("_labels") and column.type == INTS and column.pad == 0:
                observer.note(f"field {explain_zero_padding([name])}")
        if name in options.inherited and name not in options.labels:
            tally.inherit(*options.inherited[name])
        if name in options.string_tags:
            tally.counts.pop(NO_TAG, None)
            tally.shared_order = None
        kept = base.vocab(name) if base and name in base.columns and base.columns[name].dictionary else None
        if (vocab := _build_vocab(column, tally, kept, options)) is not None:
            schema.vocabs[name] = vocab
            column = replace(column, ordered=bool(tally.set_orders) or options.labels.get(name) is not None)
            if name in options.renumbered and kept is None and not column.ordered:
                _review_new_ids(name, options.renumbered[name], vocab, observer)
        schema.columns.append(column)
    _count_int_labels(stores, schema, run)
    columns = [replace(c, type=INTS, ordered=True) if c.name in options.string_tags else c for c in schema.columns]
    return schema._replace(columns=columns)


def unify_tokenizers(counted: InputTally, options: WriteOptions, observer: Observer) -> TokenizerRecord | None:
    """The tokenizer that the new dataset records. An input that records none is taken to have it, with a warning."""
    stores = counted.stores
    records = {_origin(store): options.tokenizer if _is_staged(store) else store.manifest.tokenizer for store in stores}
    tokenizer = require_same_tokenizer(records.items())
    tokenized = [_origin(store) for store in stores if records[_origin(store)] and _has_input_ids(store)]
    for store in stores:
        other = next((origin for origin in tokenized if origin != _origin(store)), None)
        if other and store.manifest.examples and not _has_input_ids(store):
            raise InputError(
                f"{_origin(store)} has examples without 'input_ids', so it cannot be joined with {other}, which holds "
                f"the ids of the tokenizer {tokenizer}: write them with --tokenizer too"
            )
    for origin in dict.fromkeys(_origin(store) for store in stores if _int_columns(store)):
        if tokenizer is not None and records[origin] is None:
            observer.risk(f"{origin} records no tokenizer, so nothing shows that its ids are those of {tokenizer}")
    return tokenizer or options.tokenizer


def _has_input_ids(store: Store) -> bool:
    column = store.columns.get("input_ids")
    return column is not None and column.type.is_list and not column.optional


def explain_mixed_types(kinds: Sequence[str]) -> str:
    """The notice for a column that holds all these kinds of value."""
    return f"mixes {' with '.join(dict.fromkeys(kinds))}, so it is stored as other JSON and will not be a tensor"


@dataclass
class _ColumnTally:
    """What the inputs so far hold in one column. `types`, `pads` and `set_orders` map each to its first input.

    Attributes:
        present: The number of examples in the inputs where the field is never missing.
        counts: How often each string occurs.
        characters: The total length of those strings.
        set_orders: The orders of labels that users have set.
        shared_order: The order of labels on which all inputs agree, or None if they do not.
    """

    name: str
    is_labels: bool = False
    type: ColumnType = NULL
    types: dict[ColumnType, str] = field(default_factory=dict)
    pads: dict[int, str] = field(default_factory=dict)
    present: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    characters: int = 0
    set_orders: dict[LabelOrder, str] = field(default_factory=dict)
    shared_order: LabelOrder | None = ()

    def add(self, store: Store, column: Column) -> None:
        self.type = join(self.type, column.type)
        self.types.setdefault(column.type, _origin(store))
        self.present += 0 if column.optional else store.manifest.examples
        self.is_labels |= column.kind == "labels" and not _is_staged(store)
        if column.kind == "numbers" and (column.pad or column.type.item != "none") and not _is_staged(store):
            self.pads.setdefault(column.pad, _origin(store))
        if column.ordered:
            self.set_orders.setdefault(store.vocab(self.name).words, _origin(store))
        if column.type == CODE or (column.type == CODES and self.type == CODES):
            vocab = store.vocab(self.name)
            self.count(vocab.words[vocab.first :], vocab.counts[vocab.first :], are_labels=vocab.kind == "labels")
        if self.type == CODES and self.is_too_large():
            self.type = STRINGS
        if self.type != CODES and CODE not in self.types:
            self.counts.clear()

    def is_too_large(self) -> bool:
        """Whether the strings are too many for a dictionary."""
        return len(self.counts) > MAX_WORDS or self.characters > MAX_WORD_TEXT

    def inherit(self, source: Column, order: LabelOrder | None) -> None:
        """Begin with the labels of another dataset's column, unless ints have replaced strings or the reverse."""
        if order is not None and self.type.item == source.type.item and not self.type.width:
            self.shared_order = order
            if source.ordered:
                self.set_orders.setdefault(order, "the source")

    def count(self, words: tuple[str, ...], occurrences: Iterable[int], *, are_labels: bool) -> None:
        """Add one input's counts. This runs over every word of every part, so its loops are left to built-ins."""
        counts = self.counts
        known = len(counts)
        totals = map(add, map(counts.get, words, repeat(0)), occurrences)
        counts.update(zip(words, totals, strict=True))
        new_words = islice(reversed(counts), len(counts) - known)
        self.characters += sum(map(len, new_words))
        if counts.get(UNKNOWN) == 0:  # Every vocabulary of words lists it, and it must not turn into a label.
            del counts[UNKNOWN]
        if self.shared_order is not None:
            self.shared_order = _longer_order(self.shared_order, words) if are_labels else None


def _is_staged(store: Store) -> bool:
    return STAGING in store.folder.path


def _origin(store: Store) -> str:
    """An input's name in messages. To the user, all staged parts are one input."""
    return "the input" if _is_staged(store) else store.folder.label


def _choose_pad(tally: _ColumnTally, options: WriteOptions, has_ignored_labels: bool) -> int:
    """The padding of a column of numbers. The inputs must agree, which the ids of two tokenizers may not."""
    pads = {options.pads[tally.name]: "the input", **tally.pads} if tally.name in options.pads else tally.pads
    if has_ignored_labels and tally.name not in options.pads:
        return LABEL_PAD
    if set(pads) == {0, LABEL_PAD}:  # Some inputs happen to have no label that is ignored.
        return LABEL_PAD
    if len(pads) > 1:
        held = ", but ".join(f"{pad} in {origin}" for pad, origin in pads.items())
        raise InputError(f"field {tally.name!r} is padded with {held}")
    return next(iter(pads), 0)


def _review_type(tally: _ColumnTally, observer: Observer) -> None:
    """Refuse a change of type that would spoil training, and report one that only costs speed or a vocabulary."""
    if tally.type == JSON and set(tally.types) - {JSON, NULL}:
        types = {type: origin for type, origin in tally.types.items() if type.item != "none"}
        if len(types) < 2:  # Then empty lists are part of the disagreement.
            types = {type: origin for type, origin in tally.types.items() if type != NULL}
        # Within one input, validation has already compared the token and tag fields of all records.
        if tally.set_orders or CODE in types or (is_aligned_name(tally.name) and len(set(types.values())) > 1):
            held = ", but ".join(f"{type.describe()} in {origin}" for type, origin in types.items())
            raise InputError(f"field {tally.name!r} holds {held}")
        observer.demoted(tally.name, explain_mixed_types([type.describe() for type in types]))
    elif tally.type == CODE and JSON in tally.types and tally.counts.get(""):  # Such as the empty cells of a table.
        observer.note(
            f"field {tally.name!r} is an empty string in {tally.counts['']:,} examples, and that is a class like the "
            "others; if they have no label, make it null or leave them out"
        )
    elif tally.type == STRINGS and CODES in tally.types:
        observer.demoted(tally.name, f"has over {_limits()}, so it is stored as plain strings and has no vocabulary")


def _review_new_ids(name: str, source_order: LabelOrder, vocab: Vocab, observer: Observer) -> None:
    """Report labels that were numbered anew, if that gave any of them another id than it has in the source."""
    if vocab.words != source_order[: len(vocab)]:
        observer.note(
            f"the labels of {name!r} get other ids than in the source: they are {listing(vocab.words)}, and were "
            f"{listing(source_order)}. To keep the ids, give the order of the reader's vocab in "
            f"labels={{{name!r}: [...]}}"
        )


def _limits() -> str:
    return f"{MAX_WORDS:,} distinct strings or {MAX_WORD_TEXT:,} characters in them"


def _find_classes(
    stores: Sequence[Store], tallies: Mapping[str, _ColumnTally], options: WriteOptions, run: RunTasks
) -> None:
    """Give the type CODE to columns of one string for each example that are to be labels, and count their strings.

    The user must have asked for that, in this write or for one of its inputs. A name such as "label" is not enough.
    """
    plain = {
        name: tally for name, tally in tallies.items() if tally.type == JSON and set(tally.types) <= {JSON, CODE, NULL}
    }
    required = {
        name for name, tally in plain.items() if name in options.labels or CODE in tally.types or tally.set_orders
    }
    inherited = {name for name, (source, _) in options.inherited.items() if name in plain and source.type == CODE}
    classes = required | inherited
    wanted = [
        [name for name, column in store.columns.items() if name in classes and column.type == JSON] for store in stores
    ]
    for number, name, found in survey_columns(stores, wanted, StringSurvey, run):
        tally = tallies[name]
        tally.count(tuple(found.counts), found.counts.values(), are_labels=False)
        if found.other is None and not tally.is_too_large():
            continue
        if name not in required:  # A function has put something else in the place of its source's classes.
            classes.discard(name)
        elif found.other is None:
            raise InputError(f"field {name!r} has over {_limits()}, which is too many for labels")
        else:
            position, value = found.other
            raise InputError(
                f"{_place(stores, number, position)}: field {name!r} holds {value!r:.60}, and labels are either "
                "all ints, all strings, all lists of ints or all lists of strings"
            )
    for name in classes:
        tallies[name].type = CODE


def _place(stores: Sequence[Store], number: int, position: int) -> Place:
    """Where an example of one store is for the user, who sees all staged parts as one input."""
    if _is_staged(stores[number]):
        position += sum(store.manifest.examples for store in stores[:number] if _is_staged(store))
    return Place(_origin(stores[number]), position, "example")


def _build_vocab(column: Column, tally: _ColumnTally, kept: Vocab | None, options: WriteOptions) -> Vocab | None:
    """A column's vocabulary, if it has one. It begins with `kept`, the one of the dataset that is appended to."""
    name, given = column.name, options.labels.get(column.name)
    if column.kind != "labels" and (name in options.labels or tally.set_orders):
        raise InputError(f"field {name!r} holds {column.type.describe()}; labels are ints or strings, or lists of them")
    if column.kind == "other":
        return None
    order, has_codes = given, column.type.item == "code"
    if order is None and not (kept is not None and has_codes):  # Appended strings take the existing ids.
        order = _agreed_order(tally)
    if kept is not None and (kept.kind != column.kind or (order is not None and order[: len(kept)] != kept.words)):
        raise InputError(f"these labels would change the ids that {name!r} already has: {listing(kept.words)}")
    if not has_codes:
        return None if order is None else Vocab(order, kind="labels")

    if order is None:
        order = (tally.shared_order or ()) if kept is None else kept.words[kept.first :]
    counts = tally.counts
    # The new strings follow by falling count. Ties go by spelling, so the order of the rows does not matter.
    new = sorted(filter(counts.__getitem__, filterfalse(set(order).__contains__, counts)))
    if given is not None and new:
        raise InputError(f"field {name!r} has labels that are not in the given order: {listing(new)}")
    new.sort(key=counts.__getitem__, reverse=True)
    words = [*order, *new]
    totals = np.fromiter(map(counts.get, words, repeat(0)), np.int64, len(words))
    counts.clear()  # The vocabulary is about to take as much memory again.
    return Vocab(words, kind="labels" if column.kind == "labels" else "words", counts=totals)


def _agreed_order(tally: _ColumnTally) -> LabelOrder | None:
    """The order of labels that the inputs set, if any does. One order may extend another."""
    if not tally.set_orders:
        return None
    order: LabelOrder = ()
    for other, origin in tally.set_orders.items():
        longer = _longer_order(order, other)
        if longer is None:
            advice = f": choose an order with --labels {tally.name}=A,B,..." if tally.type.item == "code" else ""
            raise InputError(
                f"the labels of {tally.name!r} are {listing(order)} in {tally.set_orders[order]}, "
                f"but {listing(other)} in {origin}{advice}"
            )
        order = longer
    return order


def _longer_order(first: LabelOrder, second: LabelOrder) -> LabelOrder | None:
    """The order that begins with the other, or None if neither does."""
    short, long = sorted((first, second), key=len)
    return long if long[: len(short)] == short else None


def _demote_inexact_floats(stores: Sequence[Store], tallies: Mapping[str, _ColumnTally], run: RunTasks) -> None:
    """Make a column JSON if it mixes floats with ints that a float would round."""
    wanted = [[name for name in _int_columns(store) if tallies[name].type.item == "float"] for store in stores]
    for _, name, found in survey_columns(stores, wanted, ExactnessSurvey, run):
        if not found.fits_float:
            tallies[name].type = JSON


def _find_ignored_labels(stores: Sequence[Store], tallies: Mapping[str, _ColumnTally], run: RunTasks) -> set[str]:
    """The lists of ints in which -100 marks what a loss ignores, whatever their names. They are padded with it.

    A column with other negative ints holds measurements, among which -100 is a value like any other. A column is read
    only if some input suggests that it holds -100, and none has a padding of its own for it.
    """
    undecided = {
        name
        for name, tally in tallies.items()
        if tally.type.item == "int" and tally.type.is_list and not tally.is_labels and not any(tally.pads)
    }
    columns = [[name for name in _int_columns(store) if name in undecided] for store in stores]
    suspects = {name for store, names in zip(stores, columns, strict=True) for name in _with_label_pad(store, names)}
    wanted = [[name for name in names if name in suspects] for names in columns]
    surveys = [(name, found) for _, name, found in survey_columns(stores, wanted, NegativeSurvey, run)]
    measurements = {name for name, found in surveys if found.has_others}
    return {name for name, found in surveys if found.has_label_pad} - measurements


def _with_label_pad(store: Store, names: list[str]) -> list[str]:
    """Those columns of which it is quick to see that they hold -100.

    A staged part says so. A dataset of an earlier release does not, so its first block has to stand for all.
    """
    if _is_staged(store):
        return [name for name in names if store.columns[name].pad == LABEL_PAD]
    if not (names and store.manifest.examples):
        return []
    first_block = store.unloaded().read(np.array([0]), names)
    return [name for name, chunk in first_block.items() if chunk.values.min(initial=0) == LABEL_PAD]


def _count_int_labels(stores: Sequence[Store], schema: UnifiedSchema, run: RunTasks) -> None:
    """Give counts to the names of int labels. Each must have a name, except for negative ones, which mean no label."""
    vocabs = schema.vocabs
    totals = {c.name: Counter[int]() for c in schema.columns if c.type.item == "int" and c.name in vocabs}
    wanted: list[list[str]] = [[] for _ in stores]
    for store, names in zip(stores, wanted, strict=True):
        for name in filter(totals.__contains__, _int_columns(store)):
            # An input whose own names are among these has been checked before, and counted unless it is old.
            is_checked = 0 < store.columns[name].vocab_size <= len(vocabs[name])
            if is_checked and any(counts := store.stored_vocab(name).counts):
                totals[name].update(dict(enumerate(counts)))
            else:
                names.append(name)
    for number, name, found in survey_columns(stores, wanted, LabelSurvey, run):
        if (largest := max(found.counts, default=0)) >= max(len(vocabs[name]), 1):
            raise InputError(
                f"field {name!r} holds the label {largest} in {_origin(stores[number])}, but has only "
                f"{len(vocabs[name])} names ({listing(vocabs[name].words)}): name them all with --labels {name}=A,B,..."
            )
        totals[name].update(found.counts)
    for name, total in totals.items():
        words = vocabs[name].words
        vocabs[name] = Vocab(words, kind="labels", counts=[total[label] for label in range(len(words))])


def _int_columns(store: Store) -> list[str]:
    return [name for name, column in store.columns.items() if column.type.item == "int"]
