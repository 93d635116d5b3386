"""The block table: where every frame is, how large it is, and its checksum."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardio.format import frames
from shardio.format.chunk import Array
from shardio.format.frames import Frame
from shardio.format.manifest import Manifest

PAGE = 0  # a block's page of lengths is its frame 0; column c is frame c + 1


class Histogram(NamedTuple):
    """How many examples have each length, shortest first."""

    lengths: Array
    counts: Array

    @property
    def tokens(self) -> int:
        return int(self.lengths @ self.counts)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))


@dataclass
class Table:
    """`size`, `raw` and `crc` are [blocks, 1 + columns]; `items` is [blocks, columns] and counts list items."""

    examples: Array
    shard: Array
    size: Array
    raw: Array
    crc: Array
    items: Array
    histograms: dict[str, Histogram]

    @cached_property
    def starts(self) -> Array:
        """The position of each block's first example, and the total last."""
        return np.append(0, self.examples.cumsum())

    @cached_property
    def page_offsets(self) -> Array:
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

    def encode(self) -> Frame:
        value = {name: frames.pack_array(getattr(self, name)) for name in ("examples", "size", "raw", "crc", "items")}
        histograms = {name: list(map(frames.pack_array, pair)) for name, pair in self.histograms.items()}
        return frames.pack({**value, "histograms": histograms})

    @classmethod
    def decode(cls, frame: Frame, manifest: Manifest) -> "Table":
        (value,) = frames.unpack([frame])
        examples = frames.unpack_counts(value["examples"])
        counts = [shard.blocks for shard in manifest.shards]
        if examples.sum() != manifest.examples or len(examples) != sum(counts) or not examples.all():
            raise ValueError("the block table and the manifest disagree")
        blocks, columns = len(examples), len(manifest.columns)
        size, raw, crc = (frames.unpack_array(value[k]).reshape(blocks, 1 + columns) for k in ("size", "raw", "crc"))
        if size.size and not 0 <= size.min() <= size.max() <= 2 * frames.MAX_FRAME:
            raise ValueError("the block table declares a frame over the size limit")
        histograms = {
            column.name: Histogram(*map(frames.unpack_counts, value["histograms"][column.name]))
            for column in manifest.columns
            if column.type.is_list
        }
        items = frames.unpack_array(value["items"]).reshape(blocks, columns)
        return cls(examples, np.repeat(np.arange(len(counts)), counts), size, raw, crc, items, histograms)
