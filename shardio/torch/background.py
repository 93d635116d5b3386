"""The background threads of a `Loader`'s pass: one that prefetches batches, and some that decode windows.

They are not an executor's, for two reasons. An executor's threads hold up the interpreter's exit while they wait for a
server. And Ctrl-C can leave the lock of a Future held, whereas a SimpleQueue is safe from it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from shardio.parallel import cancel_io

# The thread wakes when half of the buffer is left, which must last while it decodes a round of windows.
_LEAST_SECONDS_AHEAD = 0.1


class _Group(Protocol):
    """Some batches, which can be handed over together or in parts."""

    size: int
    batch_bytes: int

    def split(self, size: int) -> tuple[Self, Self]: ...


T = TypeVar("T")
Group = TypeVar("Group", bound=_Group)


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
    """How many batches to hold ready at first and at most, and how many bytes they may take."""

    first: int
    most: int
    most_bytes: int = 64 << 20


class Prefetcher(Generic[Group]):
    """Runs an iterator over groups of batches in a background thread, a bounded way ahead of its consumer.

    It holds about `depth` batches ready. It doubles that depth whenever the consumer empties a full buffer, or takes
    half of one so quickly that the rest might not last.
    """

    def __init__(self, depth: PrefetchDepth) -> None:
        self.depth = depth.first  # Both threads may double this. If two doublings count as one, no harm is done.
        self.wait_seconds = 0.0
        self._most_depth = depth.most
        self._most_bytes = depth.most_bytes
        self._ready: SimpleQueue[Group | BaseException | None] = SimpleQueue()  # None or an error ends the groups.
        self._wake_producer: SimpleQueue[None] = SimpleQueue()
        # Each counter is written by one thread only, so they need no lock.
        self._made = self._made_bytes = 0
        self._taken = self._taken_bytes = 0
        self._is_sleeping = self._was_full = self._is_stopped = False

    def start(self, groups: Iterator[Group], threads: BackgroundThreads) -> None:
        threads.start("shardio-prefetch", lambda: self._produce(groups))

    def __iter__(self) -> Iterator[Group]:
        """Yield the groups. An error is raised in its turn, after the groups that were made before it."""
        while True:
            group = self._wait() if self._ready.empty() else self._ready.get()
            if group is None or isinstance(group, BaseException):
                break
            self._taken += group.size
            self._taken_bytes += group.size * group.batch_bytes
            if self._is_sleeping and self._is_half_empty():
                self._wake_producer.put(None)
            yield group
        if group is not None and not self._is_stopped:
            raise group

    def stop(self) -> None:
        """Make the thread end after the group that it is making."""
        self._is_stopped = True
        self._wake_producer.put(None)

    def discard_items(self) -> None:
        """After `stop`, free the groups that will never be taken."""
        with suppress(Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put(None)  # A consumer in another thread may be waiting.

    def _wait(self) -> Group | BaseException | None:
        if self._was_full:
            self._deepen()
            self._was_full = False
        began = time.perf_counter()
        group = self._ready.get()
        self.wait_seconds += time.perf_counter() - began
        return group

    def _deepen(self) -> None:
        self.depth = min(2 * self.depth, self._most_depth)

    def _is_half_empty(self) -> bool:
        return (
            2 * (self._made - self._taken) <= self.depth
            and 2 * (self._made_bytes - self._taken_bytes) <= self._most_bytes
        )

    def _produce(self, groups: Iterator[Group]) -> None:
        try:
            for group in groups:
                # The consumer reports its progress once for each group, so a group may fill only part of the buffer.
                while group.size > 1 and group.size > (most := self._most_in_group(group)) and not self._is_stopped:
                    first, group = group.split(most)
                    self._hand_over(first)
                self._hand_over(group)
                if self._is_stopped:
                    break
        except BaseException as error:
            self._ready.put(error)
        else:
            self._ready.put(None)

    def _most_in_group(self, group: Group) -> int:
        return max(1, min(self.depth // 4, self._most_bytes // 8 // max(group.batch_bytes, 1)))

    def _hand_over(self, group: Group) -> None:
        self._made += group.size
        self._made_bytes += group.size * group.batch_bytes
        is_full = self._made - self._taken >= self.depth or self._made_bytes - self._taken_bytes >= self._most_bytes
        self._ready.put(group)
        if is_full:  # Sleeping until half is gone lets the thread wake seldom, and then do a longer run of work.
            self._was_full = self._is_sleeping = True
            began = time.perf_counter()
            while not (self._is_stopped or self._is_half_empty()):
                self._wake_producer.get()
            if not self._is_stopped and time.perf_counter() - began < _LEAST_SECONDS_AHEAD:
                self._deepen()
            self._is_sleeping = False
