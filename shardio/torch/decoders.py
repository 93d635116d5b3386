"""Decode the next window while this one is being decoded or delivered."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain
from typing import TypeVar

from shardio.plan.epoch import Job
from shardio.storage.threads import dismiss

T = TypeVar("T")


class Decoders:
    """The threads of one pass, one for each job. Decoding and padding are mostly free of the GIL, so they overlap.

    They are not an executor's, which would hold up an exit while they wait for a server.
    """

    def __init__(self, remote: bool) -> None:
        self._remote = remote
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._lock = threading.RLock()  # the garbage collector may end the pass from anywhere
        self._stopped = False

    def __call__(self, jobs: Iterable[tuple[Job, Iterator[T]]]) -> Iterator[tuple[Job, Iterator[T]]]:
        """The same jobs and items. A job's first item, which is most of its work, is begun one job early."""
        begun = ((job, self._begin(items)) for job, items in jobs)
        due = next(begun, None)
        if due and self._remote:
            due[1].exception()  # waits, so that no other download competes with the first batch
        while due:
            (job, future), due = due, next(begun, None)
            yield job, chain.from_iterable(map(Future.result, [future]))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for thread in list(self._threads):
                dismiss(thread)

    def join(self, wait: bool) -> None:
        for thread in list(self._threads):
            if wait and thread.is_alive():
                thread.join()

    def _begin(self, items: Iterator[T]) -> Future[Iterator[T]]:
        future: Future[Iterator[T]] = Future()
        with self._lock:
            if self._stopped:  # so whoever still asks is dismissed too, and does the work itself
                future.set_result(items)
            else:
                thread = threading.Thread(target=_prime, args=(items, future), name="shardio-decode", daemon=True)
                self._threads.add(thread)
                thread.start()
        return future


def _prime(items: Iterator[T], future: Future[Iterator[T]]) -> None:
    try:
        future.set_result(chain(iter([next(items)]), items))  # a bare list would keep the first item to the end
    except BaseException as error:
        future.set_exception(error)
