"""Threads that wait for servers. Unlike an executor's, they survive a fork and never hold up an exit."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from shardio.errors import StorageError

T = TypeVar("T")
U = TypeVar("U")
THREADS = 64
_GLANCE = 0.1  # seconds between looks at whether to go on waiting
_dismissed: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Task(Generic[T]):
    """Work for a thread. To cancel it, drop it."""

    def __init__(self, work: Callable[[], T], urgent: bool = True) -> None:
        self._future: Future[T] = Future()
        _pool.add((weakref.ref(self), work, self._future), urgent)

    def result(self) -> T:
        while not self._future.done():
            pause(0)
            with suppress(TimeoutError):
                self._future.exception(_GLANCE)
        return self._future.result()


def each(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Like map, but all at once."""
    items = list(items)
    if len(items) < 2 or hasattr(_pool.current, "task"):  # tasks that waited for tasks could use up the threads
        return list(map(work, items))
    return [task.result() for task in [Task(partial(work, item)) for item in items]]


def dismiss(thread: threading.Thread) -> None:
    """Make a thread whose work is no longer wanted stop waiting for servers."""
    _dismissed.add(thread)


def pause(seconds: float) -> None:
    """Sleep, unless nobody wants this thread's work any more."""
    end = time.monotonic() + seconds
    while getattr(_pool.current, "task", object)() and threading.current_thread() not in _dismissed:
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, _GLANCE))
    raise StorageError("the read was cancelled")


_Entry = tuple[Callable[[], object], Callable[[], Any], Future[Any]]


class _Pool:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.current = threading.local()
        self._urgent: deque[_Entry] = deque()
        self._later: deque[_Entry] = deque()
        self._lock, self._threads = threading.Lock(), 0

    def add(self, entry: _Entry, urgent: bool) -> None:
        with self._lock:
            (self._urgent if urgent else self._later).append(entry)
            if self._threads == THREADS:
                return
            self._threads += 1
        threading.Thread(target=self._serve, name="shardio-fetch", daemon=True).start()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not (queue := self._urgent or self._later):
                    self._threads -= 1
                    return
                self.current.task, work, future = queue.popleft()
            try:
                pause(0)
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)


_pool = _Pool()
