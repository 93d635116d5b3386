"""How a write runs tasks. Every task may run twice, and tasks hand data to each other only through files."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from shardio.parallel import in_turn, map_in_order
from shardio.storage.local import Folder

T = TypeVar("T")
WRITE_BYTES = 1 << 20  # at a time, since each write opens its file
_REQUESTS = 16


class Runner:
    """Runs tasks here, one at a time."""

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """The results in order. Tasks are taken only so far ahead as keeps the workers busy."""
        return (function(*task) for task in tasks)


class Pooled(Runner):
    def __init__(self, executor: Executor, workers: int) -> None:
        self._executor, self._workers = executor, workers
        self._pending: set[Future[Any]] = set()

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        ahead = 1

        def submitted() -> Iterator[Future[T]]:
            nonlocal ahead
            for number, task in enumerate(tasks):
                if number % ahead == 0:  # a cluster may have grown
                    ahead = 2 * self._width()
                self._pending.add(future := self._submit(function, task))
                yield future

        due = in_turn(submitted(), lambda queue: len(queue) > ahead or queue[0].done())
        return (self._result(future) for future in due)

    @contextmanager
    def settled(self) -> Iterator[Runner]:
        try:
            yield self
        finally:
            wait([future for future in self._pending if not future.cancel()])

    def _result(self, future: Future[T]) -> T:
        result = future.result()
        self._pending.remove(future)
        return result

    def _width(self) -> int:
        return self._workers

    def _submit(self, function: Callable[..., T], task: tuple[Any, ...]) -> Future[T]:
        return self._executor.submit(function, *task)


def overlapped(remote: bool, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Like `map`, but the calls wait for a remote server side by side."""
    with ThreadPoolExecutor(_REQUESTS) as threads:
        yield from map_in_order(threads if remote else None, function, zip(items), _REQUESTS)


def put(work: Folder, pieces: Iterable[bytes]) -> int:
    """Write a file for later tasks, and return the number that is its name. A second run of a task has its own."""
    file, number = work.create(), secrets.randbits(63)
    held = bytearray()
    for piece in pieces:
        held += piece
        if len(held) >= WRITE_BYTES:
            file.write(bytes(held))
            held.clear()
    file.write(bytes(held))
    file.publish(str(number))
    return number


def discard(work: Folder, numbers: Iterable[int]) -> None:
    """Free a disk early. An object store has room, and deletes faster in bulk, at the end."""
    for number in () if work.remote else numbers:
        work.remove(str(number))
