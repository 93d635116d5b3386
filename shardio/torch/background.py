"""The background threads of a `Loader`'s pass: one that prefetches batches, and some that decode windows.

They are not an executor's, for two reasons. An executor's threads hold up the interpreter's exit while they wait for a
server. And Ctrl-C can leave the lock of a Future held, whereas a SimpleQueue is safe from it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, Protocol, TypeVar

from shardio.parallel import cancel_io

_MOST_PREFETCH_BYTES = 64 << 20


class _HasSize(Protocol):
    @property
    def batch_bytes(self) -> int: ...


T = TypeVar("T")
Item = TypeVar("Item", bound=_HasSize)


class BackgroundThreads:
    """Starts the threads of one pass, and ends them together."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._is_stopped = False

    def start(self, name: str, function: Callable[[], T]) -> Callable[[], T]:
        """Call a function in a new thread. Return a function that waits for its result, or raises its error."""
        outcome: SimpleQueue[list[T] | BaseException] = SimpleQueue()

        def run() -> None:
            try:
                outcome.put([function()])
            except BaseException as error:
                outcome.put(error)

        def wait() -> T:
            result = outcome.get()
            if isinstance(result, BaseException):
                raise result
            return result[0]

        thread = threading.Thread(target=run, name=name, daemon=True)
        self._threads = [*(other for other in self._threads if other.is_alive() or other.ident is None), thread]
        if self._is_stopped:
            cancel_io(thread)
        thread.start()
        return wait

    def stop(self) -> None:
        """Make the threads give up waiting for servers."""
        self._is_stopped = True
        for thread in self._threads:
            cancel_io(thread)

    def join(self) -> None:
        """Wait for the threads, including any that they start meanwhile."""
        caller = threading.current_thread()
        while running := [thread for thread in self._threads if thread.is_alive() and thread is not caller]:
            running[0].join()


class PrefetchDepth(NamedTuple):
    """How many items to hold ready at first and at most, and whether an item is cheap to make."""

    first: int
    most: int
    items_are_cheap: bool


class _Handover(NamedTuple, Generic[Item]):
    """Some items for the consumer, with their bytes. The last handover may carry the error that ended the items."""

    items: list[Item]
    size: int
    is_last: bool
    error: BaseException | None = None


class Prefetcher(Generic[Item]):
    """Runs an iterator in a background thread, a bounded way ahead of its consumer.

    It holds about `depth` items ready, and doubles that depth whenever the consumer empties a full buffer. Waking a
    thread costs more than making a cheap item, so those are handed over many at a time.
    """

    def __init__(self, depth: PrefetchDepth) -> None:
        self.depth = depth.first
        self.wait_seconds = 0.0
        self._limits = depth
        self._most_bytes = _MOST_PREFETCH_BYTES if depth.first < depth.most else float("inf")
        self._ready: SimpleQueue[_Handover[Item]] = SimpleQueue()
        self._wake_producer: SimpleQueue[None] = SimpleQueue()
        # Each counter is written by one thread only, so they need no lock.
        self._made = self._made_bytes = 0
        self._taken = self._taken_bytes = 0
        self._is_sleeping = self._was_full = self._is_stopped = False

    def start(self, items: Iterator[Item], threads: BackgroundThreads) -> None:
        threads.start("shardio-prefetch", lambda: self._produce(items))

    def __iter__(self) -> Iterator[Item]:
        """Yield the items. An error is raised in its turn, after the items that were made before it."""
        while True:
            if self._ready.empty() and self._was_full:
                self.depth = min(2 * self.depth, self._limits.most)
                self._was_full = False
            began = time.perf_counter()
            items, size, is_last, error = self._ready.get()
            self.wait_seconds += time.perf_counter() - began
            self._taken += len(items)
            self._taken_bytes += size
            if self._is_sleeping and self._is_half_empty():
                self._wake_producer.put(None)
            yield from items
            if error is not None and not self._is_stopped:
                raise error
            if is_last:
                return

    def stop(self) -> None:
        """Make the thread end after the items that it is making."""
        self._is_stopped = True
        self._wake_producer.put(None)

    def discard_items(self) -> None:
        """After `stop`, free the items that will never be taken."""
        with suppress(Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put(_Handover([], 0, True))  # A consumer in another thread may be waiting.

    def _is_half_empty(self) -> bool:
        return (
            2 * (self._made - self._taken) <= self.depth
            and 2 * (self._made_bytes - self._taken_bytes) <= self._most_bytes
        )

    def _produce(self, source: Iterator[Item]) -> None:
        count = 1  # The first item goes alone, so that it comes as soon as can be.
        while not self._is_stopped:
            items: list[Item] = []
            error = None
            try:
                items.extend(islice(source, count))
            except BaseException as caught:
                error = caught
            size = sum(map(attrgetter("batch_bytes"), items))
            self._made += len(items)
            self._made_bytes += size
            is_full = self._made - self._taken >= self.depth or self._made_bytes - self._taken_bytes >= self._most_bytes
            self._ready.put(_Handover(items, size, len(items) < count, error))
            if len(items) < count:
                return
            if self._limits.items_are_cheap:
                fitting = count * self._most_bytes / 8 / max(size, 1)
                count = max(1, int(min(2 * count, self.depth / 4, fitting)))
            if is_full:  # Sleeping until half is gone lets the thread wake seldom, and then do a longer run of work.
                self._was_full = self._is_sleeping = True
                while not (self._is_stopped or self._is_half_empty()):
                    self._wake_producer.get()
                self._is_sleeping = False
        self._ready.put(_Handover([], 0, True))
