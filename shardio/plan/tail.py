"""The last step of an epoch, where there are seldom exactly as many batches as ranks."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise

from shardio.plan.deal import Deal, Piece


@dataclass
class Tail:
    """What fills the last step. Each of the `splits` is cut from the end of the batch in its `slot`."""

    stops: dict[int, int] = field(default_factory=dict)  # where the batches that were split now end, by slot
    splits: list[Piece] = field(default_factory=list)
    fillers: list[Piece] = field(default_factory=list)


def split_tail(deal: Deal, world: int, *, can_split: bool, own: bool) -> Tail:
    """Split the last step's batches, then earlier ones. Only when all are single examples, repeat some.

    With `own`, a rank that has no last batch halves its batch before, and so reads no other rank's window.
    """
    tail, wanted = Tail(), -deal.total % world
    if not wanted:
        return tail
    start = deal.total - deal.total % world
    before = deal.between(start - wanted, start) if own and start else []
    if before and all(piece.stop - piece.start > 1 for piece in before):
        tail.splits = [piece._replace(start=(piece.start + piece.stop + 1) // 2) for piece in before]
        tail.stops = {piece.slot: piece.start for piece in tail.splits}
        return tail
    last = donors = deal.between(start, deal.total)
    reach = world
    while can_split:
        for piece, parts in _share_out(donors, wanted - len(tail.splits)):
            size = piece.stop - piece.start
            cuts = [piece.stop - size * left // parts for left in range(parts - 1, -1, -1)]
            tail.stops[piece.slot] = cuts[0]
            tail.splits += [piece._replace(start=a, stop=b) for a, b in pairwise(cuts)]
        if len(tail.splits) == wanted or not start:
            break
        donors, start, reach = deal.between(max(start - reach, 0), start), max(start - reach, 0), reach * 2
    tail.fillers = [piece._replace(stop=piece.start + 1) for piece in islice(cycle(last), wanted - len(tail.splits))]
    return tail


def _share_out(pieces: list[Piece], cuts: int) -> Iterator[tuple[Piece, int]]:
    """Into how many parts to cut which pieces, so that the largest part is smallest."""
    heap = [(float(piece.start - piece.stop), -piece.slot, 1, piece) for piece in pieces]
    heapq.heapify(heap)
    while cuts and heap[0][0] < -1:
        _, slot, parts, piece = heap[0]
        heapq.heapreplace(heap, ((piece.start - piece.stop) / (parts + 1), slot, parts + 1, piece))
        cuts -= 1
    return ((piece, parts) for piece, parts in sorted((piece, parts) for _, _, parts, piece in heap) if parts > 1)


def pooled_share(last: list[Piece], rank: int, world: int) -> list[tuple[Piece, bool]]:
    """One rank's even share of the last step's examples, as (piece, is a repeat).

    A DataLoader that forms batches itself would join split ones again, so there all ranks get equally many examples.
    """
    each, more = divmod(sum(piece.stop - piece.start for piece in last), world)
    start, count = rank * each + min(rank, more), each + (rank < more)
    share = []
    for piece in last:
        low, high = max(piece.start + start, piece.start), min(piece.start + start + count, piece.stop)
        if low < high:
            share.append((piece._replace(start=low, stop=high), False))
        start -= piece.stop - piece.start
    if 0 < more <= rank:
        share.append((last[0]._replace(stop=last[0].start + 1), True))
    return share
