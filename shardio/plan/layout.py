"""What all epochs share: how many lanes, rounds and windows there are, and how each window is cut into batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardio.format.chunk import Array, ranges
from shardio.plan.options import PlanOptions
from shardio.plan.packing import cut_packed
from shardio.plan.randomness import Key, permutation, splitmix64
from shardio.plan.window import cut_budget, halve_until

_WINDOW_EXAMPLES, _WINDOW_TOKENS, _WINDOW_BATCHES = 1 << 16, 2_000_000, 512
_WINDOW_BYTES, _RANK_BYTES = 32 << 20, 64 << 20  # decoded: in one window, and in all the lanes of one rank


@dataclass(frozen=True)
class Corpus:
    """All that the planner knows of the data."""

    sizes: Array  # examples in each block
    lengths: Callable[[Array], Array]  # of the examples in some blocks, end to end
    tokens: int
    bytes: Array  # of each block once it is decoded, in the columns that will be read
    redrawn: Callable[[int], "Corpus"] | None = None  # the nth draw, where some of the examples are a sample


class Window(NamedTuple):
    """Examples that are shuffled together: `rows` of the window's blocks laid end to end."""

    rows: Array
    lengths: Array


class Layout:
    """An epoch is `rounds` of `lanes` windows. Window `round * lanes + lane` holds `sizes[round, lane]` examples."""

    def __init__(self, corpus: Corpus, options: PlanOptions, world: int) -> None:
        self.corpus, self.options, self.world = corpus, options, world
        self.examples = examples = int(corpus.sizes.sum())
        self.example_bytes = max(float(corpus.bytes.sum()), 1) / max(examples, 1)
        unit = 1 if options.budget else options.run
        whole, rest = divmod(examples, unit)
        units = whole + (rest > 0 and not options.drop_last)
        window = self._window_size()
        self.lanes = lanes = max(1, min(self._lanes(window), units))
        rounds = max(1, min(examples // (lanes * window), units // lanes))
        cuts = np.arange(rounds + 1) * (units // lanes) // rounds
        if not options.shuffle and not options.window and units:
            cuts = np.union1d(cuts, self._byte_cuts() // (unit * lanes))

        # Lanes are equally long, except that the first few have one unit more in the last round.
        self.counts = np.diff(cuts)[:, None].repeat(lanes, axis=1)
        self.counts[-1, : units % lanes] += 1
        self.sizes = self.counts * unit
        self.sizes[-1, -1 if options.drop_last else (units - 1) % lanes] += examples - units * unit
        self._bounds = self._count_budget() if options.budget and examples else []
        if self._bounds:
            self.counts = np.array([len(bounds) - 1 for bounds in self._bounds]).reshape(-1, lanes)
        self.batches = int(self.counts.sum())

    def bounds(self, window: int) -> Array:
        """Where each batch begins in the arranged window, and where the last ends."""
        if self._bounds:
            return self._bounds[window].astype(np.int64)
        bounds: Array = np.minimum(np.arange(self.counts.flat[window] + 1) * self.options.run, self.sizes.flat[window])
        return bounds

    def _window_size(self) -> int:
        options, examples = self.options, max(self.examples, 1)
        mean = max(self.corpus.tokens / examples, 1)
        batch = max(1, int(options.budget / mean)) if options.budget else options.run
        if options.window:
            return max(batch, options.window)
        # Padding falls with the batches in a window, and memory grows with its bytes.
        wanted = min(_WINDOW_EXAMPLES, max(_WINDOW_TOKENS / mean, _WINDOW_BATCHES * batch))
        fitting = _WINDOW_BYTES / self.example_bytes
        # A budget can cut a batch from any window, however few of the largest examples fit in it.
        return int(max(1 if options.budget else batch, min(max(wanted, batch), fitting)))

    def _byte_cuts(self) -> Array:
        """In stored order a window is no fair sample, so a round must also end wherever it has its fill of bytes."""
        sizes, filled = self.corpus.sizes, self.corpus.bytes.cumsum() // (2 * self.lanes * _WINDOW_BYTES)
        cuts: Array = (sizes.cumsum() - sizes)[np.unique(filled, return_index=True)[1]]
        return cuts

    def _lanes(self, window: int) -> int:
        """As many as have a full window each, so that ranks, and then their workers, decode different blocks."""
        options, world = self.options, self.world
        if options.lanes:
            return options.lanes if options.shuffle else 1
        choices = [lanes for lanes in range(1, world + 1) if world % lanes == 0]
        if options.shuffle:
            choices += [world * each for each in (2, 4) if each * window * self.example_bytes <= _RANK_BYTES]
        return max((lanes for lanes in choices if lanes * window <= self.examples), default=1)

    def _count_budget(self) -> list[Array]:
        """One pass over the lengths. The windows of a round get equally many batches, to keep ranks in their lanes."""
        windows, bounds = Windows(self, epoch=0), []
        cut = cut_packed if self.options.pack_to else cut_budget
        for first in range(0, self.sizes.size, self.lanes):
            cuts = [cut(windows.load(w).lengths, self.options, w) for w in range(first, first + self.lanes)]
            most = max(map(len, cuts)) - 1
            bounds += [halve_until(each, most).astype(np.uint32) for each in cuts]
        return bounds


class Windows:
    """Which examples each window holds in one epoch."""

    def __init__(self, layout: Layout, epoch: int) -> None:
        options, sizes = layout.options, layout.sizes.ravel()
        # A budget's batches are counted once, so its windows are the same in every epoch.
        self.draw = epoch if options.shuffle and not options.budget else 0
        corpus = layout.corpus.redrawn(self.draw) if layout.corpus.redrawn and self.draw else layout.corpus
        self._corpus, self._sizes, self._limit = corpus, sizes, options.truncate_at
        self._blocks, order = np.arange(len(corpus.sizes)), np.arange(len(sizes))
        if options.shuffle:
            key = (options.seed, "any" if options.budget else epoch)
            self._blocks = _stratified(len(self._blocks), len(sizes), ("blocks", *key))
            order = permutation(len(sizes), ("windows", *key))
        self._ends = corpus.sizes[self._blocks].cumsum()
        self._stops = np.empty_like(sizes)
        self._stops[order] = sizes[order].cumsum()

    def blocks(self, window: int) -> Array:
        """The blocks that a window has examples of, in stored order."""
        blocks: Array = self._blocks[self._inside(window)]
        return blocks

    def load(self, window: int, lengths: Array | None = None) -> Window:
        """`lengths` are those of its `blocks`, for a caller that has read them already."""
        stop, inside = self._stops[window], self._inside(window)
        blocks, ends = self._blocks[inside], self._ends[inside]
        sizes = self._corpus.sizes[blocks]
        before, after = np.maximum(stop - self._sizes[window] - (ends - sizes), 0), np.maximum(ends - stop, 0)
        rows = ranges(sizes.cumsum() - sizes + before, sizes - before - after)
        lengths = (self._corpus.lengths(blocks) if lengths is None else lengths).take(rows)
        return Window(rows, lengths if self._limit is None else np.minimum(lengths, self._limit))

    def _inside(self, window: int) -> Array:
        stop = self._stops[window]
        inside = np.arange(
            self._ends.searchsorted(stop - self._sizes[window], "right"), self._ends.searchsorted(stop) + 1
        )
        return inside[np.argsort(self._blocks[inside])]


def _stratified(blocks: int, windows: int, key: Key) -> Array:
    """Shuffle blocks so that every window gets one from each stretch of the file, however that was sorted."""
    columns = max(1, min(windows, blocks))
    rows = -(-blocks // columns)
    grid = np.argsort(splitmix64(np.arange(rows * columns), key).reshape(rows, columns), axis=1)
    grid += np.arange(rows)[:, None] * columns
    order: Array = grid[permutation(rows, ("rows", *key))].T.ravel()
    return order[order < blocks]
