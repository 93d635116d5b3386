"""Decode the next window while this one is being decoded or delivered."""

import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from queue import SimpleQueue
from typing import Any, TypeVar

from shardio.plan.epoch import Job
from shardio.storage.threads import dismiss

T = TypeVar("T")
Outcome = SimpleQueue[Iterator[Any] | BaseException]  # not a Future, whose lock Ctrl-C can leave held


class Decoders:
    """The threads of one pass, one for each job. Decoding and padding are mostly free of the GIL, so they overlap.

    They are not an executor's, which would hold up an exit while they wait for a server.
    """

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()  # the garbage collector may end the pass from anywhere
        self._stopped = False

    def __call__(self, jobs: Iterable[tuple[Job, Iterator[T], bool]]) -> Iterator[tuple[Job, Iterator[T]]]:
        """The same jobs and items. A job's first item, which is most of its work, is begun one job early.

        Not so for a job that is being downloaded: its bytes would compete with those that are needed first.
        """
        begun = ((job, items if downloads else self._begin(items), downloads) for job, items, downloads in jobs)
        due = next(begun, None)
        while due:
            job, items, downloads = due
            due = None if downloads else next(begun, None)
            yield job, items
            due = due or next(begun, None)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for thread in self._threads:
                dismiss(thread)

    def join(self, wait: bool) -> None:
        for thread in self._threads:
            if wait and thread.is_alive():
                thread.join()

    def _begin(self, items: Iterator[T]) -> Iterator[T]:
        outcome: Outcome = SimpleQueue()
        thread = threading.Thread(target=_prime, args=(items, outcome), name="shardio-decode", daemon=True)
        with self._lock:
            if self._stopped:  # so whoever still asks is dismissed too, and does the work itself
                return items
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        return chain.from_iterable(map(_wait_for, [outcome]))


def _prime(items: Iterator[Any], outcome: Outcome) -> None:
    try:
        outcome.put(chain(iter([next(items)]), items))  # a bare list would keep the first item to the end
    except BaseException as error:
        outcome.put(error)


def _wait_for(outcome: Outcome) -> Iterator[Any]:
    if isinstance(found := outcome.get(), BaseException):
        raise found
    return found
