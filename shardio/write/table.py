"""`ExampleTable`, which holds decoded examples by column, and how it is cut into encoded blocks.

A column is usually dense: it has a row for every example. Data with many columns, each of which few examples have,
would then cost examples times columns. Such sparse columns are held as cells, one for each value, and are spread out
to full columns only for one block at a time, and only if that block has them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from shardio.format import frames
from shardio.format.blocks import Block, column_value, decode_columns, encode_column
from shardio.format.chunk import Array, Chunk, concat
from shardio.format.frames import NO_FRAME, Frame
from shardio.format.manifest import Column
from shardio.format.schema import ColumnType

MANY_COLUMNS = 32  # With no more columns than this, all are dense.
_DENSE_SHARE = 1 / 8  # With more, a column is dense if this share of the examples have it.

# A block ends at about the first of these limits. The values are those of one column, and the bytes are uncompressed.
_BLOCK_EXAMPLES = 1024
_BLOCK_VALUES = 1 << 16
_BLOCK_BYTES = 1 << 20


def is_sparse(present: int, examples: int, columns: int) -> bool:
    """Whether to hold a column as cells, given how many of the examples have it, and how many columns there are."""
    return columns > MANY_COLUMNS and present < examples * _DENSE_SHARE


@dataclass
class Cells:
    """Values of one type from any sparse columns. Row i of `chunk` belongs in row `rows[i]` of column `columns[i]`."""

    rows: Array
    columns: Array
    chunk: Chunk

    @classmethod
    def of(cls, column: int, chunk: Chunk, rows: Array | None = None) -> "Cells":
        """The cells of one column. `rows` are the positions of the chunk's rows, if they are not 0, 1, 2 and so on."""
        present = chunk.present_rows()
        return cls(present if rows is None else rows[present], np.full(len(present), column), chunk.take(present))

    def take(self, order: Array) -> "Cells":
        return Cells(self.rows[order], self.columns[order], self.chunk.take(order))

    def cut(self, bounds: Sequence[int]) -> list["Cells"]:
        """The cells between each two neighbouring bounds, with their rows counted from there."""
        edges = self.rows.searchsorted(bounds).tolist()
        return [
            Cells(self.rows[start:stop] - first, self.columns[start:stop], chunk)
            for first, (start, stop), chunk in zip(bounds, pairwise(edges), self.chunk.cut(edges), strict=False)
        ]

    def to_columns(self, examples: int) -> dict[int, Chunk]:
        """A full chunk for each column that has a cell. They are made end to end in one step, and then cut apart."""
        cells = self.take(np.argsort(self.columns, kind="stable"))
        numbers, slots = np.unique(cells.columns, return_inverse=True)
        total = len(numbers) * examples
        joined = cells.chunk.spread(slots * examples + cells.rows, total)
        return dict(zip(numbers.tolist(), joined.cut(range(0, total + 1, examples)), strict=True))


@dataclass
class ExampleTable:
    """Consecutive examples, by column.

    Attributes:
        sizes: About how many bytes each example takes, uncompressed.
        dense: The dense columns, by their numbers in the dataset.
        sparse: The cells of all other columns: one `Cells` for each type, ordered by row.
    """

    sizes: Array
    dense: dict[int, Chunk]
    sparse: list[Cells]

    @classmethod
    def of(cls, sizes: Array, dense: dict[int, Chunk], sparse: Iterable[Cells]) -> "ExampleTable":
        """A table from cells in any grouping and order."""
        by_type: dict[ColumnType, list[Cells]] = {}
        for cells in sparse:
            by_type.setdefault(cells.chunk.type, []).append(cells)
        joined = []
        for group in by_type.values():
            rows = np.concatenate([cells.rows for cells in group])
            columns = np.concatenate([cells.columns for cells in group])
            joined.append(Cells(rows, columns, concat([cells.chunk for cells in group])).take(np.argsort(rows)))
        return cls(sizes, dense, joined)

    @classmethod
    def concat(cls, tables: Sequence["ExampleTable"]) -> "ExampleTable":
        """The tables end to end. A column stays dense if it is dense in all of them."""
        shared = set(tables[0].dense).intersection(*(table.dense for table in tables))
        dense = {number: concat([table.dense[number] for table in tables]) for number in shared}
        sparse, first = [], 0
        for table in tables:
            others = [Cells.of(number, chunk) for number, chunk in table.dense.items() if number not in shared]
            sparse += [replace(cells, rows=first + cells.rows) for cells in [*table.sparse, *others]]
            first += len(table)
        return cls.of(np.concatenate([table.sizes for table in tables]), dense, sparse)

    def __len__(self) -> int:
        return len(self.sizes)

    def reorder(self, order: Array) -> "ExampleTable":
        """The same examples in another order."""
        new_rows = np.empty_like(order)
        new_rows[order] = np.arange(len(order))
        dense = {number: chunk.take(order) for number, chunk in self.dense.items()}
        sparse = [replace(cells, rows=new_rows[cells.rows]) for cells in self.sparse]
        return ExampleTable.of(self.sizes[order], dense, sparse)

    def cut(self, bounds: Sequence[int]) -> Iterator["ExampleTable"]:
        """The examples between each two neighbouring bounds."""
        dense = {number: list(chunk.cut(bounds)) for number, chunk in self.dense.items()}
        sparse = [cells.cut(bounds) for cells in self.sparse]
        for index, (start, stop) in enumerate(pairwise(bounds)):
            yield ExampleTable(
                self.sizes[start:stop],
                {number: pieces[index] for number, pieces in dense.items()},
                [pieces[index] for pieces in sparse if len(pieces[index].rows)],
            )

    def pack(self) -> Frame:
        """The table as one frame, for a scratch file."""
        dense = [(number, _pack_chunk(chunk)) for number, chunk in self.dense.items()]
        sparse = [
            (frames.pack_array(cells.rows), frames.pack_array(cells.columns), _pack_chunk(cells.chunk))
            for cells in self.sparse
        ]
        return frames.pack([frames.pack_array(self.sizes), dense, sparse], arrays=True)

    @classmethod
    def unpack(cls, frame: Frame) -> "ExampleTable":
        """Undo `pack`. Call it under `frames.decoding`."""
        ((sizes, dense, sparse),) = frames.unpack([frame])
        table = cls(frames.unpack_counts(sizes), {number: _unpack_chunk(*chunk) for number, chunk in dense}, [])
        for rows, columns, chunk in sparse:
            table.sparse.append(Cells(frames.unpack_counts(rows), frames.unpack_counts(columns), _unpack_chunk(*chunk)))
        return table


def encode_blocks(table: ExampleTable, columns: Sequence[Column], shard_size: int) -> Iterator[Block]:
    """Cut a table into blocks that are about equally full, and encode them."""
    # An example's weight is the share of a block that it fills, by whichever limit it comes nearest to.
    weight = np.maximum(table.sizes / _BLOCK_BYTES, 1 / _BLOCK_EXAMPLES)
    for chunk in table.dense.values():
        weight = np.maximum(weight, _value_weight(chunk))
    for cells in table.sparse:
        np.maximum.at(weight, cells.rows, _value_weight(cells.chunk))
    weight = np.minimum(weight, 1)
    total = weight.sum()
    block_numbers = ((weight.cumsum() - weight / 2) * np.ceil(total) / max(total, 1e-9)).astype(np.int64)
    starts = np.unique(block_numbers, return_index=True)[1].tolist()
    return _encode(table, [*starts, len(table)], columns, shard_size)


def is_oversize(block: Block, shard_size: int) -> bool:
    """Whether a block must be split to fit a shard. A single example is never split."""
    return block.size > shard_size and block.examples > 1


def split_block(block: Block, table: ExampleTable, columns: Sequence[Column], shard_size: int) -> Iterator[Block]:
    """Cut an oversize block, whose examples are in `table`, into blocks that fit a shard."""
    # The count allows a quarter more, because smaller blocks compress less well.
    count = min(block.examples, block.size * 5 // (shard_size * 4) + 1)
    return _encode(table, [block.examples * piece // count for piece in range(count + 1)], columns, shard_size)


def _encode(table: ExampleTable, bounds: list[int], columns: Sequence[Column], shard_size: int) -> Iterator[Block]:
    list_columns = [number for number, column in enumerate(columns) if column.type.is_list]
    for piece in table.cut(bounds):
        chunks = dict(piece.dense)
        for cells in piece.sparse:
            chunks.update(cells.to_columns(len(piece)))
        block = Block(len(piece), {}, dict.fromkeys(list_columns, np.zeros(len(piece), np.int64)))
        for number, chunk in sorted(chunks.items()):
            if (frame := encode_column(chunk)) != NO_FRAME:
                block.frames[number] = frame
            if chunk.lengths is not None:
                block.lengths[number] = chunk.lengths
        if is_oversize(block, shard_size):
            yield from split_block(block, piece, columns, shard_size)
        else:
            yield block


def _value_weight(chunk: Chunk) -> Array | float:
    return 0.0 if chunk.lengths is None else chunk.lengths * max(chunk.type.width, 1) / _BLOCK_VALUES


def _pack_chunk(chunk: Chunk) -> list[Any]:
    lengths = None if chunk.lengths is None else frames.pack_array(chunk.lengths)
    return [column_value(chunk), chunk.type, len(chunk), lengths]


def _unpack_chunk(value: Any, type: list[Any], rows: int, lengths: Any) -> Chunk:
    return decode_columns(
        [value], ColumnType(*type), [rows], None if lengths is None else frames.unpack_counts(lengths)
    )
