"""How a stored column becomes a field of a batch, and how the columns of a mixture become one field."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from shardio.errors import InputError, listing
from shardio.format.chunk import Array, Chunk
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, JSON, STRINGS, ColumnType, join
from shardio.format.vocab import Vocab
from shardio.read import ids
from shardio.read.padding import Field
from shardio.read.store import Store


@dataclass(frozen=True)
class Conversion:
    column: Column
    field: Field
    lookup: Array | None = None  # what each code becomes
    vocab: Vocab | None = None  # for a column with too many distinct strings for a dictionary
    ignore_unseen: bool = False

    @classmethod
    def of(cls, store: Store, column: Column, vocab: Vocab | None, raw: bool, ignore_unseen: bool) -> "Conversion":
        if column.type.is_text and (raw or (column.type == STRINGS and vocab is None)):
            return cls(column, Field(STRINGS, 0, column.optional))
        field = Field(INTS if column.type.is_text else column.type, column.pad, column.optional)
        if vocab is None or raw:
            return cls(column, field)
        lookup = ids.translation(store, column, vocab, ignore_unseen)
        narrow = None if lookup is None else lookup.astype(np.int32)
        return cls(column, field._replace(pad=vocab.pad), narrow, vocab, ignore_unseen)

    @classmethod
    def spelling(cls, store: Store, column: Column, characters: Vocab, width: int) -> "Conversion":
        """From the stored words, so that a word which is unknown to the model still has its letters."""
        field = Field(ColumnType("int", True, width), 0, column.optional)
        return cls(column, field, characters.spell(store.vocab(column.name).words, width))

    def apply(self, store: Store, chunk: Chunk) -> Chunk:
        values = chunk.values
        if chunk.type == CODES and self.field.type == STRINGS:
            values = store.vocab(self.column.name).array[values]
        elif chunk.type == CODES and self.lookup is not None:
            values = self.lookup.take(values, axis=0)
        elif self.lookup is not None:  # int labels with names; -100 and the like have none
            named = (values >= 0) & (values < len(self.lookup))
            values = np.where(named, self.lookup.take(values, mode="clip"), values)
        elif chunk.type == STRINGS and self.vocab is not None:
            values = self.vocab.lookup(values) if self.ignore_unseen else np.array(self.vocab.encode(values), int)
        return replace(chunk, type=self.field.type, values=values, was_int=None)


def joint_vocab(name: str, stores: list[Store]) -> Vocab | None:
    """A column's vocabulary over a mixture, if every member that has values in it has a dictionary."""
    filled = [store for store in stores if store.columns[name].type.item != "none"]
    named = [store for store in filled if store.columns[name].dictionary]
    if not named or len(named) < len(filled):
        if named and named[0].columns[name].type.item == "int":  # the ints stay as they are, so the names must agree
            _require_alike(name, named, [f"the labels {listing(store.vocab(name), 1000)}" for store in named])
        return None
    _require_alike(name, filled, [store.columns[name].kind for store in filled])
    return ids.joint([store.vocab(name) for store in filled])


def joint_field(name: str, stores: list[Store], conversions: list[Conversion]) -> Field:
    fields = [conversion.field for conversion in conversions]
    type = reduce(join, (field.type for field in fields))
    if filled := [(s, c) for s, c in zip(stores, conversions, strict=True) if c.field.type.item != "none"]:
        stores, conversions = (list(each) for each in zip(*filled, strict=True))
    kinds = [conversion.column.type.describe() for conversion in conversions]
    # Codes that no vocabulary translates would pass for the ints of another member.
    coded = [conversion.column.type.is_text and conversion.vocab is None for conversion in conversions]
    if type == JSON or (any(coded) and not all(coded)):
        _require_alike(name, stores, kinds)
    if type == JSON:
        _require_alike(name, stores, [conversion.field.type.describe() for conversion in conversions])
    _require_alike(name, stores, [f"values padded with {conversion.field.pad}" for conversion in conversions])
    return Field(type, conversions[0].field.pad, any(field.optional for field in fields))


def _require_alike(name: str, stores: list[Store], contents: list[str]) -> None:
    for store, content in zip(stores, contents, strict=True):
        if content != contents[0]:
            raise InputError(
                f"column {name!r} cannot be mixed: it holds {contents[0]} in {stores[0].folder.label} "
                f"and {content} in {store.folder.label}. Leave it out of columns"
            )
