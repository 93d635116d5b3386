"""The block table: where every frame is, how large it is, and its checksum."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardio.format import frames
from shardio.format.chunk import Array, bounds_of
from shardio.format.frames import Frame
from shardio.format.manifest import MAX_BLOCK_EXAMPLES, Manifest

PAGE = 0  # A block's page of lengths is its frame 0, and column c is its frame c + 1.
_FRAME_OVERHEAD = 256  # The most bytes that a frame's keys and headers take.


class LengthHistogram(NamedTuple):
    """How many examples have each length, shortest first."""

    lengths: Array
    counts: Array

    @property
    def tokens(self) -> int:
        return int(self.lengths @ self.counts)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def describes(self, examples: int, tokens: int) -> bool:
        """Whether it is well formed, and has these totals."""
        lengths, counts = self
        if len(lengths) != len(counts) or (np.diff(lengths) <= 0).any() or not counts.all():
            return False
        in_range = self.longest <= tokens and counts.max(initial=0) <= examples
        return bool(in_range and counts.sum() == examples and self.tokens == tokens)


@dataclass
class BlockTable:
    """The last frame of the index file, decoded.

    Attributes:
        examples: The number of examples in each block.
        shard: The number of each block's shard.
        size: The compressed size of each frame, as [blocks, 1 + columns].
        raw: The decompressed size of each frame, in the same shape.
        crc: The CRC-32 of each frame, in the same shape.
        items: The number of list items, as [blocks, columns].
        histograms: The lengths of each list column, by name.
    """

    examples: Array
    shard: Array
    size: Array
    raw: Array
    crc: Array
    items: Array
    histograms: dict[str, LengthHistogram]

    @cached_property
    def starts(self) -> Array:
        """The position of each block's first example, and the total last."""
        return bounds_of(self.examples)

    @cached_property
    def page_offsets(self) -> Array:
        """Where each block's page starts in the index file, and where the last one ends."""
        return np.append(0, self.size[:, PAGE].cumsum(dtype=np.int64))

    @cached_property
    def _block_offsets(self) -> Array:
        ends = np.append(0, self.size[:, 1:].sum(axis=1, dtype=np.int64).cumsum())
        offsets: Array = ends[:-1] - ends[np.searchsorted(self.shard, self.shard)]
        return offsets

    def offsets(self, blocks: Array, frame: int) -> Array:
        """Where one frame of these blocks starts in its file."""
        if frame == PAGE:
            return self.page_offsets[blocks]
        offsets: Array = self._block_offsets[blocks] + self.size[blocks, 1:frame].sum(axis=1, dtype=np.int64)
        return offsets

    def section(self, start: int, stop: int) -> "BlockTable":
        """The table of a run of blocks, which it numbers from 0. It has no histograms."""
        arrays = (self.examples, self.shard, self.size, self.raw, self.crc, self.items)
        examples, shard, size, raw, crc, items = (array[start:stop] for array in arrays)
        part = BlockTable(examples, shard, size, raw, crc, items, {})
        part.page_offsets, part._block_offsets = self.page_offsets[start : stop + 1], self._block_offsets[start:stop]
        return part

    def encode(self) -> Frame:
        """The table as it is stored. The manifest says which shard holds each block."""
        histograms = {
            name: [frames.pack_array(histogram.lengths), frames.pack_array(histogram.counts)]
            for name, histogram in self.histograms.items()
        }
        value = {
            "examples": frames.pack_array(self.examples),
            "size": frames.pack_array(self.size),
            "raw": frames.pack_array(self.raw),
            "crc": frames.pack_array(self.crc),
            "items": frames.pack_array(self.items),
            "histograms": histograms,
        }
        return frames.pack(value)

    @classmethod
    def decode(cls, frame: Frame, manifest: Manifest) -> "BlockTable":
        """Decode the table and check it against the manifest. Call it under `frames.decoding`."""
        (value,) = frames.unpack([frame])
        examples = frames.unpack_counts(value["examples"])
        counts = [shard.blocks for shard in manifest.shards]
        if len(examples) != sum(counts):
            raise ValueError("the block table and the manifest disagree")
        blocks, columns = len(examples), len(manifest.columns)
        size, raw, crc = (_unsigned(value[key]).reshape(blocks, 1 + columns) for key in ("size", "raw", "crc"))
        items = _unsigned(value["items"]).reshape(blocks, columns)
        histograms = {}
        for column in manifest.columns:
            if column.type.is_list:
                lengths, totals = value["histograms"][column.name]
                histograms[column.name] = LengthHistogram(frames.unpack_counts(lengths), frames.unpack_counts(totals))
        table = cls(examples, np.repeat(np.arange(len(counts)), counts), size, raw, crc, items, histograms)
        table._check_files(manifest)
        table._check_sizes(manifest)
        return table

    def _check_files(self, manifest: Manifest) -> None:
        """Check that the frames fill their files exactly."""
        shards = manifest.shards
        if (
            np.bincount(self.shard, self.examples).tolist() != [shard.examples for shard in shards]
            or np.bincount(self.shard, self.size[:, 1:].sum(axis=1)).tolist() != [shard.bytes for shard in shards]
            or self.page_offsets[-1] != manifest.index.offset
        ):
            raise ValueError("the block table and the manifest disagree")

    def _check_sizes(self, manifest: Manifest) -> None:
        """Check that no frame declares more bytes than it can need, since readers allocate what this table says."""
        rows, columns = self.examples, len(manifest.columns)
        if not ((rows > 0) & (rows <= MAX_BLOCK_EXAMPLES)).all():
            raise ValueError(f"the block table declares a block that is empty or over {MAX_BLOCK_EXAMPLES:,} examples")
        if self.raw.max(initial=0) > frames.MAX_FRAME:
            raise ValueError(f"the block table declares a frame over the limit of {frames.MAX_FRAME:,} bytes")
        if (self.raw[:, PAGE] > _FRAME_OVERHEAD + columns * (16 + 4 * rows)).any():
            raise ValueError("the block table declares a page that is too large for its block")
        for number, column in enumerate(manifest.columns):
            raw, items = self.raw[:, 1 + number], self.items[:, number].astype(np.int64)
            values = items * max(column.type.width, 1) if column.type.is_list else rows * (raw > 0)
            # In an array a value takes 1 to 8 bytes and a flag, and an example has a flag of its own.
            if (raw < values).any() or (
                not column.type.is_object and (raw > _FRAME_OVERHEAD + 9 * values + rows).any()
            ):
                raise ValueError(f"the block table declares a size that does not fit the values of {column.name!r}")
            if column.type.is_list and not self.histograms[column.name].describes(manifest.examples, int(items.sum())):
                raise ValueError(f"the block table's counts of {column.name!r} disagree")


def _unsigned(value: Any) -> Array:
    """Decode an array of sizes without widening it, since a large dataset's table has millions of entries."""
    array = frames.unpack_array(value)
    if array.dtype.kind != "u":
        raise ValueError(f"the block table declares a size that is negative or over the limit of {frames.MAX_FRAME:,}")
    return array
