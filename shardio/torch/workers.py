"""Make batches on several threads or processes, in order."""

import ctypes
import multiprocessing
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardio.errors import ShardError, UsageError
from shardio.parallel import map_in_order, start_processes, surviving
from shardio.torch.transform import CollateFunction, Maker, Task, Transform, seed_globals

CLOSED = "the loader was closed, or given a state, during this pass"
_make: Callable[[Task], Any]  # in a worker process


class Workers:
    """The pool of one pass. Blocks are decoded once, before it, and any free worker takes the next batch."""

    def __init__(self, maker: Maker, collate: CollateFunction, count: int, processes: bool) -> None:
        self._count, self._processes = count, processes and count > 0
        self._stopped = multiprocessing.RawValue(ctypes.c_bool) if self._processes else ctypes.c_bool()
        if maker.transform:  # or closing would wait for a whole batch of a slow one
            maker = replace(maker, transform=partial(_until_stopped, self._stopped, maker.transform))
        self._make = partial(maker.batch, collate)
        self._pool: Executor | None = None
        if self._processes:
            self._pool = start_processes(count, partial(_start_process, self._make))
            self._pool.submit(int)  # forks now, before this pass has threads that could hold a lock
        elif count > 1:
            self._pool = ThreadPoolExecutor(count, "shardio-worker")

    def __call__(self, tasks: Iterable[Task]) -> Iterator[Any]:
        make = _make_in_process if self._processes else self._make
        with surviving():
            for batch in map_in_order(self._pool, make, zip(tasks), 2 * self._count):
                yield pickle.loads(batch) if self._processes else batch

    def stop(self) -> None:
        self._stopped.value = True

    def join(self, wait: bool) -> None:
        if self._pool:
            self._pool.shutdown(wait, cancel_futures=True)


def _until_stopped(stopped: ctypes.c_bool, transform: Transform, *arguments: Any) -> Any:
    if stopped.value:
        raise UsageError(CLOSED)
    return transform(*arguments)


def _start_process(make: Callable[[Task], Any]) -> None:
    global _make
    _make = make
    torch.set_num_threads(1)  # a forked thread pool would hang, and the cores are shared out by process


def _make_in_process(task: Task) -> bytes:
    seed_globals(*task.own_key)  # by batch, so that the draws do not depend on which worker gets it
    batch = _made_or_told(task)
    try:  # plainly: the pool's own pickler would send each tensor through shared memory, at a millisecond each
        return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise UsageError(f"a batch cannot be sent from a worker process: {error}") from error


def _made_or_told(task: Task) -> Any:
    """An error that cannot be unpickled would break the pool, so it goes as text, and not even as a cause."""
    try:
        return _make(task)
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            told = "".join(traceback.format_exception(error)).strip()
        else:
            raise
    raise ShardError(f"a worker process raised an error that cannot be sent as it is:\n{told}")
