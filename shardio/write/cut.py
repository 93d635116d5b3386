"""Where a run of examples is cut into blocks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from shardio.format.blocks import Block, encode_column
from shardio.format.chunk import Array, Chunk

_BLOCK_EXAMPLES, _BLOCK_VALUES, _BLOCK_BYTES = 1024, 1 << 16, 1 << 20


def cut_blocks(chunks: Sequence[Chunk], sizes: Array, shard_size: int) -> Iterator[Block]:
    """Blocks of even weight, each within the limits on examples, values and bytes. `sizes` are uncompressed."""
    weight = np.maximum(sizes / _BLOCK_BYTES, 1 / _BLOCK_EXAMPLES)
    for chunk in chunks:
        if chunk.lengths is not None:
            weight = np.maximum(weight, chunk.lengths * max(chunk.type.width, 1) / _BLOCK_VALUES)
    weight = np.minimum(weight, 1)
    total = weight.sum()
    number = ((weight.cumsum() - weight / 2) * np.ceil(total) / max(total, 1e-9)).astype(np.int64)
    return _encode(chunks, [*np.unique(number, return_index=True)[1].tolist(), len(weight)], shard_size)


def is_oversize(block: Block, shard_size: int) -> bool:
    """An example is never split, so a block of one always has to do."""
    return block.size > shard_size and block.examples > 1


def split_block(block: Block, chunks: Sequence[Chunk], shard_size: int) -> Iterator[Block]:
    """Cut an oversize block, given with its decoded columns, into blocks that fit a shard."""
    count = min(block.examples, block.size * 5 // (shard_size * 4) + 1)  # smaller blocks compress less well
    return _encode(chunks, [block.examples * piece // count for piece in range(count + 1)], shard_size)


def _encode(chunks: Sequence[Chunk], bounds: list[int], shard_size: int) -> Iterator[Block]:
    for (start, stop), *pieces in zip(pairwise(bounds), *(chunk.cut(bounds) for chunk in chunks), strict=True):
        block = Block(stop - start, list(map(encode_column, pieces)), [piece.lengths for piece in pieces])
        yield from split_block(block, pieces, shard_size) if is_oversize(block, shard_size) else [block]
