"""The fetch stage: starts the downloads for work that comes later, while earlier work is being done."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from shardio.format.chunk import Array
from shardio.read.store import Store
from shardio.storage.ranges import Prefetch

T = TypeVar("T")
# A rank begins up to four windows at once, so that many must be on their way, and more of them if they are small.
_MIN_ITEMS_AHEAD, _MAX_ITEMS_AHEAD = 4, 16
_MIN_BYTES_AHEAD, _MAX_BYTES = 8 << 20, 64 << 20
_MAX_ITEMS_UNREAD = 64


class BlockRequest(NamedTuple):
    """Asks for the pages of some blocks, given in rising order, and for their frames in some columns."""

    store: Store
    blocks: Array
    columns: Sequence[str]


class Fetched(NamedTuple, Generic[T]):
    """An item of `fetch_ahead`, and whether any of its bytes had to be downloaded."""

    item: T
    is_downloading: bool


def fetch_ahead(items: Iterable[T], requests_of: Callable[[T], Iterable[BlockRequest]]) -> Iterator[Fetched[T]]:
    """Yield the items, while the blocks that the next few will need are being fetched.

    The bytes are kept for as long as this iterator is, and closing or dropping it cancels the downloads. If no store
    has a high latency, no item is taken early.
    """
    ahead: deque[tuple[T, set[Prefetch]]] = deque()
    unread: deque[set[Prefetch]] = deque(maxlen=_MAX_ITEMS_UNREAD)  # An item may be read long after it is yielded.

    def take_oldest() -> Fetched[T]:
        item, prefetches = ahead.popleft()
        still_unread = [earlier for earlier in unread if any(prefetch.unread for prefetch in earlier)]
        unread.clear()
        unread.extend(still_unread)
        while _total_size(unread) > _MAX_BYTES:
            unread.popleft()
        unread.append(prefetches)
        return Fetched(item, is_downloading=bool(prefetches))

    try:
        has_latency = False
        for number, item in enumerate(items):
            requests = list(requests_of(item))
            has_latency = has_latency or any(request.store.folder.high_latency for request in requests)
            ahead.append((item, _start(requests)))
            # The first item goes out alone, so nothing competes with the first batch, and a peek costs one window.
            looks_ahead = has_latency and number > 0
            while ahead and not (looks_ahead and _has_room([prefetches for _, prefetches in ahead])):
                yield take_oldest()
        while ahead:
            yield take_oldest()
    finally:  # A traceback can keep this frame alive, and with it the downloads.
        ahead.clear()
        unread.clear()


def fetch_blocks_ahead(store: Store, columns: Sequence[str], batches: Iterable[Array]) -> Iterator[Array]:
    """Like `fetch_ahead`, where each item is an array of blocks of one store."""
    return (fetched.item for fetched in fetch_ahead(batches, lambda blocks: [BlockRequest(store, blocks, columns)]))


def _start(requests: Iterable[BlockRequest]) -> set[Prefetch]:
    return {prefetch for store, blocks, columns in requests for prefetch in store.prefetch(blocks, columns)}


def _has_room(ahead: Sequence[set[Prefetch]]) -> bool:
    limit = _MAX_BYTES if len(ahead) <= _MIN_ITEMS_AHEAD else _MIN_BYTES_AHEAD
    return len(ahead) <= _MAX_ITEMS_AHEAD and _total_size(ahead) < limit


def _total_size(items: Iterable[set[Prefetch]]) -> int:
    return sum(prefetch.size for prefetches in items for prefetch in prefetches)
