"""Puts the batches of all ranks in one global order.

The places in that order are called slots. With W ranks, rank r delivers slot `step * W + r`. The order is described
window by window, so no list of all the batches is ever made, and a billion examples are planned in a second.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import numpy as np

from shardio.format.chunk import Array
from shardio.plan.layout import EpochLayout
from shardio.plan.randomness import Key, permutation, splitmix64


class BatchRange(NamedTuple):
    """The batch in one slot: the examples from `start` to `stop` in a window's order."""

    slot: int
    window: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class SlotTable:
    """Says which batch is in which slot. Each entry fills evenly spaced slots with batches of one window."""

    window: Array  # The window of each entry.
    first: Array  # The first slot of each entry.
    count: Array  # The number of slots that each entry fills.
    stride: int  # The distance between the slots of one entry.
    # Returns the (start, stop) of an entry's batches, in the order of their slots, as [count, 2].
    bounds: Callable[[int], Array]

    @property
    def total(self) -> int:
        """The number of slots."""
        return int(self.count.sum())

    def slots(self, entry: int) -> Array:
        """Return the slots that an entry fills."""
        slots: Array = self.first[entry] + self.stride * np.arange(self.count[entry])
        return slots

    def count_before(self, slot: int) -> Array:
        """Return how many slots of each entry come before this one."""
        counts: Array = np.clip(-((self.first - slot) // self.stride), 0, self.count)
        return counts

    def between(self, start: int, stop: int) -> list[BatchRange]:
        """Return the batches in the slots from `start` to `stop`."""
        skipped, reached = self.count_before(start), self.count_before(stop)
        batches = []
        for entry in np.flatnonzero(skipped < reached).tolist():
            inside = slice(skipped[entry], reached[entry])
            slots, bounds = self.slots(entry)[inside].tolist(), self.bounds(entry)[inside].tolist()
            for slot, (first, last) in zip(slots, bounds, strict=True):
                batches.append(BatchRange(slot, int(self.window[entry]), first, last))
        return sorted(batches)


def assign_slots(layout: EpochLayout, epoch: int) -> SlotTable:
    """Return the order of a whole epoch: round after round, with the lanes taking turns within a round."""
    options = layout.options
    rounds, lanes = layout.window_batches.shape
    batches_of = layout.window_batches.ravel()
    windows = np.arange(rounds * lanes).reshape(rounds, lanes)
    if options.budget and options.shuffle:
        # A budget's windows never change, so the epoch changes their lanes and rounds. The largest stay first.
        windows = np.take_along_axis(windows, np.argsort(splitmix64(windows, ("lanes", options.seed, epoch))), 1)
        windows = windows[permutation(rounds, ("rounds", options.seed, epoch))]
        windows = np.take_along_axis(windows, np.argsort(-batches_of[windows], kind="stable"), 1)
    round_totals = batches_of[windows].sum(axis=1)
    first = (round_totals.cumsum() - round_totals)[:, None] + np.arange(lanes)
    # If the user gave `lanes`, the order must not depend on the number of ranks.
    slots_per_step = lanes if options.lanes else layout.world_size

    def bounds(entry: int) -> Array:
        cuts = layout.batch_bounds(int(table.window[entry]))
        batches = np.column_stack([cuts[:-1], cuts[1:]])
        if options.shuffle:
            # A short batch keeps the last slot, where a DataLoader that forms the batches itself expects it.
            has_short_batch = not options.budget and cuts[-1] % options.planned_batch_size > 0
            movable = slice(len(batches) - int(has_short_batch))
            steps = table.slots(entry)[movable] // slots_per_step
            batches[movable] = _shuffle_by_step(batches[movable], steps, ("steps", options.seed, epoch))
        return batches

    table = SlotTable(windows.ravel(), first.ravel(), batches_of[windows].ravel(), lanes, bounds)
    return table


def skip_slots(table: SlotTable, done: int, leftovers: Sequence[BatchRange]) -> SlotTable:
    """Return the slots from `done` on, numbered from 0, followed by the leftovers of batches that were split."""
    used = table.count_before(done)
    kept = np.flatnonzero(used < table.count)

    def bounds(entry: int) -> Array:
        if entry < len(kept):
            return table.bounds(int(kept[entry]))[used[kept[entry]] :]
        leftover = leftovers[entry - len(kept)]
        return np.array([[leftover.start, leftover.stop]])

    extra = np.arange(len(leftovers))
    return SlotTable(
        window=np.append(table.window[kept], np.array([leftover.window for leftover in leftovers], np.int64)),
        first=np.append((table.first + used * table.stride - done)[kept], table.total - done + extra),
        count=np.append((table.count - used)[kept], np.ones_like(extra)),
        stride=table.stride,
        bounds=bounds,
    )


def reassign_slots(table: SlotTable, world_size: int, key: Key | None) -> SlotTable:
    """Share a table's batches among another number of ranks, and shuffle them if there is a key.

    The batches are listed window by window, and each rank gets one stretch of that list. If a rank simply took every
    Wth slot, it would have to decode most of the lanes.
    """
    entries = range(len(table.window))
    # In stored order, the leftover of a split batch must come before the rest of its window.
    first_examples = np.array([0 if key else table.bounds(entry)[0, 0] for entry in entries])
    listed = np.lexsort((first_examples, table.window))
    entry_starts = table.count[listed].cumsum() - table.count[listed]
    per_rank, extra = divmod(table.total, world_size)
    rank_starts = np.arange(world_size) * per_rank + np.minimum(np.arange(world_size), extra)

    # A new entry begins wherever an old entry or a rank's stretch begins.
    cuts = np.union1d(entry_starts, np.append(rank_starts, table.total))
    starts, counts = cuts[:-1], np.diff(cuts)
    parents = entry_starts.searchsorted(starts, "right") - 1
    ranks = rank_starts.searchsorted(starts, "right") - 1

    def bounds(entry: int) -> Array:
        skipped = starts[entry] - entry_starts[parents[entry]]
        batches = table.bounds(int(listed[parents[entry]]))[skipped : skipped + counts[entry]]
        batches = batches[np.argsort(batches[:, 0])]
        return batches if key is None else _shuffle_by_step(batches, reassigned.slots(entry) // world_size, key)

    first = (starts - rank_starts[ranks]) * world_size + ranks
    reassigned = SlotTable(table.window[listed[parents]], first, counts, world_size, bounds)
    return reassigned


def _shuffle_by_step(batches: Array, steps: Array, key: Key) -> Array:
    """Give batches, which come widest first, to their steps in the order of a random number that each step draws.

    Every window uses the same numbers, so the widths are random over the steps and yet alike on all ranks in one step.
    """
    shuffled = np.empty_like(batches)
    shuffled[np.argsort(splitmix64(steps, key), kind="stable")] = batches
    return shuffled


@dataclass
class LastStep:
    """The batches for those ranks that have no slot left in an epoch's last step."""

    # Batches that are cut from the end of the batch in their `slot`.
    splits: list[BatchRange] = field(default_factory=list)
    new_stops: dict[int, int] = field(default_factory=dict)  # Where the batches that were cut now end, by slot.
    # Repeats of single examples, for when nothing is left to cut.
    fillers: list[BatchRange] = field(default_factory=list)


def fill_last_step(table: SlotTable, world_size: int, *, can_split: bool, own_lanes: bool) -> LastStep:
    """Split batches until every rank has one for the last step: first that step's batches, and then earlier ones.

    With `own_lanes`, a rank that has no batch for the last step splits its own previous batch in two, so that it need
    not decode another rank's window.
    """
    result = LastStep()
    missing = -table.total % world_size
    if not missing:
        return result
    start = table.total - table.total % world_size

    previous = table.between(start - missing, start) if own_lanes and start else []
    if previous and all(batch.size > 1 for batch in previous):
        result.splits = [batch._replace(start=(batch.start + batch.stop + 1) // 2) for batch in previous]
        result.new_stops = {split.slot: split.start for split in result.splits}
        return result

    last_batches = donors = table.between(start, table.total)
    reach = world_size
    while can_split:
        for batch, pieces in _count_pieces(donors, missing - len(result.splits)):
            cuts = [batch.stop - batch.size * later // pieces for later in reversed(range(pieces))]
            result.new_stops[batch.slot] = cuts[0]
            result.splits += [batch._replace(start=first, stop=last) for first, last in pairwise(cuts)]
        if len(result.splits) == missing or not start:
            break
        earlier = max(start - reach, 0)
        donors = table.between(earlier, start)
        start = earlier
        reach *= 2
    repeated = islice(cycle(last_batches), missing - len(result.splits))
    result.fillers = [batch._replace(stop=batch.start + 1) for batch in repeated]
    return result


def _count_pieces(batches: list[BatchRange], cuts: int) -> list[tuple[BatchRange, int]]:
    """Return the batches to cut, each with its number of pieces, so that the largest piece is as small as can be."""
    # The heap's top is the batch with the largest pieces, and among equals the one in the latest slot.
    heap = [(-float(batch.size), -batch.slot, 1, batch) for batch in batches]
    heapq.heapify(heap)
    while cuts and heap[0][0] < -1:
        _, _, pieces, batch = heap[0]
        heapq.heapreplace(heap, (-batch.size / (pieces + 1), -batch.slot, pieces + 1, batch))
        cuts -= 1
    return sorted((batch, pieces) for _, _, pieces, batch in heap if pieces > 1)


def share_examples(batches: list[BatchRange], rank: int, world_size: int) -> LastStep:
    """Return one rank's even share of the examples in the last step's batches, with a filler if it has one too few.

    This is for a DataLoader that forms the batches itself. It would join split batches again, so all its ranks must
    get equally many examples.
    """
    per_rank, extra = divmod(sum(batch.size for batch in batches), world_size)
    skip = rank * per_rank + min(rank, extra)
    count = per_rank + int(rank < extra)
    share = LastStep()
    for batch in batches:
        start, stop = batch.start + max(skip, 0), min(batch.start + skip + count, batch.stop)
        if start < stop:
            share.splits.append(batch._replace(start=start, stop=stop))
        skip -= batch.size
    if 0 < extra <= rank:
        share.fillers.append(batches[0]._replace(stop=batches[0].start + 1))
    return share
