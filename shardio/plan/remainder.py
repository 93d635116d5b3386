"""The examples that an epoch has not delivered yet, as data of their own.

When an epoch is resumed with another batch size or budget, its old batches are of no use. What is left of it is
described by a smaller `LengthIndex` and planned afresh, so every promise of an epoch holds for it too.
"""

from collections.abc import Iterable

import numpy as np

from shardio.format.chunk import Array
from shardio.plan.layout import LengthIndex


class Remainder:
    """Some of the examples of an index.

    Args:
        whole: The index of all the epoch's examples.
        left: Pairs of some of its blocks, and the rows that are left in those blocks laid end to end. No row may come
            twice.

    Attributes:
        blocks: The blocks of `whole` that have examples left, in rising order.
        index: The index of just those examples. Its block i is `blocks[i]`.
    """

    def __init__(self, whole: LengthIndex, left: Iterable[tuple[Array, Array]]) -> None:
        self._whole = whole
        self._packed_masks: dict[int, Array] = {}  # For each block that is partly left, this has a bit for each row.
        counts = np.zeros_like(whole.block_examples)
        for blocks, rows in left:
            sizes = whole.block_examples[blocks]
            is_left = np.zeros(sizes.sum(), bool)
            is_left[rows] = True
            for block, mask in zip(blocks.tolist(), np.split(is_left, sizes.cumsum()[:-1]), strict=True):
                counts[block] += np.count_nonzero(mask)
                earlier = self._packed_masks.pop(block, 0)
                if 0 < counts[block] < len(mask):
                    self._packed_masks[block] = np.packbits(mask) | earlier

        self.blocks = np.flatnonzero(counts)
        tokens = round(whole.tokens * int(counts.sum()) / max(int(whole.block_examples.sum()), 1))
        self.index = LengthIndex(counts[self.blocks], whole.block_bytes[self.blocks], tokens, self._read_lengths)

    def rows(self, blocks: Array) -> Array:
        """Return the rows that are left in some of `blocks`, laid end to end."""
        masks = [
            np.unpackbits(self._packed_masks[block], count=size) if block in self._packed_masks else np.ones(size, bool)
            for block, size in zip(blocks.tolist(), self._whole.block_examples[blocks].tolist(), strict=True)
        ]
        return np.flatnonzero(np.concatenate(masks))

    def _read_lengths(self, own_blocks: Array) -> Array:
        blocks = self.blocks[own_blocks]
        return self._whole.lengths(blocks).take(self.rows(blocks))
