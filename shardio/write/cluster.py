"""A Dask cluster as an executor."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from shardio.errors import ShardError, StorageError
from shardio.storage.urls import redact

_PATIENCE = 10  # seconds to wait for a scheduler


@contextmanager
def dask_executor(address: str | None, note: Callable[[str], None]) -> Iterator[Executor | None]:
    """None without an address."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise ShardError('--cluster needs Dask: run pip install ".[dask]" in the shardio checkout') from None
    shown = redact(address)
    try:
        if not address.strip():  # Dask would start a cluster of its own
            raise ValueError("the address is empty")
        client = _in_time(lambda: distributed.Client(address, timeout=_PATIENCE, set_as_default=False))
    except Exception as error:  # of many kinds, from a bad address to a server that is no scheduler
        why = redact(str(error)) or "it does not answer"
        raise StorageError(f"cannot reach a Dask scheduler at {shown}: {why}") from None
    with client:
        if not client.nthreads():
            note(f"the cluster at {shown} has no workers yet, so the write waits for some")
        try:
            yield client.get_executor(pure=False)
        except (ShardError, BrokenPipeError):
            raise
        except Exception as error:  # such as a task that killed its worker thrice, or a worker without shardio
            why = redact(f"{type(error).__name__}: {error}")
            raise ShardError(f"the cluster at {shown} failed ({why}); run the same write again to continue") from error


def _in_time(connect: Callable[[], Any]) -> Any:
    """Dask's own timeout does not cover a server that accepts the connection and then says nothing."""
    future: Future[Any] = Future()

    def attempt() -> None:
        try:
            future.set_result(connect())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return future.result(1.5 * _PATIENCE)
