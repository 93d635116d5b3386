"""A Dask cluster as an executor."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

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
        client = distributed.Client(address, timeout=_PATIENCE, set_as_default=False)
    except Exception as error:  # of many kinds, from a bad address to a server that is no scheduler
        why = redact(str(error)) or type(error).__name__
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
