"""The schedule of one epoch: which examples each reader delivers, in which batches and in which order.

A reader is a rank, or one DataLoader worker of a rank. It counts the batches that it delivers as turns 0, 1 and so on.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import gcd
from typing import NamedTuple

import numpy as np

from shardio.format.chunk import Array, gather
from shardio.plan.batching import order_examples, sort_batches
from shardio.plan.layout import EpochLayout, WindowContents
from shardio.plan.options import Batching, PlanOptions
from shardio.plan.remainder import Remainder
from shardio.plan.slots import LastStep, assign_slots, fill_last_step, reassign_slots, share_examples, skip_slots


class EpochPeriod(NamedTuple):
    """A stretch of an epoch that ran on one number of ranks, with one size of batches."""

    world_size: int
    steps: int
    batching: Batching | None = None  # This is None if the batches had the size that they have now.


class WindowTask(NamedTuple):
    """The batches that one reader delivers from one window."""

    window: int  # The window's number.
    blocks: Array  # The blocks that hold the window's examples, in rising order.
    bounds: Array  # The (start, stop) of each batch in the window's order of examples, as [batches, 2].
    turns: list[int]  # The reader's turn for each batch, in rising order.
    is_filler: bool = False  # Whether the batches are repeats that only keep the ranks in step.

    @property
    def sizes(self) -> Array:
        """The number of examples in each batch."""
        sizes: Array = self.bounds[:, 1] - self.bounds[:, 0]
        return sizes


class Selection(NamedTuple):
    """A task's examples in the order of delivery: their rows in its blocks laid end to end, and their lengths."""

    rows: Array
    lengths: Array


class EpochSchedule:
    """The batches of one epoch, as a pure function of the arguments.

    Args:
        layout: The layout for the number of ranks and the size of batches with which the epoch began.
        epoch: The epoch's number.
        world_size: The number of ranks that deliver what is left of it.
        history: The periods that have already run on other numbers of ranks, or with other sizes of batches.
        options: The options for what is left, if they are not the layout's.

    Attributes:
        layout: The layout of the batches that are left.
        steps: The steps that each rank takes after the history.
        sample: Which sample of a mixture the tasks' blocks refer to.
    """

    def __init__(
        self,
        layout: EpochLayout,
        epoch: int,
        world_size: int,
        history: Sequence[EpochPeriod] = (),
        options: PlanOptions | None = None,
    ) -> None:
        self.epoch = epoch
        self.world_size = world_size
        self._plan(layout, remainder=None)
        self.sample = self._contents.sample
        self._index = self._contents.index  # Tasks always refer to the blocks of this index.
        options = options or layout.options
        periods = [*history, EpochPeriod(world_size, 0)]
        for number, period in enumerate(history):
            following = periods[number + 1]
            is_finished = self._skip_period(period)
            if following.batching == period.batching:
                self._share_among(following.world_size, number)
            else:
                remainder = Remainder(self._index, () if is_finished else self._rows_left())
                new_options = options.with_batching(following.batching)
                self._plan(EpochLayout(remainder.index, new_options, following.world_size), remainder)
        self.steps = options.count_steps(self._table.total, world_size)

    def tasks(self, rank: int, start: int = 0, every: int = 1, *, even_examples: bool = False) -> Iterator[WindowTask]:
        """Yield the tasks for a rank's steps `start`, `start + every` and so on, in the order of their first turns.

        With `even_examples`, all ranks get equally many examples in the last step, which may then take several turns.
        """
        world_size = self.world_size
        even_examples = even_examples and world_size > 1 and not self.layout.options.drop_last
        first_slot = start * world_size + rank
        slot_stride = every * world_size
        last_step_start = (self.steps - 1) * world_size

        if even_examples:
            last_step = share_examples(self._table.between(last_step_start, self._table.total), rank, world_size)
            slots = range(first_slot, last_step_start, slot_stride)
        else:
            last_step = self._fill_last_step(world_size)
            slots = range(first_slot, last_step_start + world_size, slot_stride)
        yield from self._slot_tasks(slots, last_step.new_stops)

        own_steps = range(start, self.steps, every)
        if self.steps - 1 not in own_steps:
            return
        extras = [*last_step.splits, *last_step.fillers]
        if even_examples:
            own_extras = range(len(extras))
        else:  # The ranks whose slots lie past the end of the table take one extra batch each.
            past_end = last_step_start + rank - self._table.total
            own_extras = range(max(past_end, 0), past_end + 1)
        for turn, number in enumerate(own_extras, len(own_steps) - 1):
            batch = extras[number]
            bounds = np.array([[batch.start, batch.stop]])
            is_filler = number >= len(last_step.splits)
            yield WindowTask(batch.window, self._blocks(batch.window), bounds, [turn], is_filler)

    def select(self, task: WindowTask, block_lengths: Array) -> Selection:
        """Find a task's examples, given the lengths of all the examples in its blocks."""
        options = self.layout.options
        if self._remainder is None:
            rows, lengths = self._contents.examples(task.window, block_lengths)
        else:
            left = self._remainder.rows(task.blocks)
            rows, lengths = self._contents.examples(task.window, block_lengths.take(left))
            rows = left.take(rows)
        order = order_examples(lengths, options, task.window, self.epoch)
        picked = gather(order, np.ascontiguousarray(task.bounds[:, 0]), task.sizes)
        rows, lengths = rows.take(picked), lengths.take(picked)
        if options.sorts_rows:
            sort_batches(rows, lengths, task.sizes, bucketed=options.bucket)
        return Selection(rows, lengths)

    def read_lengths(self, task: WindowTask) -> Array:
        """Return the `block_lengths` for `select`, for a caller that does not decode the task's blocks."""
        return self._index.lengths(task.blocks)

    def _plan(self, layout: EpochLayout, remainder: Remainder | None) -> None:
        """Begin on a layout, which is that of the whole epoch or of a remainder of it."""
        self.layout = layout
        self._remainder = remainder
        self._contents = WindowContents(layout, self.epoch)
        self._table = assign_slots(layout, self.epoch)

    def _blocks(self, window: int) -> Array:
        blocks = self._contents.blocks(window)
        return blocks if self._remainder is None else self._remainder.blocks.take(blocks)

    def _skip_period(self, period: EpochPeriod) -> bool:
        """Remove the batches that a period delivered, and return whether it finished the epoch."""
        table = self._table
        is_finished = period.steps >= self.layout.options.count_steps(table.total, period.world_size)
        if is_finished:
            self._table = skip_slots(table, table.total, [])
        else:
            done = period.steps * period.world_size
            splits = self._fill_last_step(period.world_size).splits
            self._table = skip_slots(table, done, [split for split in splits if split.slot < done])
        return is_finished

    def _share_among(self, world_size: int, period_number: int) -> None:
        """Share the batches that are left after a period among another number of ranks."""
        options = self.layout.options
        if not options.shuffle:
            self._table = reassign_slots(self._table, world_size, None)
        elif not options.lanes:  # If the user gave `lanes`, the order must not depend on the number of ranks.
            self._table = reassign_slots(self._table, world_size, ("steps", options.seed, self.epoch, period_number))

    def _rows_left(self) -> Iterator[tuple[Array, Array]]:
        """Yield each window's blocks, and the rows in them that have not been delivered."""
        table, layout = self._table, self.layout
        entries = np.argsort(table.window).tolist()
        entries_of = {int(window): list(own) for window, own in groupby(entries, table.window.__getitem__)}
        for window, size in enumerate(layout.window_examples.ravel().tolist()):
            dropped = np.array([[layout.batch_bounds(window)[-1], size]])  # `drop_last` put these in no batch.
            bounds = np.concatenate([dropped, *map(table.bounds, entries_of.get(window, []))])
            task = WindowTask(window, self._blocks(window), bounds, [])
            if 0 < task.sizes.sum() < size:
                yield task.blocks, self.select(task, self.read_lengths(task)).rows
            elif task.sizes.any():  # The whole window is left, so its lengths need not be read.
                rows = self._contents.rows(window)
                yield task.blocks, rows if self._remainder is None else self._remainder.rows(task.blocks).take(rows)

    def _fill_last_step(self, world_size: int) -> LastStep:
        layout, options = self.layout, self.layout.options
        if options.drop_last:
            return LastStep()
        own_lanes = options.shuffle and not options.lanes and layout.lanes > 1
        return fill_last_step(self._table, world_size, can_split=layout.batches < layout.examples, own_lanes=own_lanes)

    def _slot_tasks(self, wanted: range, new_stops: dict[int, int]) -> Iterator[WindowTask]:
        """Yield one task for each entry of the table that fills some of the wanted slots."""
        table = self._table
        can_meet = (wanted.start - table.first) % gcd(table.stride, wanted.step) == 0
        entries = np.flatnonzero(can_meet & (table.count_before(wanted.start) < table.count))
        split_slots = np.array(list(new_stops), np.int64)
        # After a resume, or in a worker, an entry that begins later may have the earlier turn. So a task waits in a
        # heap until no entry that is still to come can precede it.
        waiting: list[tuple[int, WindowTask]] = []
        for entry in entries[np.argsort(table.first[entries])].tolist():
            while waiting and waiting[0][0] < table.first[entry]:
                yield heapq.heappop(waiting)[1]
            slots = table.slots(entry)
            is_wanted = (slots >= wanted.start) & (slots < wanted.stop) & ((slots - wanted.start) % wanted.step == 0)
            if not is_wanted.any():
                continue
            slots, bounds = slots[is_wanted], table.bounds(entry)[is_wanted]
            for place in np.flatnonzero(np.isin(slots, split_slots)).tolist():
                bounds[place, 1] = new_stops[int(slots[place])]
            window = int(table.window[entry])
            turns = ((slots - wanted.start) // wanted.step).tolist()
            heapq.heappush(waiting, (int(slots[0]), WindowTask(window, self._blocks(window), bounds, turns)))
        while waiting:
            yield heapq.heappop(waiting)[1]
