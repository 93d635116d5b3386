"""Fetch what the plan will need next, while earlier work is being done."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from shardio.format.chunk import Array
from shardio.read.store import Store
from shardio.storage.fetch import Request

T = TypeVar("T")
# A rank begins up to 4 windows at once, so that many must be on their way, and more where they are small.
_LEAST_JOBS, _MOST_JOBS, _MOST_GIVEN = 4, 16, 64
_LEAST_BYTES, _MOST_BYTES = 8 << 20, 64 << 20


class BlockRequest(NamedTuple):
    """The pages of these blocks, which rise, and their frames in these columns."""

    store: Store
    blocks: Array
    columns: Sequence[str]


class Fetched(NamedTuple, Generic[T]):
    """An item of `fetch_ahead`, and whether any of its bytes had to be downloaded."""

    item: T
    is_downloading: bool


def fetch_ahead(jobs: Iterable[T], wants: Callable[[T], Iterable[BlockRequest]]) -> Iterator[Fetched[T]]:
    """The jobs, as they come, and whether each needed a download. A local disk is read on demand.

    The bytes are kept while this iterator is, and closing or dropping it cancels what is still to come.
    """
    coming: deque[tuple[T, set[Request]]] = deque()
    given: list[set[Request]] = []  # a job may be read long after it was handed out

    def give() -> Fetched[T]:
        job, requests = coming.popleft()
        given[:] = [earlier for earlier in given[-_MOST_GIVEN:] if any(request.unread for request in earlier)]
        while _bytes(given) > _MOST_BYTES:
            del given[0]
        given.append(requests)
        return Fetched(job, bool(requests))

    try:
        remote = False
        for number, job in enumerate(jobs):
            wanted = [want for want in wants(job) if want.store.folder.remote]
            remote = remote or bool(wanted)
            coming.append((job, {each for want in wanted for each in want.store.fetch(want.blocks, want.columns)}))
            # The first job goes out alone: nothing competes with the first batch, and a peek costs one window.
            while coming and not (remote and number and _has_room([requests for _, requests in coming])):
                yield give()
        while coming:
            yield give()
    finally:  # a traceback can keep this frame alive
        coming.clear()
        given.clear()


def fetch_blocks_ahead(store: Store, columns: Sequence[str], batches: Iterable[Array]) -> Iterator[Array]:
    """`fetch_ahead`, where each job is some blocks of one store."""
    return (blocks for blocks, _ in fetch_ahead(batches, lambda blocks: [BlockRequest(store, blocks, columns)]))


def _has_room(coming: Sequence[set[Request]]) -> bool:
    size = _bytes(coming)
    return len(coming) <= _MOST_JOBS and size < (_MOST_BYTES if len(coming) <= _LEAST_JOBS else _LEAST_BYTES)


def _bytes(jobs: Iterable[set[Request]]) -> int:
    return sum(request.bytes for requests in jobs for request in requests)
