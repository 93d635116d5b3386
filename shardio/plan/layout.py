"""Divides the data into windows: how many there are, how large each is, and which examples it holds in an epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardio.format.chunk import Array
from shardio.kernels import ranges
from shardio.plan.batching import cut_by_budget, split_largest
from shardio.plan.options import PlanOptions
from shardio.plan.randomness import Key, permutation, splitmix64

# Padding falls with the number of batches in a window, and memory grows with its decoded bytes. By default a window is
# large enough for _WINDOW_BATCHES or for _WINDOW_TOKENS, within the limits on examples and bytes.
_WINDOW_BATCHES = 512
_WINDOW_TOKENS = 2_000_000
_WINDOW_EXAMPLES = 1 << 16
_WINDOW_BYTES = 32 << 20
_RANK_BYTES = 64 << 20  # This is the limit for all the lanes of one rank together.


@dataclass(frozen=True)
class LengthIndex:
    """All that the planner knows about the data."""

    block_examples: Array  # The number of examples in each block.
    block_bytes: Array  # The decoded size of each block, in the columns that will be read.
    tokens: int  # About how many tokens there are in all.
    lengths: Callable[[Array], Array]  # Returns the lengths of the examples in some blocks, end to end.
    # Returns the index of the nth sample, if some of the examples are a sample that changes by epoch.
    resample: Callable[[int], "LengthIndex"] | None = None


class EpochLayout:
    """The sizes of the windows and the bounds of their batches, which are the same in every epoch.

    An epoch is a series of rounds. In each round, one window of every lane is read, and their batches take turns.

    Attributes:
        window_examples: The examples in each window, as [rounds, lanes]. Windows are numbered row by row.
        window_batches: The batches in each window, in the same shape.
        batches: The batches of all ranks together, before any are split for the last step.
    """

    def __init__(self, index: LengthIndex, options: PlanOptions, world_size: int) -> None:
        self.index = index
        self.options = options
        self.world_size = world_size
        self.examples = int(index.block_examples.sum())
        self.bytes_per_example = max(float(index.block_bytes.sum()), 1) / max(self.examples, 1)

        # Windows are made of whole units. A unit is a batch, or under a budget a single example.
        unit = 1 if options.budget else options.planned_batch_size
        units = self.examples // unit if options.drop_last else -(-self.examples // unit)
        window_size = self._choose_window_size()
        self.lanes = max(1, min(self._choose_lanes(window_size), units))
        window_units = self._share_out(units, unit, window_size)

        # One window of the last round has the short batch, or the examples that are dropped.
        self.window_examples = window_units * unit
        last_lane = -1 if options.drop_last else (units - 1) % self.lanes
        self.window_examples[-1, last_lane] += self.examples - units * unit

        self.window_batches = window_units
        self._budget_bounds: list[Array] = []
        if options.budget and self.examples:
            self._budget_bounds = self._cut_all_windows()
            self.window_batches = np.array([len(bounds) - 1 for bounds in self._budget_bounds]).reshape(-1, self.lanes)
        self.batches = int(self.window_batches.sum())

    @cached_property
    def largest_batch(self) -> int:
        """The most examples in any batch."""
        sizes = (int(np.diff(bounds).max()) for bounds in self._budget_bounds)
        return max(sizes, default=self.options.planned_batch_size)

    def batch_bounds(self, window: int) -> Array:
        """Return where each batch begins in the window's order of examples, and where the last one ends."""
        if self._budget_bounds:
            return self._budget_bounds[window].astype(np.int64)
        multiples = np.arange(self.window_batches.flat[window] + 1) * self.options.planned_batch_size
        bounds: Array = np.minimum(multiples, self.window_examples.flat[window])
        return bounds

    def _choose_window_size(self) -> int:
        options = self.options
        mean_length = max(self.index.tokens / max(self.examples, 1), 1)
        batch_size = max(1, int(options.budget / mean_length)) if options.budget else options.planned_batch_size
        if options.window:
            return max(batch_size, options.window)
        wanted = min(_WINDOW_EXAMPLES, max(_WINDOW_TOKENS / mean_length, _WINDOW_BATCHES * batch_size))
        fitting = _WINDOW_BYTES / self.bytes_per_example
        # A budget can cut a batch from any window, however few examples fit in it.
        smallest = 1 if options.budget else batch_size
        return int(max(smallest, min(max(wanted, batch_size), fitting)))

    def _choose_lanes(self, window_size: int) -> int:
        """Return as many lanes as have a full window each, so that ranks and workers decode different blocks."""
        options, world_size = self.options, self.world_size
        if options.lanes:
            return options.lanes if options.shuffle else 1
        choices = [lanes for lanes in range(1, world_size + 1) if world_size % lanes == 0]
        for per_rank in (2, 4):
            if options.shuffle and per_rank * window_size * self.bytes_per_example <= _RANK_BYTES:
                choices.append(world_size * per_rank)
        return max((lanes for lanes in choices if lanes * window_size <= self.examples), default=1)

    def _share_out(self, units: int, unit: int, window_size: int) -> Array:
        """Return the units in each window. The first few lanes have one more than the rest, in the last round."""
        units_per_lane, extra = divmod(units, self.lanes)
        rounds = max(1, min(self.examples // (self.lanes * window_size), units_per_lane))
        round_bounds = np.arange(rounds + 1) * units_per_lane // rounds
        if not self.options.shuffle and not self.options.window and units:
            # In stored order a window is no fair sample, so a round also ends wherever it reaches the limit in bytes.
            sizes = self.index.block_examples
            multiples = self.index.block_bytes.cumsum() // (2 * self.lanes * _WINDOW_BYTES)
            first_examples = (sizes.cumsum() - sizes)[np.unique(multiples, return_index=True)[1]]
            round_bounds = np.union1d(round_bounds, first_examples // (unit * self.lanes))
        window_units = np.diff(round_bounds)[:, None].repeat(self.lanes, axis=1)
        window_units[-1, :extra] += 1
        return window_units

    def _cut_all_windows(self) -> list[Array]:
        """Read every length once. The windows of a round get equally many batches, so that ranks keep their lanes."""
        contents = WindowContents(self, epoch=0)
        all_bounds = []
        for first in range(0, self.window_examples.size, self.lanes):
            round_bounds = []
            for window in range(first, first + self.lanes):
                _, lengths = contents.examples(window, contents.index.lengths(contents.blocks(window)))
                round_bounds.append(cut_by_budget(lengths, self.options, window))
            batches = max(map(len, round_bounds)) - 1
            all_bounds += [split_largest(bounds, batches).astype(np.uint32) for bounds in round_bounds]
        return all_bounds


class WindowContents:
    """Which examples each window holds in one epoch.

    The blocks are put in a random order, and each window gets one stretch of their examples. Its first and last block
    may thus be shared with other windows.

    Attributes:
        sample: Which sample of a mixture the epoch reads.
        index: The index of that sample.
    """

    def __init__(self, layout: EpochLayout, epoch: int) -> None:
        options = layout.options
        self._truncate_at = options.truncate_at
        self._sizes = layout.window_examples.ravel()

        # A budget's batches are counted only once, so its windows are the same in every epoch.
        self.sample = epoch if options.shuffle and not options.budget else 0
        self.index = layout.index
        if self.sample and layout.index.resample:
            self.index = layout.index.resample(self.sample)

        blocks, windows = len(self.index.block_examples), len(self._sizes)
        self._block_order, window_order = np.arange(blocks), np.arange(windows)
        if options.shuffle:
            key = (options.seed, "any" if options.budget else epoch)
            self._block_order = _stratified_shuffle(blocks, windows, ("blocks", *key))
            window_order = permutation(windows, ("windows", *key))
        self._block_stops = self.index.block_examples[self._block_order].cumsum()
        self._window_stops = np.empty_like(self._sizes)
        self._window_stops[window_order] = self._sizes[window_order].cumsum()

    def blocks(self, window: int) -> Array:
        """Return the blocks from which a window has examples, in rising order."""
        blocks: Array = self._block_order[self._places(window)]
        return blocks

    def rows(self, window: int) -> Array:
        """Return the window's rows in its blocks laid end to end."""
        stop = self._window_stops[window]
        start = stop - self._sizes[window]
        places = self._places(window)
        block_stops = self._block_stops[places]
        sizes = self.index.block_examples[self._block_order[places]]
        before = np.maximum(start - (block_stops - sizes), 0)
        after = np.maximum(block_stops - stop, 0)
        return ranges(sizes.cumsum() - sizes + before, sizes - before - after)

    def examples(self, window: int, block_lengths: Array) -> tuple[Array, Array]:
        """Return the window's `rows` and their lengths after any truncation, given all the lengths in its blocks."""
        rows = self.rows(window)
        lengths = block_lengths.take(rows)
        return rows, lengths if self._truncate_at is None else np.minimum(lengths, self._truncate_at)

    def _places(self, window: int) -> Array:
        """Return where the window's blocks stand in the shuffled order, sorted by block."""
        stop = self._window_stops[window]
        first = self._block_stops.searchsorted(stop - self._sizes[window], "right")
        places = np.arange(first, self._block_stops.searchsorted(stop) + 1)
        return places[np.argsort(self._block_order[places])]


def _stratified_shuffle(blocks: int, windows: int, key: Key) -> Array:
    """Shuffle the blocks so that every window gets one from each stretch of the file, however that was sorted."""
    columns = max(1, min(windows, blocks))
    rows = -(-blocks // columns)
    grid = np.argsort(splitmix64(np.arange(rows * columns), key).reshape(rows, columns), axis=1)
    grid += np.arange(rows)[:, None] * columns
    order: Array = grid[permutation(rows, ("rows", *key))].T.ravel()
    return order[order < blocks]
