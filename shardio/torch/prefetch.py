"""Run an iterator in a background thread, a bounded way ahead of its consumer."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator

from shardio.torch.feed import Item

FIRST_DEPTH, MOST_DEPTH, MOST_BYTES = 8, 1024, 64 << 20
_running: weakref.WeakSet["Prefetcher"] = weakref.WeakSet()


class Prefetcher:
    """Holds up to `depth` items and `most_bytes`, but always one. With no depth given, it finds one.

    The lock is taken only when a side has to wait, so a steady flow costs a deque operation for each item.
    """

    def __init__(self, items: Iterator[Item], depth: int | None, most_bytes: float) -> None:
        self.depth = depth or FIRST_DEPTH
        self.waited = 0.0
        self._adapts, self._most_bytes = depth is None, most_bytes
        self._ready: deque[Item] = deque()
        self._made = self._taken = 0  # bytes; each is written by one side only
        self._changed = threading.Condition()
        self._starving = self._resting = self._was_full = self._stopped = self._ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._produce, args=(items,), name="shardio-prefetch", daemon=True)

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def take(self) -> Item | None:
        """The next item, or None after the last. An error comes in its turn, after the items made before it."""
        if not self._ready and not self._wait():
            return None
        item = self._ready.popleft()
        self._taken += item.bytes
        if self._resting and self._has_room():
            with self._changed:
                self._resting = False
                self._changed.notify_all()
        return item

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def join(self) -> None:
        # The garbage collector may close an abandoned pass from any thread, this one included.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        self._ready.clear()

    def _wait(self) -> bool:
        began = time.perf_counter()
        with self._changed:
            if self._adapts and self._was_full:  # the producer could keep up, but its buffer did not last
                self.depth, self._was_full = min(2 * self.depth, MOST_DEPTH), False
            while True:
                self._starving = True
                if self._ready or self._ended:
                    break
                self._changed.wait()
            self._starving = False
        self.waited += time.perf_counter() - began
        if not self._ready and (error := self._error):
            self._error = None
            raise error
        return bool(self._ready)

    def _has_room(self) -> bool:
        """Half empty, so that the producer wakes seldom and then does a run of work."""
        return 2 * len(self._ready) <= self.depth and 2 * (self._made - self._taken) <= self._most_bytes

    def _produce(self, items: Iterator[Item]) -> None:
        ready = self._ready
        try:
            for item in items:
                self._made += item.bytes
                ready.append(item)
                if self._starving:
                    with self._changed:
                        self._starving = False
                        self._changed.notify_all()
                if len(ready) >= self.depth or self._made - self._taken >= self._most_bytes:
                    self._rest()
                if self._stopped:
                    break
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _rest(self) -> None:
        with self._changed:
            self._was_full = True
            while True:
                self._resting = True
                if self._stopped or self._has_room():
                    break
                self._changed.wait()
            self._resting = False


@atexit.register
def _stop_all() -> None:
    """A daemon thread that the interpreter kills inside torch aborts the process."""
    for prefetcher in list(_running):
        prefetcher.stop()
        prefetcher.join()
