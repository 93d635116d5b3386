"""Datasets on the test servers, and ways to read them."""

import asyncio
import shutil
import time

from shardio.read.store import Store
from shardio.storage.folder import open_folder


def serve(web, folder):
    """Put a copy of a dataset on the server. It is also at s3://bucket/data, if the server is the endpoint."""
    shutil.rmtree(web.root / "bucket", ignore_errors=True)
    shutil.copytree(folder, web.root / "bucket" / "data")
    return f"{web.url}/bucket/data"


def column_bytes(folder, columns):
    """The stored size of these columns."""
    store = Store(open_folder(folder))
    return int(store.table.size[:, [store.frame_number(name) for name in columns]].sum())


def contents(batches):
    """The ids and values of batches, as lists that can be compared."""
    return [(batch.ids.tolist(), [batch[name].tolist() for name in batch.keys()]) for batch in batches]  # noqa: SIM118


def cached(cache):
    """The entries of the disk cache, once all downloads have ended."""
    until(lambda: not fetching())
    return sorted(path for path in cache.glob("*/*") if path.is_file())


def flip(path, at=0):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def until(condition):
    """Wait for a condition, and fail if that takes a minute."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def fetching():
    """Whether any download is running on fsspec's event loop."""
    from fsspec.asyn import get_loop

    async def other_tasks():
        return len(asyncio.all_tasks()) - 1

    return asyncio.run_coroutine_threadsafe(other_tasks(), get_loop()).result() > 0
