"""A global shuffle in bounded memory.

Every example gets a random key, and no two are equal, so sorting by key gives each order the same chance. What is
too large to sort at once is dealt by key range into piles on disk, and each pile is then sorted in the same way.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardio.format import frames
from shardio.format.blocks import column_value, decode_column
from shardio.format.chunk import Array, Chunk, concat
from shardio.format.schema import Type
from shardio.plan.noise import noise
from shardio.storage.local import Folder

SORT_BYTES = 4 << 20  # of examples as they are stored, uncompressed; sorting takes some ten times as much
MOST_PILES = 64  # more would make each piece of a pile too small to be worth its write
SCRATCH = "shuffle"  # the folder of the piles, in the staging folder
_HEAD = struct.Struct("<3I")  # a piece's size, raw size and checksum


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


def shuffle(
    examples: Iterable[tuple[list[Chunk], Array]], types: Sequence[Type], seed: int, staging: Folder
) -> Iterator[Run]:
    """Shuffle runs of (columns, sizes)."""
    runs = _batched(_keyed(examples, seed))
    if (first := next(runs, None)) is None:
        return
    if first.sizes.sum() < SORT_BYTES:  # so there is no more
        yield first.in_key_order()
        return
    scratch = staging.scratch(SCRATCH)
    scratch.remove_all()
    scratch.make()
    yield from _batched(_sort(chain([first], runs), MOST_PILES, range(-(2**63), 2**63), types, scratch))


def _keyed(examples: Iterable[tuple[list[Chunk], Array]], seed: int) -> Iterator[Run]:
    done = 0
    for chunks, sizes in examples:
        yield Run(chunks, sizes, noise(np.arange(done, done + len(sizes)), ("write", seed)).view(np.int64))
        done += len(sizes)


def _sort(runs: Iterable[Run], count: int, keys: range, types: Sequence[Type], scratch: Folder) -> Iterator[Run]:
    """Sort runs whose keys all lie in `keys`, through so many piles."""
    edges = [keys.start + (keys.stop - keys.start) * number // count for number in range(count + 1)]
    piles = [_Pile(scratch, types) for _ in range(count)]
    for run in map(Run.in_key_order, runs):
        bounds = [0, *run.keys.searchsorted(edges[1:-1]).tolist(), len(run.keys)]
        for pile, piece in zip(piles, run.cut(bounds), strict=True):
            pile.add(piece)
    for pile, start, stop in zip(piles, edges, edges[1:], strict=False):
        if pile.size > SORT_BYTES and pile.examples > 1:
            more = min(MOST_PILES, 2 * pile.size // SORT_BYTES)
            yield from _sort(_batched(pile.drain()), more, range(start, stop), types, scratch)
        elif whole := list(pile.drain()):
            yield _join(whole).in_key_order()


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


class _Pile:
    """Runs in a scratch file, each one frame behind a head."""

    def __init__(self, scratch: Folder, types: Sequence[Type]) -> None:
        self._scratch, self._types, self._file = scratch, types, scratch.create()
        self._end = self.size = self.examples = 0

    def add(self, run: Run) -> None:
        if not len(run.keys):
            return
        columns = [(column_value(c), None if c.lengths is None else frames.pack_array(c.lengths)) for c in run.chunks]
        frame = frames.pack([columns, frames.pack_array(run.sizes), frames.pack_array(run.keys)], arrays=True)
        self._file.write(_HEAD.pack(len(frame.data), frame.raw, frame.crc) + frame.data)
        self._end += _HEAD.size + len(frame.data)
        self.size += int(run.sizes.sum())
        self.examples += len(run.keys)

    def drain(self) -> Iterator[Run]:
        """Read the runs back, and delete the file."""
        name, offset = self._file.name, 0
        while offset < self._end:
            with frames.decoding(self._scratch.place(name)):
                size, raw, crc = _HEAD.unpack(*self._scratch.read_ranges(name, [(offset, _HEAD.size)]))
                (data,) = self._scratch.read_ranges(name, [(offset + _HEAD.size, size)])
                ((columns, sizes, keys),) = frames.unpack([frames.Frame(data, raw, crc)])
            run = Run([], frames.unpack_counts(sizes), frames.unpack_array(keys).astype(np.int64))
            for type, (value, lengths) in zip(self._types, columns, strict=True):
                run.chunks.append(decode_column(value, type, len(run.keys), lengths and frames.unpack_counts(lengths)))
            yield run
            offset += _HEAD.size + size
        self._scratch.remove(name)
