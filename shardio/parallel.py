"""Threads, processes and executors: running tasks in order and in bounded memory, and ending a wait for a server."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool, _threads_wakeups
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from shardio.errors import ShardError, StorageError

T = TypeVar("T")
U = TypeVar("U")
_CANCEL_POLL = 0.1  # The seconds between two checks of whether a waiting thread was cancelled.
_cancelled_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(
    executor: Executor | None, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], ahead: int
) -> Iterator[T]:
    """Like `executor.map`, but at most `ahead` tasks are submitted before their results are wanted.

    Each task is a tuple of arguments. Without an executor, the tasks run on the calling thread.
    """
    if executor is None:
        for task in tasks:
            yield function(*task)
        return
    futures = (executor.submit(function, *task) for task in tasks)
    for future in queue_futures(futures, lambda queue: len(queue) > ahead):
        yield future.result()


def map_on_threads(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Like `map`, with up to `threads` calls at once. Its threads have ended when it is exhausted."""
    if threads <= 1:
        yield from map(function, items)
        return
    started: list[threading.Thread] = []
    executor = ThreadPoolExecutor(threads, "shardio-io", lambda: started.append(threading.current_thread()))
    is_abandoned = False
    try:
        yield from map_in_order(executor, function, zip(items), threads)
    except GeneratorExit:
        is_abandoned = True  # The garbage collector may be closing it, on a thread where a join could deadlock.
        raise
    finally:
        for thread in started:  # Calls that are still running must not go on waiting for a server.
            cancel_io(thread)
        executor.shutdown(wait=not is_abandoned, cancel_futures=True)


def map_in_batches(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Like `map_on_threads`, but no thread runs while a result is yielded. So the caller may fork, or stop early."""
    remaining = iter(items)
    while batch := list(islice(remaining, threads)):
        yield from list(map_on_threads(function, batch, len(batch)))


def queue_futures(futures: Iterator[Future[T]], is_due: Callable[[deque[Future[T]]], bool]) -> Iterator[Future[T]]:
    """Take futures into a queue, and yield the oldest whenever `is_due(queue)` is true, and the rest at the end.

    If taking a future raises an error, the earlier futures are yielded first.
    """
    queue: deque[Future[T]] = deque()
    failure = None
    while True:
        try:
            queue.append(next(futures))
        except StopIteration:
            break
        except Exception as error:
            failure = error
            break
        while queue and is_due(queue):
            yield queue.popleft()
    while queue:
        yield queue.popleft()
    if failure:
        raise failure


def cancel_io(thread: threading.Thread) -> None:
    """Make a thread's waits for a server, now and later, end with a StorageError, since its work is not wanted."""
    _cancelled_threads.add(thread)


def wait_for_io(future: Future[T]) -> T:
    """Return a future's result, unless `cancel_io` is called for this thread first."""
    while not future.done():
        _raise_if_cancelled()
        with suppress(TimeoutError):
            future.exception(_CANCEL_POLL)
    return future.result()


def sleep_unless_cancelled(seconds: float) -> None:
    """Sleep, unless `cancel_io` is called for this thread first."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        _raise_if_cancelled()
        time.sleep(min(left, _CANCEL_POLL))


def _raise_if_cancelled() -> None:
    if threading.current_thread() in _cancelled_threads:
        raise StorageError("the read was cancelled")


@contextmanager
def process_pool(workers: int) -> Iterator[Executor | None]:
    """A pool of processes for parsing, or None if there is only one worker."""
    if workers <= 1:
        yield None
        return
    # Parsed records hold no cycles, so the garbage collector would scan them for nothing.
    executor = start_processes(workers, partial(gc.set_threshold, 100_000))
    try:
        with explain_dead_worker():
            yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def start_processes(workers: int, prepare: Callable[[], object]) -> Executor:
    """A pool of processes, each of which calls `prepare` first, and exits when this process does."""
    # A fork starts in milliseconds, and does not need a __main__ guard in the user's script.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    return ProcessPoolExecutor(workers, context, _start_worker, (prepare,))


# When a process exits, concurrent.futures takes a lock for each process pool that it knows of. A forked child would
# hang there if the parent held that lock during the fork, so the child forgets the parent's pools.
os.register_at_fork(after_in_child=_threads_wakeups.clear)


@contextmanager
def explain_dead_worker() -> Iterator[None]:
    """Turn the death of a worker process into a ShardError that names the likely cause."""
    try:
        yield
    except BrokenProcessPool as error:
        raise ShardError("a worker process died, perhaps for lack of memory: try fewer workers") from error


def _start_worker(prepare: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the parent handles it.
    gc.freeze()
    # Forked workers would all draw the same numbers. The `random` module reseeds itself.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    prepare()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does. A pool's workers would otherwise wait forever for a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
