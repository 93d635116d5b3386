"""A dataset as training sees it: chosen columns, ids for strings, and a pad value for each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from shardio.errors import UsageError, listing, name_list
from shardio.format.chunk import Array, Chunk, concat, ranges
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, STRINGS
from shardio.format.vocab import Vocab
from shardio.plan.epoch import Epoch, Job, Selection
from shardio.plan.layout import Corpus
from shardio.read import ids
from shardio.read.padding import Field
from shardio.read.rows import Rows
from shardio.read.store import Store, Vocabs

_OBJECT_COST = 8  # about how much larger Python objects are than their msgpack


@dataclass(frozen=True)
class _Source:
    """How a stored column becomes a field."""

    column: Column
    field: Field
    vocab: Vocab | None = None
    translation: Array | None = None


class View:
    def __init__(
        self,
        store: Store,
        columns: str | Iterable[str] | None = None,
        *,
        length_column: str | None = None,
        raw: str | Iterable[str] = (),
        vocab: Mapping[str, Vocab] | None = None,
        unseen_labels: str = "error",
    ) -> None:
        if unseen_labels not in ("error", "ignore"):
            raise UsageError(f"unseen_labels must be 'error' or 'ignore', not {unseen_labels!r}")
        self.store = store
        chosen, raw = store.select(columns), name_list(raw)
        if columns is not None and not chosen:
            raise UsageError("columns is empty: name at least one, or leave it out for all")
        if strangers := [column.name for column in store.select(raw) if column not in chosen]:
            raise UsageError(f"raw names {listing(strangers)}, which columns leaves out")
        self.length_column = store.length_column(chosen, length_column)
        self.given = ids.given_vocabs(store, chosen, vocab, raw)
        self.vocab = Vocabs(store, self.given)
        self._ignore_unseen = unseen_labels == "ignore"
        self._sources = [self._source(column, column.name in raw) for column in chosen]
        self.fields = {source.column.name: source.field for source in self._sources}

    def warn_of_other_ids(self) -> None:
        coded = [s.column.name for s in self._sources if s.column.type == CODES and s.field.type == INTS]
        ids.warn_of_other_ids(self.store, self.vocab, coded, self.given)

    def corpus(self) -> Corpus:
        store, size = self.store, np.zeros_like(self.store.table.examples)
        for name, field in self.fields.items():
            raw = store.table.raw[:, store.frame_number(name)].astype(np.int64)
            size += raw * (_OBJECT_COST if field.type.is_object or store.columns[name].type.is_object else 1)
        lengths = partial(store.lengths, name=self.length_column)
        return Corpus(store.table.examples, lengths, store.histogram(self.length_column).tokens, size)

    def decode(self, epoch: Epoch, job: Job) -> tuple[Rows, Selection]:
        """Find a job's examples, and decode the blocks that they are in."""
        store, main, blocks = self.store, self.length_column, epoch.blocks(job)
        pages = store.pages(blocks, [*self.fields, *([] if main is None else [main])])
        lengths = None if main is None else np.concatenate([page[main] for page in pages])
        selection = epoch.select(job, lengths)
        rows, sizes = selection.rows, store.table.examples[blocks]
        positions = ranges(store.table.starts[blocks], sizes).take(rows)
        if len(rows) < sizes.sum() // 16:  # so few that they may leave whole blocks alone
            block_of = sizes.cumsum().searchsorted(rows, "right")
            touched = np.bincount(block_of, minlength=len(blocks)) > 0
            blocks, pages = blocks[touched], list(compress(pages, touched))
            rows = rows - np.where(touched, 0, sizes).cumsum()[block_of]
        chunks = {
            source.column.name: self._convert(source, concat(store.chunks(blocks, source.column.name, pages)))
            for source in self._sources
        }
        found = Rows.of(chunks, rows, positions, job.filler)
        if lengths is not None and (limit := epoch.layout.options.truncate_at) is not None:
            found.truncate(lengths[selection.rows], limit)
        return found, selection

    def _source(self, column: Column, raw: bool) -> _Source:
        vocab = None if raw else self.given.get(column.name)
        if column.type.is_text and (raw or (column.type == STRINGS and vocab is None)):
            return _Source(column, Field(STRINGS, 0, column.optional))
        field = Field(INTS if column.type.is_text else column.type, column.pad, column.optional)
        if vocab is None:
            return _Source(column, field)
        translation = ids.translation(self.store, column, vocab, self._ignore_unseen)
        return _Source(column, field._replace(pad=vocab.pad), vocab, translation)

    def _convert(self, source: _Source, chunk: Chunk) -> Chunk:
        values = chunk.values
        if chunk.type == CODES and source.field.type == STRINGS:
            values = self.store.vocab(source.column.name).array[values]
        elif source.translation is not None:
            values = source.translation.astype(np.int32).take(values)
        elif chunk.type == STRINGS and source.vocab is not None:  # too many distinct strings for a dictionary
            values = source.vocab.lookup(values) if self._ignore_unseen else np.array(source.vocab.encode(values), int)
        return replace(chunk, type=source.field.type, values=values, was_int=None)
