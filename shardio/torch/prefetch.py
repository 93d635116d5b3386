"""Run an iterator in a background thread, a bounded way ahead of its consumer."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter

from shardio.torch.feed import Item

MOST_BYTES = 64 << 20
_FIRST_DEPTH = 8
_MOST_QUICK = 256  # a consumer that outruns this is bound by the GIL, and a producer further ahead only contends for it
_MOST_SLOW = 64  # the size of what a transform or a collate function makes is not known
_running: weakref.WeakSet["Prefetcher"] = weakref.WeakSet()


class Prefetcher:
    """Holds about `depth` items and `most_bytes` at most, but always one item. With no depth given, it finds one.

    Items that are `quick` to make are handed over many at a time, since waking a thread costs more than one of them.
    """

    def __init__(self, items: Iterator[Item], depth: int | None, most_bytes: float, quick: bool) -> None:
        self.depth = depth or _FIRST_DEPTH
        self.waited = 0.0
        self._adapts, self._most_bytes, self._quick = depth is None, most_bytes, quick
        self._ready: deque[tuple[list[Item], int]] = deque()
        self._count = self._bytes = 0  # of the items that are ready
        self._changed = threading.Condition()
        self._was_full = self._stopped = self._ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._produce, args=(items,), name="shardio-prefetch", daemon=True)

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def take(self) -> list[Item]:
        """The next items; none after the last. An error comes in its turn, after the items made before it."""
        with self._changed:
            if not self._ready:
                if self._adapts and self._was_full:  # the producer could keep up, but its buffer did not last
                    self.depth, self._was_full = min(2 * self.depth, _MOST_QUICK if self._quick else _MOST_SLOW), False
                began = time.perf_counter()
                self._changed.wait_for(lambda: self._ready or self._ended)
                self.waited += time.perf_counter() - began
            if self._ready:
                items, size = self._ready.popleft()
                self._count, self._bytes = self._count - len(items), self._bytes - size
                if self._has_room():
                    self._changed.notify_all()
                return items
        if self._error:
            raise self._error
        return []

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def join(self) -> None:
        # The garbage collector may close an abandoned pass from any thread, this one included.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        self._ready.clear()

    def _has_room(self) -> bool:
        """Half empty, so that the producer wakes seldom and then does a run of work."""
        return 2 * self._count <= self.depth and 2 * self._bytes <= self._most_bytes

    def _produce(self, items: Iterator[Item]) -> None:
        wanted, ended = 1, False
        while not ended:
            made: list[Item] = []
            try:
                made.extend(islice(items, wanted))
            except BaseException as error:
                self._error = error
            size = sum(map(itemgetter(-1), made))
            with self._changed:
                if made:
                    self._ready.append((made, size))
                    self._count, self._bytes = self._count + len(made), self._bytes + size
                self._changed.notify_all()
                if len(made) == wanted and (self._count >= self.depth or self._bytes >= self._most_bytes):
                    self._was_full = True
                    self._changed.wait_for(lambda: self._stopped or self._has_room())
                ended = self._ended = self._stopped or len(made) < wanted
                if ended:
                    self._changed.notify_all()
            if self._quick:
                wanted = max(1, int(min(2 * wanted, self.depth / 4, wanted * self._most_bytes / 8 / max(size, 1))))


@atexit.register
def _stop_all() -> None:
    """A daemon thread that the interpreter kills inside torch aborts the process."""
    for prefetcher in list(_running):
        prefetcher.stop()
        prefetcher.join()
