"""One pass of a Loader: how far it has got, what it has cost, and the workers that must end with it."""

import atexit
import threading
import time
import weakref
from collections.abc import Iterator

from shardio.torch.decoders import Decoders
from shardio.torch.feed import Item
from shardio.torch.prefetch import Prefetcher
from shardio.torch.state import Position
from shardio.torch.workers import Workers

_all: weakref.WeakSet["Run"] = weakref.WeakSet()


class Run:
    def __init__(self, position: Position) -> None:
        self.position, self.open = position, True
        self.prefetcher: Prefetcher | None = None
        self.decoders: Decoders | None = None
        self.workers: Workers | None = None
        self.examples = self.tokens = self.cells = 0
        self._first, self._consumer = position.steps, threading.current_thread()
        self._began, self._waited = time.perf_counter(), 0.0
        self._ended: float | None = None
        _all.add(self)

    def timed(self, items: Iterator[Item]) -> Iterator[Item]:
        """Without a prefetcher, all the time that items take is spent waiting."""
        began = time.perf_counter()
        for item in items:
            self._waited += time.perf_counter() - began
            yield item
            began = time.perf_counter()

    def stats(self) -> dict[str, float]:
        seconds = (self._ended or time.perf_counter()) - self._began
        return {
            "batches": self.position.steps - self._first,
            "examples": self.examples,
            "tokens": self.tokens,
            "padding": 1 - self.tokens / self.cells if self.cells else 0.0,
            "seconds": seconds,
            "wait_seconds": self.prefetcher.waited if self.prefetcher else self._waited,
            "examples_per_second": self.examples / seconds if self.examples else 0.0,
            "prefetch": self.prefetcher.depth if self.prefetcher else 0,
        }

    def close(self, wait: bool = True) -> None:
        self.open, self._ended = False, self._ended or time.perf_counter()
        parts = [part for part in (self.prefetcher, self.decoders, self.workers) if part]
        for part in parts:
            part.stop()
        for part in reversed(parts):
            part.join(wait)

    def abandon(self) -> None:
        """The garbage collector may do this from any thread, and a worker must not wait for itself."""
        if self.open:
            self.close(wait=threading.current_thread() is self._consumer)


@atexit.register
def _close_all() -> None:
    """A daemon thread that the interpreter kills inside torch aborts the process."""
    for run in list(_all):
        run.close()
