"""Where the tasks of a write run: here, on threads, or on the user's executor."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from shardio import __version__
from shardio.errors import ShardError, StorageError, UsageError
from shardio.format.manifest import STAGING
from shardio.storage.local import Folder
from shardio.write.tasks import Pooled, Runner, put

T = TypeVar("T")
_LEAST_WIDTH = 16  # of an executor that does not say, or a cluster that may grow
_PATIENCE = 30  # seconds that a failed write waits for tasks that are still running
_GLANCE = 1  # seconds between looks at whether a result can still come
_SHARED = "every worker must see the input and the output at the same absolute paths: use a shared disk or a URL"


@contextmanager
def running(executor: Executor | None, workers: int, work: Folder) -> Iterator[Runner]:
    """On the executor, or else on so many threads. Leaving waits for the tasks, so that their files can be deleted."""
    if executor is not None:
        with explaining_losses(), _Elsewhere(executor, workers, work).settled() as runner:
            yield runner
    elif workers > 1:
        with ThreadPoolExecutor(workers) as threads, Pooled(threads, workers).settled() as runner:
            yield runner
    else:
        yield Runner()


@contextmanager
def explaining_losses() -> Iterator[None]:
    try:
        yield
    except (BrokenExecutor, CancelledError) as error:
        raise ShardError("the executor lost its workers: run the same write again to continue it") from error


class _Elsewhere(Pooled):
    """The user's executor, whose workers may be on other machines."""

    def __init__(self, executor: Executor, workers: int, work: Folder) -> None:
        super().__init__(executor, workers)
        self._work, self._sign = work, str(put(work, []))
        self._client = getattr(executor, "_client", None)  # Dask's

    @contextmanager
    def settled(self) -> Iterator[Runner]:
        try:
            yield self
        except BaseException as error:
            # Dask would call a running task cancelled, and let it go on writing. Without the sign, the rest end early.
            with suppress(StorageError):
                self._work.remove(self._sign)
            if isinstance(error, Exception) and not self._is_cut_off():
                wait(self._pending, _PATIENCE)
            raise
        finally:
            for future in self._pending:
                future.cancel()

    def _result(self, future: Future[T]) -> T:
        while not wait([future], _GLANCE).done:
            if future.cancelled() or self._is_cut_off():
                raise BrokenExecutor
        return super()._result(future)

    def _is_cut_off(self) -> bool:
        """A Dask client that loses its scheduler while it fetches a result never settles that future."""
        return getattr(self._client, "status", None) in ("closing", "closed")

    def _width(self) -> int:
        """Executors have no public way to tell."""
        client = self._client
        if client is not None and hasattr(client, "nthreads"):
            return max(self._workers, sum(client.nthreads().values()), _LEAST_WIDTH)
        return max(self._workers, getattr(self._executor, "_max_workers", _LEAST_WIDTH))

    def _submit(self, function: Callable[..., T], task: tuple[Any, ...]) -> Future[T]:
        return Guarded(self._executor).submit(_if_seen, self._work, self._sign, function, task)


class Guarded(Executor):
    """An executor whose workers say what is wrong with their machine."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, function: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        return self._executor.submit(shardio_task, _Sealed(partial(function, *arguments, **named)))


class _Sealed:
    """So that Dask neither looks inside a task nor logs it: a folder may hold credentials."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work, self.version = work, __version__


def shardio_task(task: _Sealed) -> Any:
    if task.version != __version__:
        raise UsageError(f"{_worker()} has shardio {__version__}, the driver {task.version}: install the same on both")
    try:
        return task.work()
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise StorageError(f"{error}, says {_worker()}; {_SHARED}") from error
        raise


def _if_seen(work: Folder, sign: str, function: Callable[..., T], task: tuple[Any, ...]) -> T:
    """A worker with another disk would write where nobody looks. So would a task that outlives its write."""
    if not work.exists(sign):
        output = work.label.partition(STAGING)[0]
        raise StorageError(f"{_worker()} does not see what the driver wrote in {output}; {_SHARED}")
    return function(*task)


def _worker() -> str:
    return f"the worker on {socket.gethostname()}"
