"""A Dask scheduler, or with its address a worker, that talks to 127.0.0.1 alone. Prints its own address."""

import asyncio
import os
import sys


def only_local(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(arguments[1], tuple):
        assert arguments[1][0] == "127.0.0.1", arguments


async def main(scheduler=None):
    from distributed import Scheduler, Worker

    where = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with Worker(scheduler, nthreads=1, **where) if scheduler else Scheduler(**where) as node:
        node.http_server.stop()  # Dask opens it even without a dashboard
        print(node.address, flush=True)
        await asyncio.to_thread(sys.stdin.read)  # so that it never outlives the tests
        os._exit(0)


if __name__ == "__main__":
    sys.addaudithook(only_local)
    asyncio.run(main(*sys.argv[1:]))
