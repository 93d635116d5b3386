"""Run an iterator in a background thread, a bounded way ahead of its consumer."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter

from shardio.storage.threads import dismiss
from shardio.torch.feed import Item

MOST_BYTES = 64 << 20
_FIRST_SLOW, _FIRST_QUICK = 8, 128  # quick items come in bursts, between which a round of windows is decoded
_MOST_QUICK = 256
_HASTY = 40e-6  # seconds for each item
_MOST_SLOW = 64  # the size of what a transform or a collate function makes is not known


class Prefetcher:
    """Holds about `depth` items and `most_bytes` at most, but always one item. With no depth given, it finds one.

    Items that are `quick` to make are handed over many at a time, since waking a thread costs more than one of them.
    A consumer that does next to nothing with them leaves no time to work in, and the two would only fight for the GIL.
    So if it finds its own depth, the thread stands by while the consumer is that hasty, and lets it make its own.
    """

    def __init__(self, items: Iterator[Item], depth: int | None, most_bytes: float, quick: bool) -> None:
        self.depth = depth or (_FIRST_QUICK if quick else _FIRST_SLOW)
        self.waited = 0.0
        self._items, self._adapts, self._most_bytes, self._quick = items, depth is None, most_bytes, quick
        self._ready: deque[tuple[list[Item], int]] = deque()
        self._count = self._bytes = 0  # of the items that are ready
        self._wanted = 1  # items to make at once
        self._hasty_until = 0.0  # a consumer that is back before this time is hasty
        self._lock = threading.RLock()  # entered itself: Ctrl-C can land in a Condition's __exit__, and leave it held
        self._changed = threading.Condition(self._lock)
        self._hasty = self._idle = self._was_full = self._stopped = self._ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._produce, name="shardio-prefetch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take(self) -> list[Item]:
        """The next items; none after the last. An error comes in its turn, after the items made before it."""
        began = time.perf_counter()
        with self._lock:
            self._hasty = self._quick and self._adapts and began < self._hasty_until
            if not self._ready:
                if self._adapts and self._was_full:  # the producer could keep up, but its buffer did not last
                    self.depth, self._was_full = min(2 * self.depth, _MOST_QUICK if self._quick else _MOST_SLOW), False
                if not self._hasty:
                    self._changed.notify_all()
                self._changed.wait_for(lambda: self._ready or self._ended or (self._hasty and self._idle))
                if not self._ready and not self._ended:
                    self._put(self._make())
                self.waited += time.perf_counter() - began
            if self._ready:
                items, size = self._ready.popleft()
                self._count, self._bytes = self._count - len(items), self._bytes - size
                if self._is_needed():
                    self._changed.notify_all()
                self._hasty_until = time.perf_counter() + len(items) * _HASTY
                return items
        if self._error and not self._stopped:
            raise self._error
        return []

    def stop(self) -> None:
        dismiss(self._thread)  # it may be waiting for a server that is down
        with self._lock:
            self._stopped = True
            self._changed.notify_all()

    def join(self, wait: bool) -> None:
        if wait and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        self._ready.clear()
        self._items = iter(())  # and with them the decoded windows

    def _is_needed(self) -> bool:
        """Half empty, so that the producer wakes seldom and then does a run of work."""
        return not self._hasty and 2 * self._count <= self.depth and 2 * self._bytes <= self._most_bytes

    def _produce(self) -> None:
        while not self._ended:
            made = self._make()
            with self._lock:
                self._put(made)
                full = self._count >= self.depth or self._bytes >= self._most_bytes
                self._was_full |= full
                self._idle = full or self._hasty
                self._changed.notify_all()
                if self._idle:
                    self._changed.wait_for(lambda: self._stopped or self._ended or self._is_needed())
                self._idle = False
                if self._stopped:
                    self._ended = True
                    self._changed.notify_all()

    def _make(self) -> list[Item]:
        made: list[Item] = []
        try:
            made.extend(islice(self._items, self._wanted))
        except BaseException as error:
            self._error = error
        return made

    def _put(self, made: list[Item]) -> None:
        size = sum(map(itemgetter(-1), made))
        if made:
            self._ready.append((made, size))
            self._count, self._bytes = self._count + len(made), self._bytes + size
        self._ended = len(made) < self._wanted
        if self._quick:
            most = min(_MOST_QUICK if self._hasty else self.depth / 4, len(made) * self._most_bytes / 8 / max(size, 1))
            self._wanted = max(1, int(min(2 * self._wanted, most)))
