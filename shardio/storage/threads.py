"""Threads that wait for servers. Unlike an executor's, they survive a fork and never hold up an exit."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from shardio.errors import StorageError
from shardio.parallel import _cancelled_threads as _dismissed

T = TypeVar("T")
U = TypeVar("U")
THREADS, _CALM_THREADS = 64, 4
_BEHIND = 1.0  # seconds in the queue
_GLANCE = 0.1  # seconds between looks at whether to go on waiting


class Task(Generic[T]):
    """Work for a thread. To cancel it, drop it."""

    def __init__(self, work: Callable[[], T], urgent: bool = True) -> None:
        self._future: Future[T] = Future()
        _pool.add(_Entry(weakref.ref(self), work, self._future, time.monotonic()), urgent)

    def result(self) -> T:
        while not self._future.done():
            pause(0)
            with suppress(TimeoutError), _pool.hurrying():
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


class _Entry(NamedTuple):
    task: Callable[[], object]  # a weak reference
    work: Callable[[], Any]
    future: Future[Any]
    added: float


class _Pool:
    """Work that is not urgent runs on a few threads, until someone waits or it falls behind.

    It is added just as windows are about to be decoded, and at full speed it would take the GIL from that.
    """

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.current = threading.local()
        self._urgent: deque[_Entry] = deque()
        self._later: deque[_Entry] = deque()
        self._lock = threading.RLock()  # entered itself: Ctrl-C can land in a Condition's __exit__, and leave it held
        self._changed = threading.Condition(self._lock)
        self._threads = self._waiters = self.unfinished = 0

    def add(self, entry: _Entry, urgent: bool) -> None:
        with self._lock:
            (self._urgent if urgent else self._later).append(entry)
            self.unfinished += 1
            self._wake()
            if self._threads >= min(THREADS, self.unfinished):
                return
            self._threads += 1
        threading.Thread(target=self._serve, name="shardio-fetch", daemon=True).start()

    @contextmanager
    def hurrying(self) -> Iterator[None]:
        with self._lock:
            self._waiters += 1
            self._wake()
        try:
            yield
        finally:
            with self._lock:
                self._waiters -= 1

    def _next_queue(self) -> deque[_Entry] | None:
        running = self.unfinished - len(self._urgent) - len(self._later)
        if running >= THREADS or not (queue := self._urgent or self._later):
            return None
        calm = not (self._urgent or self._waiters or time.monotonic() - queue[0].added > _BEHIND)
        return None if calm and running >= _CALM_THREADS else queue

    def _wake(self) -> None:
        if self._next_queue():
            self._changed.notify()

    def _serve(self) -> None:
        while True:
            self._run_next()  # in a call of its own, so that an idle thread holds no bytes
            with self._lock:
                self.unfinished -= 1

    def _run_next(self) -> None:
        with self._lock:
            while not (queue := self._next_queue()):
                self._changed.wait()
            self.current.task, work, future, _ = queue.popleft()
            self._wake()
        try:
            pause(0)
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


_pool = _Pool()
