"""Decides what training gets from the stored columns: which are read, with which ids, and with which pad values."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from shardio.errors import InputError, ShardWarning, UsageError, listing, name_list, whole_number
from shardio.format.chunk import Array, Chunk
from shardio.format.manifest import Column, require_same_tokenizer
from shardio.format.schema import CODE, CODES, INTS, JSON, LABEL_PAD, STRINGS, ColumnType, join
from shardio.format.vocab import Vocab
from shardio.plan.layout import LengthIndex
from shardio.read import ids
from shardio.read.probing import find_aligned_columns, has_ignored_items, may_be_labels
from shardio.read.source import DataSource
from shardio.read.store import Store, Vocabs

UnseenLabels = Literal["error", "ignore"]

_CHARS = "chars"
_OBJECT_COST = 8  # Python objects take about this many times the bytes of their msgpack.
_DTYPES = {"float": np.float32, "bool": np.bool_, "int32": np.int32}  # No stored column has the last of these.
_CLASS_ID = ColumnType("int")


class Field(NamedTuple):
    """A column as it is delivered: its type, its pad value, and whether some examples lack it."""

    type: ColumnType
    pad: float = 0
    optional: bool = False

    @property
    def is_tensor(self) -> bool:
        """Whether a batch holds it as a tensor. A missing list counts as empty, but a missing number has no value."""
        return not self.type.is_object and (self.type.is_list or not (self.optional or self.type.item == "none"))

    @property
    def holds_labels(self) -> bool:
        """Whether it holds ints of which a loss ignores -100."""
        return self.pad == LABEL_PAD and self.type.item == "int"

    @property
    def dtype(self) -> Any:
        """The numpy type of that tensor."""
        return _DTYPES.get(self.type.item, np.int64)


@dataclass(frozen=True)
class Conversion:
    """Turns one stored column of one dataset into a field."""

    column: Column
    field: Field
    lookup: Array | None = None  # What each stored code becomes, if the codes are translated.
    # The vocabulary in use. A column without a dictionary has its strings looked up in it one by one.
    vocab: Vocab | None = None
    ignore_unseen: bool = False

    @classmethod
    def of(cls, store: Store, column: Column, vocab: Vocab | None, raw: bool, ignore_unseen: bool) -> "Conversion":
        """Return the conversion to the ids of `vocab`, else to the stored codes. With `raw`, strings stay strings."""
        if column.type == CODE and raw:
            return cls(column, Field(JSON, 0, column.optional))
        if column.type.is_text and (raw or (column.type == STRINGS and vocab is None)):
            return cls(column, Field(STRINGS, 0, column.optional))
        field = Field(INTS if column.type.is_text else column.type, column.pad, column.optional)
        if vocab is None or raw:
            return cls(column, Field(_CLASS_ID, LABEL_PAD) if column.type == CODE else field)
        is_class_name = not column.type.is_list and column.type.item != "int"
        field = Field(_CLASS_ID, vocab.pad) if is_class_name else field._replace(pad=vocab.pad)
        return cls(column, field, ids.code_to_id(store, column, vocab, ignore_unseen), vocab, ignore_unseen)

    def apply(self, store: Store, chunk: Chunk) -> Chunk:
        """Convert a decoded chunk of the stored column."""
        values = chunk.values
        if self.field.type == _CLASS_ID and chunk.type != _CLASS_ID:
            return Chunk(_CLASS_ID, self._class_ids(store, chunk))
        if chunk.type.item == "code" and self.field.type.is_object:
            values = store.vocab(self.column.name).array[values]
        elif chunk.type == CODES and self.lookup is not None:
            values = self.lookup.take(values, axis=0)
        elif self.lookup is not None:  # These are int labels with names. Values such as -100 have none, and stay.
            has_name = (values >= 0) & (values < len(self.lookup))
            values = np.where(has_name, self.lookup.take(values, mode="clip"), values)
        elif chunk.type == STRINGS and self.vocab is not None:
            values = self.vocab.lookup(values) if self.ignore_unseen else np.array(self.vocab.encode(values), int)
        return replace(chunk, type=self.field.type, values=values, was_int=None)

    def _class_ids(self, store: Store, chunk: Chunk) -> Array:
        """Return the id of each example's class. One that has none gets the pad value, so that a loss skips it."""
        if chunk.type == CODE:
            class_ids = chunk.values.astype(np.int32) if self.lookup is None else self.lookup.take(chunk.values)
        else:
            assert self.vocab is not None
            class_ids = ids.class_ids(store, self.column.name, chunk, self.vocab, self.ignore_unseen)
        return class_ids if chunk.missing is None else np.where(chunk.missing, int(self.field.pad), class_ids)


class ColumnSet:
    """The columns that a `ShardDataset` delivers. The arguments after the source are that class's.

    Attributes:
        fields: The delivered columns by name, in order.
        conversions: For each field, its conversion in each dataset. Only texts among chats lack one, for `labels`.
        stored_names: For each dataset, the stored columns that must be decoded.
        uses_tokens_as_labels: Whether the data has chats, among which any plain texts take their tokens as labels.
        length_columns: The list columns whose longest decides an example's bucket and its share of a token budget.
        length_column: The first of those, which a batch's lengths and mask follow, or None if there is none.
        tokenizer: The tokenizer that made the data, if that is recorded.
        vocab: The vocabularies in use.
    """

    def __init__(
        self,
        source: DataSource,
        columns: str | Iterable[str] | None = None,
        *,
        length_column: str | Iterable[str] | None = None,
        raw: str | Iterable[str] = (),
        vocab: Mapping[str, Vocab] | None = None,
        unseen_labels: UnseenLabels = "error",
        chars: int | None = None,
    ) -> None:
        if unseen_labels not in get_args(UnseenLabels):
            raise UsageError(f"unseen_labels must be 'error' or 'ignore', not {unseen_labels!r}")
        self.source = source
        stores, raw = source.used_stores, name_list(raw)
        self.tokenizer = require_same_tokenizer((store.folder.label, store.manifest.tokenizer) for store in stores)
        has_chats = bool(self.tokenizer and self.tokenizer.chat_template)
        names = _choose_names(source, columns, raw, has_chats)
        self.uses_tokens_as_labels = has_chats and {"input_ids", "labels"} <= set(names)
        names_in = {store: [name for name in names if name in store.columns] for store in stores}
        self.length_columns = find_length_columns(stores[0], names_in[stores[0]], length_column)
        self.length_column = self.length_columns[0] if self.length_columns else None
        for store in stores[1:]:
            for name in self.length_columns:
                store.length_column(named=name)  # This raises unless the member has such a list.

        # A vocabulary of characters belongs to no stored column, so it is set aside.
        vocab, characters = ids.check_vocabs(vocab), None
        if _CHARS in vocab and _CHARS not in stores[0].columns:
            characters = vocab[_CHARS]
            vocab = {name: vocab[name] for name in vocab if name != _CHARS}
        self._given: dict[str, Vocab] = {}
        for store in stores:
            self._given |= ids.given_vocabs(store, store.select(names_in[store]), vocab, raw)

        targets = self._given
        self.vocab: Mapping[str, Vocab] = Vocabs(stores[0], self._given)
        if source.has_several_datasets:
            joint = {name: _joint_vocab(name, stores) for name in names if name not in self._given and name not in raw}
            self.vocab = targets = {name: found for name, found in joint.items() if found is not None} | self._given

        ignore_unseen = unseen_labels == "ignore"
        self.conversions: dict[str, dict[Store, Conversion]] = {}
        for name in names:
            conversions = {
                store: Conversion.of(store, store.columns[name], targets.get(name), name in raw, ignore_unseen)
                for store in stores
                if name in store.columns
            }
            self.conversions[name] = _with_ignored_padding(conversions)
        if chars is not None:
            self._add_chars(whole_number("chars", chars), characters)
        self.fields = {
            name: _joint_field(name, list(each), list(each.values())) for name, each in self.conversions.items()
        }
        self.stored_names = {
            store: list(dict.fromkeys(each[store].column.name for each in self.conversions.values() if store in each))
            for store in stores
        }

    @cached_property
    def aligned_fields(self) -> frozenset[str]:
        """The fields that are length columns, or have an item for each token of one. They are truncated together."""
        stored_name = {name: next(iter(each.values())).column.name for name, each in self.conversions.items()}
        others = {stored_name[name] for name, field in self.fields.items() if field.type.is_list}
        others -= set(self.length_columns)
        aligned = {*self.length_columns, *find_aligned_columns(self.source.used_stores, others, self.length_columns)}
        return frozenset(name for name in self.fields if stored_name[name] in aligned)

    def length_index(self) -> LengthIndex:
        """Describe the data to the planner, with the bytes that these columns take once they are decoded."""
        block_bytes = []
        for store in self.source.stores:
            total = np.zeros_like(store.table.examples)
            for conversion in (each[store] for each in self.conversions.values() if store in each):
                column, field = conversion.column, conversion.field
                growth = 1
                if field.type.is_object or column.type.is_object:
                    growth = _OBJECT_COST
                elif column.type == CODES and field.type.width:  # Each word becomes a vector of characters.
                    growth = field.type.width
                total += store.table.raw[:, store.frame_number(column.name)].astype(np.int64) * growth
            block_bytes.append(total)
        return self.source.length_index(self.length_columns, block_bytes)

    def changed_vocabs(self) -> dict[str, Vocab]:
        """Return the vocabularies that the user gave, except those that the data has anyway."""
        if self.source.has_several_datasets:
            return self._given
        return ids.changed_vocabs(self.source.used_stores[0], self._given)

    def warn_of_other_ids(self) -> None:
        """Warn if these ids disagree with those of a dataset that was opened earlier, or within the mixture."""
        source = self.source
        coded = [name for name, field in self.fields.items() if name in self.vocab and field.type.item == "int"]
        mixture_label = source.label if source.has_several_datasets else ""
        ids.warn_of_other_ids(source.used_stores[0], self.vocab, coded, self._given, mixture_label)
        if source.has_several_datasets:
            ids.warn_of_other_numbering(source.used_stores, self.fields)

    def _add_chars(self, width: int, characters: Vocab | None) -> None:
        """Add the column of character ids. It spells the stored words, so an unknown word still has its letters."""
        stores, words = self.source.used_stores, self.length_column
        if _CHARS in self.conversions:
            raise UsageError(f"chars adds a column named {_CHARS!r}, so leave the stored one out of columns")
        if words is None or any(store.columns[words].type != CODES for store in stores):
            raise UsageError(
                f"chars spells the column that lengths follow, and {words!r} of {self.source.label} has no "
                "dictionary of words: name one with length_column"
            )
        if characters is None:
            characters = ids.character_vocab(ids.join_vocabs([store.vocab(words) for store in stores]))
        else:
            self._given = {**self._given, _CHARS: characters}
        self.vocab = {**self.vocab, _CHARS: characters}
        self.conversions[_CHARS] = {}
        for store in stores:
            column = store.columns[words]
            field = Field(ColumnType("int", True, width), 0, column.optional)
            spellings = characters.spell(store.vocab(words).words, width)
            self.conversions[_CHARS][store] = Conversion(column, field, spellings)


def find_length_columns(
    store: Store, columns: str | Iterable[str] | None, named: str | Iterable[str] | None
) -> tuple[str, ...]:
    """Return the list columns that the user named, or else the one that holds the tokens, if there is one."""
    if named is None:
        found = store.length_column(store.select(columns))
        return () if found is None else (found,)
    names = [column.name for column in store.select(named)]
    if not names:
        raise UsageError("length_column is empty: name at least one, or leave it out for the tokens")
    for name in names:
        store.length_column(named=name)  # This raises unless it is a list.
    return tuple(names)


def _with_ignored_padding(conversions: dict[Store, Conversion]) -> dict[Store, Conversion]:
    """Pad a column of plain ints with -100 in all datasets, if it marks ignored items so in any of them."""
    if not any(has_ignored_items(store, conversion.column) for store, conversion in conversions.items()):
        return conversions
    return {
        store: replace(conversion, field=conversion.field._replace(pad=LABEL_PAD))
        if may_be_labels(conversion.column)
        else conversion
        for store, conversion in conversions.items()
    }


def _choose_names(
    source: DataSource, columns: str | Iterable[str] | None, raw: list[str], has_chats: bool
) -> list[str]:
    """Return the columns that were asked for, or else those that all members have. Texts need no labels among chats."""
    stores = source.used_stores
    optional = ["labels"] if has_chats and any("labels" in store.columns for store in stores) else []
    if columns is not None:
        names = name_list(columns)
        if not names:
            raise UsageError("columns is empty: name at least one, or leave it out for all")
    else:
        names = [name for name in stores[0].columns if all(name in store.columns for store in stores)]
        names += [name for name in optional if name not in names and "input_ids" in names]
        if not names and any(store.columns for store in stores):
            raise UsageError(f"{source.label} has no column in all members: rename them with write --rename")
        labels = {column.name for store in stores for column in store.columns.values() if column.kind == "labels"}
        if lost := sorted(labels.difference(names)):
            warnings.warn(
                f"{source.label} comes without the labels {listing(lost)}, which some of its members lack. "
                "If that is meant, name the columns to read",
                ShardWarning,
                stacklevel=4,
            )
    required = [name for name in names if name not in optional or "input_ids" not in names]
    for store in stores:
        store.select(name for name in names if name in required or name in store.columns)  # This raises for bad names.
        if unread := [column.name for column in store.select(raw) if column.name not in names]:
            raise UsageError(f"raw names {listing(unread)}, which columns leaves out")
    return names


def _joint_vocab(name: str, stores: list[Store]) -> Vocab | None:
    """Return a column's vocabulary over a mixture, if every member that has values in it has a dictionary."""
    filled = [store for store in stores if name in store.columns and store.columns[name].type.item != "none"]
    named = [store for store in filled if store.columns[name].dictionary]
    if not named or len(named) < len(filled):
        if named and named[0].columns[name].type.item == "int":  # The ints stay as they are, so the names must agree.
            _require_alike(name, named, [f"the labels {listing(store.vocab(name), 1000)}" for store in named])
        return None
    _require_alike(name, filled, [store.columns[name].kind for store in filled])
    return ids.join_vocabs([store.vocab(name) for store in filled])


def _joint_field(name: str, stores: list[Store], conversions: list[Conversion]) -> Field:
    """Return the one field that a column becomes in all members of a mixture, or refuse to mix them."""
    joint_type = reduce(join, (conversion.field.type for conversion in conversions))
    optional = any(conversion.field.optional for conversion in conversions)
    # A member that has only nulls or empty lists in the column goes with any other.
    if filled := [member for member, conversion in enumerate(conversions) if conversion.field.type.item != "none"]:
        stores = [stores[member] for member in filled]
        conversions = [conversions[member] for member in filled]
    # Codes that no vocabulary translates would pass for the ints of another member.
    keeps_codes = [
        conversion.column.type.item in ("code", "str") and conversion.vocab is None for conversion in conversions
    ]
    if any(keeps_codes) and {conversion.field.type for conversion in conversions} == {_CLASS_ID, JSON}:
        raise InputError(
            f"column {name!r} cannot be mixed, since only some datasets were written with --labels {name}: "
            f"give vocab={{{name!r}: ...}}, or leave it out of columns"
        )
    if joint_type == JSON or (any(keeps_codes) and not all(keeps_codes)):
        _require_alike(name, stores, [conversion.column.type.describe() for conversion in conversions])
    if joint_type == JSON:
        _require_alike(name, stores, [conversion.field.type.describe() for conversion in conversions])
    _require_alike(name, stores, [f"values padded with {conversion.field.pad}" for conversion in conversions])
    return Field(joint_type, conversions[0].field.pad, optional)


def _require_alike(name: str, stores: list[Store], descriptions: list[str]) -> None:
    for store, description in zip(stores, descriptions, strict=True):
        if description != descriptions[0]:
            raise InputError(
                f"column {name!r} cannot be mixed: it holds {descriptions[0]} in {stores[0].folder.label} "
                f"and {description} in {store.folder.label}. Leave it out of columns"
            )
