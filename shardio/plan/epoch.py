"""One epoch: the batches that one worker of one rank delivers, and when."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, filterfalse
from math import gcd
from typing import NamedTuple, TypeVar

import numpy as np

from shardio.format.chunk import Array, ranges
from shardio.plan.deal import Deal, Piece, first_deal, in_runs, remainder
from shardio.plan.layout import Layout, Windows
from shardio.plan.packing import arrange_packed
from shardio.plan.tail import Tail, pooled_share, split_tail
from shardio.plan.window import EXACT_BELOW, arrange, longest_first

T = TypeVar("T")


class Job(NamedTuple):
    """Batches of one window, as (start, stop) pieces, and the turns at which their reader delivers them."""

    window: int
    pieces: Array
    turns: Sequence[int]
    filler: bool = False


class Selection(NamedTuple):
    """A job's examples in order of delivery: `rows` of its blocks laid end to end, in batches of `sizes`."""

    rows: Array
    lengths: Array
    sizes: Array


class Epoch:
    """A pure function of its arguments. `history` holds the (ranks, steps) that already ran on other ranks."""

    def __init__(self, layout: Layout, number: int, world: int, history: Sequence[tuple[int, int]] = ()) -> None:
        self.layout, self.number, self.world = layout, number, world
        self._windows = Windows(layout, number)
        self.draw = self._windows.draw
        options = layout.options
        self._deal = first_deal(layout, number)
        worlds = [ranks for ranks, _ in history] + [world]
        for stage, (ranks, steps) in enumerate(history):
            done = steps * ranks
            if steps >= self._steps(ranks):
                rest = remainder(self._deal, self._deal.total, [])
            else:
                rest = remainder(self._deal, done, [piece for piece in self._tail(ranks).splits if piece.slot < done])
            key = ("steps", options.seed, number, stage) if options.shuffle else None
            self._deal = rest if options.lanes and options.shuffle else in_runs(rest, worlds[stage + 1], key)
        self.steps = self._steps(world)

    def jobs(self, rank: int, start: int = 0, every: int = 1, *, pooled: bool = False) -> Iterator[Job]:
        """The jobs for steps `start`, `start + every` and so on, which are turns 0, 1 and so on.

        With `pooled` the last step is an even share of its examples, and may take several turns.
        """
        deal, world = self._deal, self.world
        pooled = pooled and world > 1 and not self.layout.options.drop_last
        tail = Tail() if pooled else self._tail(world)
        origin, hop, last_step = start * world + rank, every * world, (self.steps - 1) * world
        yield from _strand_jobs(deal, origin, hop, last_step if pooled else last_step + world, tail.stops)

        turn, missed = divmod(last_step + rank - origin, hop)
        if missed or turn < 0:
            return
        ends: list[tuple[Piece, bool]] = []
        if pooled:
            ends = pooled_share(deal.between(last_step, deal.total), rank, world)
        elif (extra := last_step + rank - deal.total) >= 0:
            ends = [([*tail.splits, *tail.fillers][extra], extra >= len(tail.splits))]
        for offset, (piece, filler) in enumerate(ends):
            yield Job(piece.window, np.array([piece[2:]]), [turn + offset], filler)

    def blocks(self, job: Job) -> Array:
        return self._windows.blocks(job.window)

    def select(self, job: Job, lengths: Array | None = None) -> Selection:
        """Find a job's examples. Needs only the `lengths` of its blocks, which it reads if they are not given."""
        options = self.layout.options
        rows, lengths = self._windows.load(job.window, lengths)
        sizes = job.pieces[:, 1] - job.pieces[:, 0]
        order_of = arrange_packed if options.pack_to and options.shuffle else arrange
        picked = order_of(lengths, options, job.window, self.number).take(ranges(job.pieces[:, 0], sizes))
        rows, lengths = rows.take(picked), lengths.take(picked)
        if options.sorts_rows:
            # From buckets, short examples are in order already, and behind any long ones of their batch.
            loose = np.flatnonzero(lengths >= EXACT_BELOW * options.bucket)
            order = loose[longest_first(lengths[loose], np.diff(loose.searchsorted(sizes.cumsum()), prepend=0))]
            rows[loose], lengths[loose] = rows[order], lengths[order]
        return Selection(rows, lengths, sizes)

    def _steps(self, world: int) -> int:
        return self.layout.options.steps(self._deal.total, world)

    def _tail(self, world: int) -> Tail:
        layout, options = self.layout, self.layout.options
        if options.drop_last:
            return Tail()
        own = options.shuffle and not options.lanes and layout.lanes > 1
        return split_tail(self._deal, world, can_split=layout.batches < layout.examples, own=own)


def _strand_jobs(deal: Deal, origin: int, hop: int, end: int, stops: dict[int, int]) -> Iterator[Job]:
    """The pieces in slots `origin`, `origin + hop` and so on before `end`, strand by strand as they begin."""
    meets = ((origin - deal.first) % gcd(deal.stride, hop) == 0) & (deal.before(origin) < deal.count)
    strands = np.flatnonzero(meets)
    split = np.array(list(stops), np.int64)
    for strand in strands[np.argsort(deal.first[strands])].tolist():
        slots = deal.slots(strand)
        mine = (slots >= origin) & (slots < end) & ((slots - origin) % hop == 0)
        if mine.any():
            slots, pieces = slots[mine], deal.pieces(strand)[mine]
            for index in np.flatnonzero(np.isin(slots, split)).tolist():
                pieces[index, 1] = stops[int(slots[index])]
            yield Job(int(deal.window[strand]), pieces, ((slots - origin) // hop).tolist())


def in_turn(jobs: Iterable[tuple[Job, Iterator[T]]]) -> Iterator[T]:
    """Interleave the items of lazy iterators, one for each job. Each is dropped, with its window, after its last."""
    return chain.from_iterable(_stretches(jobs))


def _stretches(jobs: Iterable[tuple[Job, Iterator[T]]]) -> Iterator[Iterator[T]]:
    """Each time a job is added, the turns that have no gap before them."""
    due: dict[int, Iterator[T]] = {}
    turn = 0
    for job, items in jobs:
        due.update(dict.fromkeys(job.turns, items))
        gap = next(filterfalse(due.__contains__, count(turn)))
        yield map(next, map(due.pop, range(turn, gap)))
        turn = gap
