"""Shuffles all examples of a write, in bounded memory.

Every example gets a random key, and no two are equal, so sorting by key gives each order the same chance. Tasks first
scatter the examples into piles by the range of their keys. A pile that is too large to sort at once is scattered
again. Then each pile is sorted into a segment.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from shardio.format import frames
from shardio.format.chunk import Chunk
from shardio.format.manifest import Column
from shardio.format.schema import ColumnType
from shardio.plan.randomness import splitmix64
from shardio.storage.interface import Folder
from shardio.write.executors import RunTasks
from shardio.write.recode import Recoder, RecodeTask
from shardio.write.shards import Segment, discard_scratch, group_up_to, write_scratch, write_segment
from shardio.write.table import ExampleTable, encode_blocks

SORT_BYTES = 4 << 20  # Uncompressed bytes of examples to sort at once, which takes some ten times as much memory.
MAX_PILES = 64  # With more, each piece of a pile would be too small to be worth its write.
_COMPRESSION = 3  # Examples are about this many times smaller in shards.
_KEYS = -1  # The keys travel with the examples as a column of this number.

# This string and the seed decide the random keys. It is part of the format: another would give users another order.
_RANDOM_STREAM = "write"


class PilePiece(NamedTuple):
    """Some examples of one pile, as a frame in a scratch file. `weight` is the sum of their sizes."""

    file: int
    offset: int
    size: int
    raw: int
    crc: int
    weight: int
    examples: int


@dataclass
class Pile:
    """The examples whose keys lie in a range. The piles may have millions of pieces, so those are kept as an array."""

    keys: range
    weight: int = 0
    examples: int = 0
    _pieces: "array[int]" = field(default_factory=lambda: array("q"))

    def add(self, piece: PilePiece) -> None:
        self._pieces.extend(piece)
        self.weight += piece.weight
        self.examples += piece.examples

    def pieces(self) -> list[PilePiece]:
        width = len(PilePiece._fields)
        return [PilePiece(*self._pieces[start : start + width]) for start in range(0, len(self._pieces), width)]

    def is_large(self) -> bool:
        return self.weight > SORT_BYTES and self.examples > 1


Scattered = list[tuple[int, PilePiece]]  # Each piece comes with the number of its pile.


def shuffle_examples(
    tasks: Iterable[RecodeTask],
    stored_bytes: int,
    seed: int,
    columns: Sequence[Column],
    shard_size: int,
    work: Folder,
    run: RunTasks,
) -> Iterator[Segment]:
    """Recode and shuffle the examples of these sections, which take `stored_bytes` in their shards."""
    piles = _new_piles(range(-(2**63), 2**63), stored_bytes * _COMPRESSION)
    edges = _edges(piles)
    for scattered in run(_scatter_section, ((task, first, seed, edges) for task, first in _with_positions(tasks))):
        for number, piece in scattered:
            piles[number].add(piece)
    while any(pile.is_large() for pile in piles):
        files_before = _files(piles)
        piles = _split_large_piles(piles, work, run)
        discard_scratch(work, files_before - _files(piles))
    groups = group_up_to(SORT_BYTES, piles, attrgetter("weight"))
    to_sort = ([piece for pile in group for piece in pile.pieces()] for group in groups)
    yield from run(_sort, ((pieces, columns, shard_size, work) for pieces in to_sort if pieces))


def _with_positions(tasks: Iterable[RecodeTask]) -> Iterator[tuple[RecodeTask, int]]:
    """Each task with the position of its first example in the whole input."""
    first = 0
    for task in tasks:
        yield task, first
        first += int(task.section.table.examples.sum())


def _new_piles(keys: range, weight: int) -> list[Pile]:
    """Empty piles that share a range of keys evenly, enough for examples of this weight."""
    count = min(MAX_PILES, 1 + 2 * weight // SORT_BYTES)
    edges = [keys.start + (keys.stop - keys.start) * number // count for number in range(count + 1)]
    return [Pile(range(start, stop)) for start, stop in pairwise(edges)]


def _edges(piles: Sequence[Pile]) -> list[int]:
    return [pile.keys.start for pile in piles[1:]]


def _files(piles: Iterable[Pile]) -> set[int]:
    return {piece.file for pile in piles for piece in pile.pieces()}


def _split_large_piles(piles: list[Pile], work: Folder, run: RunTasks) -> list[Pile]:
    """The piles in the order of their keys, with each large one replaced by smaller ones."""
    successors = [_new_piles(pile.keys, pile.weight) if pile.is_large() else [pile] for pile in piles]
    targets: list[list[Pile]] = []

    def tasks() -> Iterator[tuple[list[PilePiece], list[int], Folder]]:
        for pile, smaller in zip(piles, successors, strict=True):
            if pile.is_large():
                for pieces in group_up_to(SORT_BYTES, pile.pieces(), attrgetter("weight")):
                    targets.append(smaller)
                    yield pieces, _edges(smaller), work

    for index, scattered in enumerate(run(_scatter_pieces, tasks())):
        for number, piece in scattered:
            targets[index][number].add(piece)
    return [pile for smaller in successors for pile in smaller]


def _scatter_section(task: RecodeTask, first: int, seed: int, edges: list[int]) -> Scattered:
    scattered = []
    for table in _decode_in_runs(task.open()):
        keys = splitmix64(first + np.arange(len(table)), (_RANDOM_STREAM, seed)).view(np.int64)
        table.dense[_KEYS] = Chunk(ColumnType("int"), keys)
        first += len(table)
        scattered += _scatter(table, edges, task.work)
    return scattered


def _decode_in_runs(recoder: Recoder) -> Iterator[ExampleTable]:
    """A section's examples, about SORT_BYTES at a time."""
    held: list[ExampleTable] = []
    for batch in recoder.batches():
        held += map(recoder.decode, batch)
        if sum(table.sizes.sum() for table in held) >= SORT_BYTES:
            table, held = ExampleTable.concat(held), []
            yield table
    if held:
        yield ExampleTable.concat(held)


def _scatter_pieces(pieces: list[PilePiece], edges: list[int], work: Folder) -> Scattered:
    return _scatter(_read_pieces(pieces, work), edges, work)


def _sort(pieces: list[PilePiece], columns: Sequence[Column], shard_size: int, work: Folder) -> Segment:
    table = _in_key_order(_read_pieces(pieces, work))
    del table.dense[_KEYS]
    return write_segment(encode_blocks(table, columns, shard_size), len(columns), work)


def _in_key_order(table: ExampleTable) -> ExampleTable:
    return table.reorder(np.argsort(table.dense[_KEYS].values))


def _scatter(table: ExampleTable, edges: list[int], work: Folder) -> Scattered:
    """Write the examples to one scratch file, as a piece for each pile that gets any."""
    table = _in_key_order(table)
    bounds = [0, *table.dense[_KEYS].values.searchsorted(np.array(edges, np.int64)).tolist(), len(table)]
    parts = {number: part for number, part in enumerate(table.cut(bounds)) if len(part)}
    packed = [part.pack() for part in parts.values()]
    file = write_scratch(work, [frame.data for frame in packed])
    scattered, offset = [], 0
    for (number, part), frame in zip(parts.items(), packed, strict=True):
        piece = PilePiece(file, offset, len(frame.data), frame.raw, frame.crc, int(part.sizes.sum()), len(part))
        scattered.append((number, piece))
        offset += piece.size
    return scattered


def _read_pieces(pieces: list[PilePiece], work: Folder) -> ExampleTable:
    by_file = (list(group) for _, group in groupby(sorted(pieces), attrgetter("file")))
    return ExampleTable.concat([table for tables in work.map(partial(_read_file, work), by_file) for table in tables])


def _read_file(work: Folder, pieces: list[PilePiece]) -> list[ExampleTable]:
    name = str(pieces[0].file)
    found = work.read_ranges(name, [(piece.offset, piece.size) for piece in pieces])
    with frames.decoding(work.place(name)):
        return [
            ExampleTable.unpack(frames.Frame(data, piece.raw, piece.crc))
            for data, piece in zip(found, pieces, strict=True)
        ]
