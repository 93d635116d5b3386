"""The decode stage: from a window's stored blocks to flat arrays, and the rows of them that are to be delivered."""

from collections.abc import Callable, Container, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from shardio.format.chunk import Array, Chunk, bounds_of, concat, gather, objects
from shardio.format.schema import JSON
from shardio.kernels import ranges
from shardio.plan.options import PlanOptions
from shardio.plan.pieces import cut_into_pieces
from shardio.read.columns import ColumnSet
from shardio.read.source import StoredBlocks


@dataclass(slots=True)
class Spans:
    """Where each row's items are in a list column's values. If `starts` is None, the rows lie end to end."""

    starts: Array | None
    lengths: Array

    def resolve_starts(self) -> Array:
        """Return the starts, even if they are implied."""
        return bounds_of(self.lengths)[:-1] if self.starts is None else self.starts


class Origins(NamedTuple):
    """Where each row comes from."""

    ids: Array  # The stored position.
    sources: Array  # The member of the mixture.
    # Which of the epoch's copies of that example the row is. Only a mixture has several. For a piece of a split
    # example, the piece's number is in the bits from 32 up, so that each piece gets random numbers of its own.
    copies: Array
    is_filler: Array  # Whether the row is a repeat that only keeps the ranks in step.

    def select(self, rows: Array | slice) -> "Origins":
        """Return the origins of some rows."""
        return Origins(self.ids[rows], self.sources[rows], self.copies[rows], self.is_filler[rows])


@dataclass(slots=True)
class Rows:
    """Examples in their order of delivery. Their values stay in the chunks until they are padded."""

    chunks: Mapping[str, Chunk]  # The decoded columns.
    positions: Array  # The row of the chunks that each example is.
    # For each list column, where the examples' items are. Columns with equal lengths share one object, and so they
    # share the work of padding.
    spans: dict[str, Spans]
    origins: Origins  # Where the examples come from.
    has_repeats: bool = False  # Whether some row of the chunks may be delivered more than once.

    def select(self, rows: Array | slice) -> "Rows":
        """Return some of the examples. No values are copied."""
        by_name = self._change_spans(lambda spans: Spans(spans.resolve_starts()[rows], spans.lengths[rows]))
        return Rows(self.chunks, self.positions[rows], by_name, self.origins.select(rows), self.has_repeats)

    def compact(self) -> "Rows":
        """Return a copy whose chunks hold just these examples, in their order of delivery."""
        chunks = {name: self.column(name) for name in self.chunks}
        by_name = self._change_spans(lambda spans: Spans(bounds_of(spans.lengths)[:-1], spans.lengths))
        return Rows(chunks, np.arange(len(self.positions)), by_name, self.origins)

    def column(self, name: str) -> Chunk:
        """Return a copy of one column that holds just these examples."""
        chunk = self.chunks[name]
        if name in self.spans:
            spans = self.spans[name]
            values = gather(chunk.values, spans.resolve_starts(), spans.lengths)
            missing = None if chunk.missing is None else chunk.missing[self.positions]
            return Chunk(chunk.type, values, spans.lengths, missing)
        chunk = chunk.take(self.positions)
        if self.has_repeats and chunk.type == JSON:  # A change to one copy of an example must not reach another.
            chunk.values = objects([deepcopy(value) for value in chunk.values])
        return chunk

    def _change_spans(self, change: Callable[[Spans], Spans]) -> dict[str, Spans]:
        """Return new spans for each list column. Columns that share their spans go on sharing them."""
        distinct = {id(spans): spans for spans in self.spans.values()}
        changed = {key: change(spans) for key, spans in distinct.items()}
        return {name: changed[id(spans)] for name, spans in self.spans.items()}


class WindowIndex(NamedTuple):
    """What the index tells of a window's blocks."""

    stored: list[StoredBlocks]  # The stored blocks, member by member.
    pages: list[dict[str, Array]]  # For each member, the lengths of those blocks' examples, by column.
    lengths: Array  # The length of each example in the planner's blocks.
    rows: Array | None  # The row of each of those examples in the stored blocks, or None if the two are the same.
    copies: Array | None  # Which of the epoch's copies each is, or None if there is only one.
    piece_numbers: Array | None = None  # If examples are split, each "example" above is this piece of one.


def read_index(columns: ColumnSet, sample: int, blocks: Array, split_at: int | None = None) -> WindowIndex:
    """Read the lengths of the examples in some of the planner's blocks. This reads no shard."""
    stored = columns.source.stored_blocks(sample, blocks)
    pages = [
        run.store.joined_pages(run.blocks, [*columns.stored_names[run.store], *columns.length_columns])
        for run in stored
    ]
    if columns.length_columns:
        lengths = reduce(np.maximum, (np.concatenate([own[name] for own in pages]) for name in columns.length_columns))
    else:
        lengths = np.zeros(_block_sizes(stored).sum(), np.int64)
    rows, copies = columns.source.stored_rows(sample, blocks)
    if rows is not None:
        lengths = lengths.take(rows)
    if split_at is None:
        return WindowIndex(stored, pages, lengths, rows, copies)
    pieces = cut_into_pieces(lengths, split_at)
    rows = pieces.rows if rows is None else rows.take(pieces.rows)
    copies = (0 if copies is None else copies.take(pieces.rows)) + (pieces.numbers << 32)
    return WindowIndex(stored, pages, pieces.lengths, rows, copies, pieces.numbers)


def decode_rows(columns: ColumnSet, index: WindowIndex, chosen: Array, options: PlanOptions, is_filler: bool) -> Rows:
    """Decode a window's blocks, and return the `chosen` ones of the index's examples, in that order."""
    positions = chosen if index.rows is None else index.rows.take(chosen)
    sizes = _block_sizes(index.stored)
    first_ids = np.concatenate([run.store.table.starts[run.blocks] for run in index.stored])
    members = np.concatenate([np.full(len(run.blocks), run.member) for run in index.stored])
    zeros = np.zeros(len(positions), np.uint8)
    origins = Origins(
        ids=ranges(first_ids, sizes).take(positions),
        sources=members.repeat(sizes).take(positions) if members.any() else zeros,
        copies=zeros if index.copies is None else index.copies.take(chosen),
        is_filler=np.full(len(positions), is_filler),
    )

    is_needed = np.ones(len(sizes), bool)
    if len(positions) < sizes.sum() // 16:  # So few examples, as in a last step, may leave whole blocks unread.
        block_of = sizes.cumsum().searchsorted(positions, "right")
        is_needed = np.bincount(block_of, minlength=len(sizes)) > 0
        positions = positions - np.where(is_needed, 0, sizes).cumsum()[block_of]
    chunks = _decode_blocks(columns, index, is_needed)

    # The tokens are truncated or split, and the columns that follow them are cut alike, so that tags stay aligned.
    limit = options.truncate_at or options.split_at
    cut_names = columns.aligned_fields if limit else frozenset()
    spans = _find_spans(chunks, positions, cut_names)
    if limit:
        offsets = 0 if index.piece_numbers is None else index.piece_numbers.take(chosen) * limit
        for cut in {id(own): own for name, own in spans.items() if name in cut_names}.values():
            skipped = np.minimum(offsets, cut.lengths)
            cut.starts, cut.lengths = cut.resolve_starts() + skipped, np.minimum(cut.lengths - skipped, limit)
    return Rows(chunks, positions, spans, origins, has_repeats=bool(origins.copies.any()))


def _block_sizes(stored: list[StoredBlocks]) -> Array:
    return np.concatenate([run.store.table.examples[run.blocks] for run in stored])


def _decode_blocks(columns: ColumnSet, index: WindowIndex, is_needed: Array) -> dict[str, Chunk]:
    """Decode the needed blocks of every member, convert them to the fields, and join them end to end."""
    parts: dict[str, list[Chunk]] = {name: [] for name in columns.fields}
    for (_, store, blocks), pages in zip(index.stored, index.pages, strict=True):
        own, is_needed = is_needed[: len(blocks)], is_needed[len(blocks) :]
        if not own.any():
            continue
        if not own.all():
            is_in_own_block = own.repeat(store.table.examples[blocks])
            pages = {name: lengths[is_in_own_block] for name, lengths in pages.items()}
        stored = {name: store.column(blocks[own], name, pages.get(name)) for name in columns.stored_names[store]}
        for name, field in columns.fields.items():
            conversion = columns.conversions[name].get(store)
            if conversion is None:
                parts[name].append(Chunk.absent(int(store.table.examples[blocks[own]].sum()), field.type))
            else:
                parts[name].append(conversion.apply(store, stored[conversion.column.name]).cast(field.type))
    chunks = {name: concat(own_parts) for name, own_parts in parts.items()}
    if columns.uses_tokens_as_labels:
        chunks["labels"] = _with_tokens_as_labels(chunks["labels"], chunks["input_ids"])
    return chunks


def _with_tokens_as_labels(labels: Chunk, tokens: Chunk) -> Chunk:
    """Give the examples that have no labels, which are plain texts among chats, their own tokens to predict."""
    if labels.missing is None or labels.lengths is None or tokens.lengths is None:
        return labels
    has_labels = labels.missing == 0
    lengths = np.where(has_labels, labels.lengths, tokens.lengths)
    is_label = has_labels.repeat(lengths)
    values = np.empty(len(is_label), np.promote_types(labels.values.dtype, tokens.values.dtype))
    values[is_label] = labels.values
    values[~is_label] = tokens.values[~has_labels.repeat(tokens.lengths)]
    return Chunk(labels.type, values, lengths)


def _find_spans(chunks: Mapping[str, Chunk], positions: Array, cut_names: Container[str]) -> dict[str, Spans]:
    """Return the spans of each list column. Those with equal lengths share them, unless only one is to be cut."""
    spans: dict[str, Spans] = {}
    distinct: dict[bool, list[tuple[Array, Spans]]] = {False: [], True: []}
    for name, chunk in chunks.items():
        if chunk.lengths is None:
            continue
        candidates = distinct[name in cut_names]
        shared = next((known for lengths, known in candidates if _are_equal(lengths, chunk.lengths)), None)
        if shared is None:
            shared = Spans(chunk.starts().take(positions), chunk.lengths.take(positions))
            candidates.append((chunk.lengths, shared))
        spans[name] = shared
    return spans


def _are_equal(first: Array, second: Array) -> bool:
    return first is second or np.array_equal(first, second)
