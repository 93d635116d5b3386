"""Deal batches to numbered slots. With W ranks, rank r takes slot `step * W + r`.

A batch is a piece: a (start, stop) range of an arranged window. A deal is a list of strands, each of which gives the
pieces of one window to evenly spaced slots, so no list of all the batches is ever made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardio.format.chunk import Array
from shardio.plan.layout import Layout
from shardio.plan.randomness import Key, permutation, splitmix64


class Piece(NamedTuple):
    slot: int
    window: int
    start: int
    stop: int


@dataclass(frozen=True)
class Deal:
    """Strand s fills `count[s]` slots, `stride` apart from `first[s]`, with `pieces(s)` of `window[s]`."""

    window: Array
    first: Array
    count: Array
    stride: int
    pieces: Callable[[int], Array]

    @property
    def total(self) -> int:
        return int(self.count.sum())

    def slots(self, strand: int) -> Array:
        slots: Array = self.first[strand] + self.stride * np.arange(self.count[strand])
        return slots

    def before(self, slot: int) -> Array:
        """How many slots of each strand come before this one."""
        counts: Array = np.clip(-((self.first - slot) // self.stride), 0, self.count)
        return counts

    def between(self, start: int, stop: int) -> list[Piece]:
        skipped, reached = self.before(start), self.before(stop)
        found = []
        for strand in np.flatnonzero(skipped < reached).tolist():
            inside = slice(skipped[strand], reached[strand])
            for slot, piece in zip(
                self.slots(strand)[inside].tolist(), self.pieces(strand)[inside].tolist(), strict=True
            ):
                found.append(Piece(slot, int(self.window[strand]), *piece))
        return sorted(found)


def first_deal(layout: Layout, epoch: int) -> Deal:
    """Round after round; within a round the lanes take turns."""
    options, (rounds, lanes) = layout.options, layout.counts.shape
    window = np.arange(rounds * lanes).reshape(rounds, lanes)
    if options.budget and options.shuffle:  # the windows never change, so change who reads them, and when
        mixed = np.argsort(splitmix64(window, ("lanes", options.seed, epoch)), axis=1)
        window = np.take_along_axis(window, mixed, 1)[permutation(rounds, ("rounds", options.seed, epoch))]
        window = np.take_along_axis(window, np.argsort(-layout.counts.ravel()[window], axis=1, kind="stable"), 1)
    count = layout.counts.ravel()[window]
    totals = count.sum(axis=1)
    first = ((totals.cumsum() - totals)[:, None] + np.arange(lanes)).ravel()
    together = lanes if options.lanes else layout.world  # given lanes promise an order that ignores the ranks

    def pieces(strand: int) -> Array:
        bounds = layout.bounds(int(deal.window[strand]))
        found = np.column_stack([bounds[:-1], bounds[1:]])
        if options.shuffle:
            # The short batch keeps the last slot, where a DataLoader that forms batches itself expects it.
            free = len(found) - int(not options.budget and bounds[-1] % options.run > 0)
            found[:free] = _by_step(found[:free], deal.slots(strand)[:free] // together, ("steps", options.seed, epoch))
        return found

    deal = Deal(window.ravel(), first, count.ravel(), lanes, pieces)
    return deal


def remainder(deal: Deal, done: int, leftovers: Sequence[Piece]) -> Deal:
    """The slots from `done` on, numbered from 0, and then the `leftovers` of batches that were split before it."""
    used = deal.before(done)
    left = np.flatnonzero(used < deal.count)

    def pieces(strand: int) -> Array:
        if strand < len(left):
            return deal.pieces(int(left[strand]))[used[left[strand]] :]
        return np.array([leftovers[strand - len(left)][2:]])

    extra = np.arange(len(leftovers))
    return Deal(
        np.append(deal.window[left], np.array([piece.window for piece in leftovers], np.int64)),
        np.append((deal.first + used * deal.stride - done)[left], deal.total - done + extra),
        np.append((deal.count - used)[left], np.ones_like(extra)),
        deal.stride,
        pieces,
    )


def in_runs(deal: Deal, world: int, key: Key | None) -> Deal:
    """List the batches window by window and give each rank one run of the list, shuffled if there is a key.

    Taking every W-th slot of a deal made for other ranks would have each rank decode most lanes.
    """
    # In stored order, what was left of a split batch comes before the rest of its window.
    within = [0 if key else deal.pieces(strand)[0, 0] for strand in range(len(deal.window))]
    order = np.lexsort((np.array(within), deal.window))
    strand_starts = deal.count[order].cumsum() - deal.count[order]
    each, more = divmod(deal.total, world)
    run_starts = np.arange(world) * each + np.minimum(np.arange(world), more)
    cuts = np.union1d(strand_starts, np.append(run_starts, deal.total))
    starts, count = cuts[:-1], np.diff(cuts)
    parent, rank = strand_starts.searchsorted(starts, "right") - 1, run_starts.searchsorted(starts, "right") - 1

    def pieces(strand: int) -> Array:
        skip = starts[strand] - strand_starts[parent[strand]]
        found = deal.pieces(int(order[parent[strand]]))[skip : skip + count[strand]]
        found = found[np.argsort(found[:, 0])]
        return found if key is None else _by_step(found, runs.slots(strand) // world, key)

    runs = Deal(deal.window[order[parent]], (starts - run_starts[rank]) * world + rank, count, world, pieces)
    return runs


def _by_step(pieces: Array, steps: Array, key: Key) -> Array:
    """Give pieces, widest first, to slots in the order of a random number that each step draws.

    Every window uses the same numbers, so widths come in random order and yet are alike on all ranks in a step.
    """
    dealt = np.empty_like(pieces)
    dealt[np.argsort(splitmix64(steps, key), kind="stable")] = pieces
    return dealt
