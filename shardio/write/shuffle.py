"""A global shuffle in bounded memory.

Every example gets a random key, and no two are equal, so sorting by key gives each order the same chance. Tasks deal
the examples by key range into piles in scratch files, and deal again each pile that is too large to sort at once.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from shardio.format import frames
from shardio.format.blocks import column_value, decode_column
from shardio.format.chunk import Array, Chunk, concat
from shardio.format.manifest import Column
from shardio.plan.randomness import splitmix64
from shardio.storage.local import Folder
from shardio.write.cut import cut_blocks
from shardio.write.recode import Recoding
from shardio.write.segments import Segment, write_segment
from shardio.write.tasks import Runner, discard, overlapped, put

SORT_BYTES = 4 << 20  # of examples as they are stored, uncompressed; sorting takes some ten times as much
MOST_PILES = 64  # more would make each piece of a pile too small to be worth its write
_PACKED = 3  # about how many times smaller examples are in shards


@dataclass
class Run:
    """Decoded examples. `sizes` says about how many bytes each takes, uncompressed."""

    chunks: list[Chunk]
    sizes: Array
    keys: Array

    def in_key_order(self) -> "Run":
        order = np.argsort(self.keys)
        return Run([chunk.take(order) for chunk in self.chunks], self.sizes[order], self.keys[order])

    def cut(self, bounds: list[int]) -> Iterator["Run"]:
        for start, stop, *pieces in zip(bounds, bounds[1:], *(c.cut(bounds) for c in self.chunks), strict=False):
            yield Run(pieces, self.sizes[start:stop], self.keys[start:stop])

    def pack(self) -> frames.Frame:
        columns = [(column_value(c), None if c.lengths is None else frames.pack_array(c.lengths)) for c in self.chunks]
        return frames.pack([columns, frames.pack_array(self.sizes), frames.pack_array(self.keys)], arrays=True)

    @classmethod
    def unpack(cls, frame: frames.Frame, columns: Sequence[Column]) -> "Run":
        ((values, sizes, keys),) = frames.unpack([frame])
        run = cls([], frames.unpack_counts(sizes), frames.unpack_array(keys).astype(np.int64))
        for column, (value, lengths) in zip(columns, values, strict=True):
            lengths = lengths and frames.unpack_counts(lengths)
            run.chunks.append(decode_column(value, column.type, len(run.keys), lengths))
        return run


class _Piece(NamedTuple):
    """A run in a scratch file, as one frame."""

    file: int
    offset: int
    size: int
    raw: int
    crc: int
    weight: int  # the sum of the run's sizes
    examples: int


@dataclass
class _Pile:
    """The examples whose keys lie in a range."""

    keys: range
    numbers: "array[int]" = field(default_factory=lambda: array("q"))  # of its pieces, which may be millions in all
    weight: int = 0
    examples: int = 0

    def pieces(self) -> Iterator[_Piece]:
        return map(_Piece._make, zip(*[iter(self.numbers)] * len(_Piece._fields), strict=True))

    def add(self, piece: _Piece) -> None:
        self.numbers.extend(piece)
        self.weight += piece.weight
        self.examples += piece.examples

    def is_large(self) -> bool:
        return self.weight > SORT_BYTES and self.examples > 1


_Weighed = TypeVar("_Weighed", _Piece, _Pile)
_Dealt = list[tuple[int, _Piece]]  # each with the number of its pile


def shuffle(
    shares: Iterable[Recoding],
    stored: int,
    columns: Sequence[Column],
    seed: int,
    shard_size: int,
    work: Folder,
    runner: Runner,
) -> Iterator[Segment]:
    """Shuffle examples that take `stored` bytes in shards."""
    piles = _piles(range(-(2**63), 2**63), stored * _PACKED)
    tasks = ((share, first, seed, _edges(piles), work) for share, first in _numbered(shares))
    for dealt in runner.map(_deal_input, tasks):
        for number, piece in dealt:
            piles[number].add(piece)
    while any(pile.is_large() for pile in piles):
        before = _files(piles)
        piles = _deal_again(piles, columns, work, runner)
        discard(work, before - _files(piles))
    groups = ([piece for pile in group for piece in pile.pieces()] for group in _groups(piles))
    yield from runner.map(_sort, ((pieces, columns, shard_size, work) for pieces in groups if pieces))


def _numbered(shares: Iterable[Recoding]) -> Iterator[tuple[Recoding, int]]:
    first = 0
    for share in shares:
        yield share, first
        first += int(share.section.table.examples.sum())


def _piles(keys: range, weight: int) -> list[_Pile]:
    count = min(MOST_PILES, 1 + 2 * weight // SORT_BYTES)
    edges = (keys.start + (keys.stop - keys.start) * number // count for number in range(count + 1))
    return [_Pile(range(*bounds)) for bounds in pairwise(edges)]


def _edges(piles: Sequence[_Pile]) -> list[int]:
    return [pile.keys.start for pile in piles[1:]]


def _files(piles: Iterable[_Pile]) -> set[int]:
    return {piece.file for pile in piles for piece in pile.pieces()}


def _groups(items: Iterable[_Weighed]) -> Iterator[list[_Weighed]]:
    """Neighbours, as many as can be sorted at once."""
    group: list[_Weighed] = []
    weight = 0
    for item in items:
        if group and weight + item.weight > SORT_BYTES:
            yield group
            group, weight = [], 0
        group.append(item)
        weight += item.weight
    yield group


def _deal_again(piles: list[_Pile], columns: Sequence[Column], work: Folder, runner: Runner) -> list[_Pile]:
    """The piles, with each large one split."""
    splits = [_piles(pile.keys, pile.weight) if pile.is_large() else [pile] for pile in piles]
    large = [(pile, split) for pile, split in zip(piles, splits, strict=True) if pile.is_large()]
    tasks = ((group, _edges(split), columns, work) for pile, split in large for group in _groups(pile.pieces()))
    targets = (split for pile, split in large for _ in _groups(pile.pieces()))
    for dealt, split in zip(runner.map(_deal_pieces, tasks), targets, strict=True):
        for number, piece in dealt:
            split[number].add(piece)
    return [pile for split in splits for pile in split]


def _deal_input(share: Recoding, first: int, seed: int, edges: list[int], work: Folder) -> _Dealt:
    recoder = share.open()

    def keyed(blocks: Array) -> Run:
        chunks, sizes = recoder.decoded(blocks)
        positions = first + recoder.store.table.starts[blocks[0]] + np.arange(len(sizes))
        return Run(chunks, sizes, splitmix64(positions, ("write", seed)).view(np.int64))

    return [each for run in _batched(map(keyed, recoder.batches())) for each in _deal(run, edges, work)]


def _deal_pieces(pieces: list[_Piece], edges: list[int], columns: Sequence[Column], work: Folder) -> _Dealt:
    return _deal(_read(pieces, columns, work), edges, work)


def _sort(pieces: list[_Piece], columns: Sequence[Column], shard_size: int, work: Folder) -> Segment:
    run = _read(pieces, columns, work).in_key_order()
    return write_segment(cut_blocks(run.chunks, run.sizes, shard_size), columns, work)


def _deal(run: Run, edges: list[int], work: Folder) -> _Dealt:
    run = run.in_key_order()
    bounds = [0, *run.keys.searchsorted(np.array(edges, np.int64)).tolist(), len(run.keys)]
    packed = [(number, piece, piece.pack()) for number, piece in enumerate(run.cut(bounds)) if len(piece.keys)]
    file, offset, dealt = put(work, [b"".join(frame.data for *_, frame in packed)]), 0, []
    for number, piece, (data, raw, crc) in packed:
        dealt.append((number, _Piece(file, offset, len(data), raw, crc, int(piece.sizes.sum()), len(piece.keys))))
        offset += len(data)
    return dealt


def _read(pieces: list[_Piece], columns: Sequence[Column], work: Folder) -> Run:
    files = (list(group) for _, group in groupby(sorted(pieces), attrgetter("file")))
    return _join([run for runs in overlapped(work.remote, partial(_read_file, columns, work), files) for run in runs])


def _read_file(columns: Sequence[Column], work: Folder, pieces: list[_Piece]) -> list[Run]:
    name = str(pieces[0].file)
    found = zip(work.read_ranges(name, [(piece.offset, piece.size) for piece in pieces]), pieces, strict=True)
    with frames.decoding(work.place(name)):
        return [Run.unpack(frames.Frame(data, piece.raw, piece.crc), columns) for data, piece in found]


def _batched(runs: Iterable[Run]) -> Iterator[Run]:
    held, size = [], 0
    for run in runs:
        held.append(run)
        size += int(run.sizes.sum())
        if size >= SORT_BYTES:
            yield _join(held)
            size = 0
    if held:
        yield _join(held)


def _join(runs: list[Run]) -> Run:
    """Empties the list, so that the examples are not held twice."""
    chunks = [concat(pieces) for pieces in zip(*(run.chunks for run in runs), strict=True)]
    joined = Run(chunks, np.concatenate([run.sizes for run in runs]), np.concatenate([run.keys for run in runs]))
    runs.clear()
    return joined
