"""Run tasks on several cores, in order and in bounded memory."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from shardio.errors import ShardError

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(
    executor: Executor | None, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], ahead: int
) -> Iterator[T]:
    """Like `executor.map`, but takes tasks only `ahead` of the results. Without an executor, runs them here."""
    if executor is None:
        yield from (function(*task) for task in tasks)
        return
    futures = (executor.submit(function, *task) for task in tasks)
    yield from (future.result() for future in in_turn(futures, lambda queue: len(queue) > ahead))


def in_turn(futures: Iterator[Future[T]], is_due: Callable[[deque[Future[T]]], bool]) -> Iterator[Future[T]]:
    """Take futures into a queue, and hand out its first whenever that is due."""
    queue: deque[Future[T]] = deque()
    failure = None
    while True:
        try:
            queue.append(next(futures))
        except StopIteration:
            break
        except Exception as error:  # it comes in its turn, after the results of earlier tasks
            failure = error
            break
        while queue and is_due(queue):
            yield queue.popleft()
    while queue:
        yield queue.popleft()
    if failure:
        raise failure


@contextmanager
def processes(workers: int) -> Iterator[Executor | None]:
    if workers <= 1:
        yield None
        return
    # Parsed records hold no cycles, so the collector would scan them for nothing.
    executor = start_processes(workers, partial(gc.set_threshold, 100_000))
    try:
        with surviving():
            yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def start_processes(workers: int, prepare: Callable[[], object]) -> Executor:
    # A fork starts in milliseconds, and does not ask the user's script for a __main__ guard.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    return ProcessPoolExecutor(workers, context, _start_worker, (prepare,))


@contextmanager
def surviving() -> Iterator[None]:
    """Explain the death of a worker process."""
    try:
        yield
    except BrokenProcessPool as error:
        raise ShardError("a worker process died, perhaps for lack of memory: try fewer workers") from error


def _start_worker(prepare: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the driver answers it
    gc.freeze()
    if "numpy.random" in sys.modules:  # forks would all draw the same numbers; `random` sees to that itself
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    prepare()
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    """The pool's workers would wait forever for a driver that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
