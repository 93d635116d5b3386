"""Cuts long examples into pieces that fit a packed row. The rest of the planner takes each piece for an example."""

from functools import partial
from typing import NamedTuple

import numpy as np

from shardio.format.chunk import Array
from shardio.kernels import ranges
from shardio.plan.layout import LengthIndex

_BLOCKS_PER_READ = 256


class Pieces(NamedTuple):
    """The pieces of some examples, in order. An example that is short enough, or empty, is one piece."""

    rows: Array  # The example that each piece is from.
    numbers: Array  # Which piece of that example it is, counted from 0.
    lengths: Array


def cut_into_pieces(lengths: Array, size: int) -> Pieces:
    """Cut each example into as many pieces of this size as it fills, and one more for the rest."""
    counts = _count_pieces(lengths, size)
    rows = np.arange(len(lengths)).repeat(counts)
    numbers = ranges(np.zeros_like(counts), counts)
    return Pieces(rows, numbers, np.minimum(lengths[rows] - numbers * size, size))


def index_of_pieces(index: LengthIndex, size: int) -> LengthIndex:
    """Return the index whose examples are the pieces of this one's. This reads every length."""
    block_pieces = np.zeros_like(index.block_examples)
    for first in range(0, len(block_pieces), _BLOCKS_PER_READ):
        blocks = np.arange(first, min(first + _BLOCKS_PER_READ, len(block_pieces)))
        sizes = index.block_examples[blocks]
        block_pieces[blocks] = np.add.reduceat(_count_pieces(index.lengths(blocks), size), sizes.cumsum() - sizes)
    return LengthIndex(block_pieces, index.block_bytes, index.tokens, partial(_piece_lengths, index, size))


def _piece_lengths(index: LengthIndex, size: int, blocks: Array) -> Array:
    return cut_into_pieces(index.lengths(blocks), size).lengths


def _count_pieces(lengths: Array, size: int) -> Array:
    counts: Array = np.maximum(-(-lengths // size), 1)
    return counts
