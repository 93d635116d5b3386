"""Where the tasks of a write run: on this machine, or on the user's executor, such as a Dask cluster.

Any task may run twice, and tasks hand examples to each other only through files.
"""

import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from shardio import __version__
from shardio.errors import ShardError, StorageError, UsageError
from shardio.format.manifest import STAGING
from shardio.parallel import map_in_order, queue_futures
from shardio.storage.interface import Folder
from shardio.storage.urls import redact

T = TypeVar("T")
_MIN_SLOTS = 16  # Assumed of an executor that does not tell its size, and of a cluster, which may grow.
_CONNECT_SECONDS = 10
_DRAIN_SECONDS = 30  # A failed write waits this long for tasks that are still running.
_POLL_SECONDS = 1
_SHARE_ADVICE = "every worker must see the input and the output at the same absolute paths: use a shared disk or a URL"


class RunTasks(Protocol):
    """Calls a function with each tuple of arguments, and yields the results in order. It reads few tasks ahead."""

    def __call__(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], /) -> Iterator[T]: ...


@contextmanager
def task_runner(
    executor: Executor | None, processes: Executor | None, workers: int, work: Folder
) -> Iterator[RunTasks]:
    """Run tasks on the user's executor, or else on a local pool of processes, or else on threads.

    Leaving waits for them, so that their files can be deleted. Only for `processes` is that left to their owner.
    """
    if executor is not None:
        with explain_lost_workers(), _run_on_executor(executor, workers, work) as run:
            yield run
        return
    if processes is not None:
        yield partial(map_in_order, processes, ahead=workers + 1)
        return
    threads = ThreadPoolExecutor(workers)
    try:
        yield partial(map_in_order, threads if workers > 1 else None, ahead=2 * workers)
    finally:
        threads.shutdown(cancel_futures=True)


@contextmanager
def explain_lost_workers() -> Iterator[None]:
    """Turn the failure of a user's executor into a ShardError."""
    try:
        yield
    except (BrokenExecutor, CancelledError) as error:
        raise ShardError("the executor lost its workers: run the same write again to continue it") from error


class CheckedExecutor(Executor):
    """Wraps the user's executor, so that a worker says if it has another shardio or does not see the files."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return self._executor.submit(shardio_task, _SealedCall(partial(function, *arguments, **keywords)))


class _SealedCall:
    """A call that Dask neither inspects nor logs, since a folder among its arguments may hold credentials."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        self.version = __version__


def shardio_task(task: _SealedCall) -> Any:
    """Run a task on a worker. A cluster's dashboard shows this function's name."""
    if task.version != __version__:
        raise UsageError(f"{_worker()} has shardio {__version__}, the driver {task.version}: install the same on both")
    try:
        return task.call()
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise StorageError(f"{error}, says {_worker()}; {_SHARE_ADVICE}") from error
        raise


@contextmanager
def _run_on_executor(executor: Executor, workers: int, work: Folder) -> Iterator[RunTasks]:
    """Run tasks on workers that may be on other machines.

    A task runs only if it sees a marker file in `work`. That stops a worker with another disk, and also the tasks of
    a write that has failed, which Dask reports as cancelled while it lets them go on.
    """
    checked = CheckedExecutor(executor)
    client = getattr(executor, "_client", None)  # Dask's executor has one.
    pending: set[Future[Any]] = set()
    marker = secrets.token_hex(8)
    work.write(marker, b"")

    def is_disconnected() -> bool:
        return getattr(client, "status", None) in ("closing", "closed")

    def run(function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        ahead = 1

        def submit_all() -> Iterator[Future[T]]:
            nonlocal ahead
            for number, task in enumerate(tasks):
                if number % ahead == 0:  # A cluster may have grown.
                    ahead = 2 * max(workers, _count_slots(executor, client))
                future = checked.submit(_call_if_visible, work, marker, function, task)
                pending.add(future)
                yield future

        for future in queue_futures(submit_all(), lambda queue: len(queue) > ahead or queue[0].done()):
            # A Dask client that loses its scheduler while it fetches a result never completes that future.
            while not wait([future], _POLL_SECONDS).done:
                if future.cancelled() or is_disconnected():
                    raise BrokenExecutor
            pending.remove(future)
            yield future.result()

    try:
        yield run
    except BaseException as error:
        with suppress(StorageError):
            work.remove(marker)
        if isinstance(error, Exception) and not is_disconnected():
            wait(pending, _DRAIN_SECONDS)
        raise
    finally:
        for future in pending:
            future.cancel()


def _count_slots(executor: Executor, dask_client: Any) -> int:
    """How many tasks an executor runs at once. There is no public way to ask."""
    if hasattr(dask_client, "nthreads"):
        return max(_MIN_SLOTS, int(sum(dask_client.nthreads().values())))
    return int(getattr(executor, "_max_workers", _MIN_SLOTS))


def _call_if_visible(work: Folder, marker: str, function: Callable[..., T], task: tuple[Any, ...]) -> T:
    if not work.exists(marker):
        output = work.label.partition(STAGING)[0]
        raise StorageError(f"{_worker()} does not see what the driver wrote in {output}; {_SHARE_ADVICE}")
    return function(*task)


def _worker() -> str:
    return f"the worker on {socket.gethostname()}"


@contextmanager
def dask_executor(address: str | None, note: Callable[[str], None]) -> Iterator[Executor | None]:
    """An executor for the Dask scheduler at `address`, or None without one. `note` is told if it has no workers."""
    if address is None:
        yield None
        return
    with _connect_to_dask(address) as client:
        cluster = f"the cluster at {redact(address)}"
        if not client.nthreads():
            note(f"{cluster} has no workers yet, so the write waits for some")
        try:
            yield client.get_executor(pure=False)
        except (ShardError, BrokenPipeError):
            raise
        except Exception as error:  # For example, a task killed three workers, or a worker lacks shardio.
            why = redact(f"{type(error).__name__}: {error}")
            raise ShardError(f"{cluster} failed ({why}); run the same write again to continue") from error


def _connect_to_dask(address: str) -> Any:
    """Connect on a daemon thread, since Dask's own timeout does not cover a server that accepts and stays silent."""
    try:
        import distributed
    except ImportError:
        raise ShardError('--cluster needs Dask: run pip install ".[dask]" in the shardio checkout') from None
    client: Future[Any] = Future()

    def connect() -> None:
        try:
            if not address.strip():  # Dask would start a cluster of its own.
                raise ValueError("the address is empty")
            client.set_result(distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False))
        except Exception as error:
            client.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        return client.result(1.5 * _CONNECT_SECONDS)
    except Exception as error:  # These are of many kinds, from a bad address to a server that is no scheduler.
        why = redact(str(error)) or "it does not answer"
        raise StorageError(f"cannot reach a Dask scheduler at {redact(address)}: {why}") from None
