"""Measures reading from a server that adds 30 ms to each request: waiting, cached speed, round trips and bytes.

python -m benchmarks.remote [corpus.jsonl]
"""
# mypy: allow-untyped-calls

import multiprocessing
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.common import arguments, in_turns, paired_ratio, verdict, workspace, write
from shardio import Loader, ShardDataset
from shardio.read.store import Store
from shardio.storage.folder import open_folder
from tests.remote.servers import environment
from tests.remote.web import Web, in_sequence

DELAY, STEP, BATCH, RANKS = 0.030, 0.005, 256, 8
COLUMNS = ["token_idx", "tag_idx"]


def _serve(root: Path, pipe: Connection) -> None:
    with Web(root, DELAY) as web:
        pipe.send(web.url)
        while pipe.recv():
            log, web.log = web.log, []
            pipe.send(log)


class Server:
    """The test web server, in a process of its own, so that it does not share the reader's GIL."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self.url = pipe, pipe.recv()

    def take_log(self) -> list[Any]:
        """The requests since the last call."""
        self._pipe.send(True)
        return list(self._pipe.recv())


@contextmanager
def serving(root: Path) -> Iterator[Server]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(root, theirs))
    process.start()
    try:
        yield Server(ours)
    finally:
        ours.send(False)
        process.join()


def loader(path: str | Path, columns: list[str], **options: Any) -> Loader:
    return Loader(ShardDataset(path, columns=columns, batch_size=BATCH, **options))


def drain(batches: Loader) -> None:
    for _ in batches:
        pass


def empty_cache() -> None:
    os.environ["SHARDIO_CACHE"] = f"{os.environ['XDG_CACHE_HOME']}/{time.monotonic_ns()}"


def train(name: str, path: str | Path, columns: list[str]) -> tuple[float, float]:
    """Simulate training. Returns when the first batch came, and the share of the epoch with no batch ready."""
    opened, first, stepping = time.monotonic(), 0.0, 0.0
    batches, began = loader(path, columns), time.monotonic()
    for _ in batches:
        arrived = time.monotonic()
        first = first or arrived
        time.sleep(STEP)
        stepping += time.monotonic() - arrived
    ended = time.monotonic()
    print(
        f"{name}: {ended - opened:.1f} s from opening, first batch after {first - opened:.2f} s, "
        f"{1 - stepping / (ended - opened):.1%} outside the steps"
    )
    return first, batches.stats()["wait_seconds"] / (ended - began)


def cold_epoch(url: str, server: Server, columns: list[str]) -> list[bool]:
    empty_cache()
    server.take_log()
    cpu_before = time.process_time()
    first, waiting = train("cold epoch", url, columns)
    cpu = time.process_time() - cpu_before
    log = server.take_log()
    print(f"{len(log):,} requests, {sum(request.bytes for request in log) / 1e6:.1f} MB, {cpu:.1f} s of CPU")
    trips = in_sequence([request for request in log if request.ended <= first])
    return [
        verdict("share of a cold epoch spent waiting for data", waiting, most=0.08),
        verdict("round trips in sequence before the first batch", trips, most=10),
    ]


def cached_epoch(url: str, local: Path, columns: list[str], repeats: int) -> bool:
    near, far = loader(local, columns), loader(url, columns)
    drain(near)
    drain(far)
    times = in_turns({"local epoch": lambda: drain(near), "cached epoch": lambda: drain(far)}, repeats)
    return verdict("cached speed over local", paired_ratio(times["local epoch"], times["cached epoch"]), least=0.8)


def all_ranks(url: str, local: Path, server: Server, columns: list[str]) -> bool:
    server.take_log()
    for rank in range(RANKS):
        empty_cache()
        drain(loader(url, columns, rank=rank, world_size=RANKS))
    fetched = sum(request.bytes for request in server.take_log() if request.path.endswith((".shard", ".dict")))
    store = Store(open_folder(local))
    needed = int(store.table.size[:, [store.frame_number(name) for name in columns]].sum())
    return verdict(f"bytes that {RANKS} ranks fetch over those of {','.join(columns)}", fetched / needed, most=1.5)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--protocols", nargs="+", choices=["http", "s3"], default=["http", "s3"])
    args = parser.parse_args()
    met = []
    with workspace(args) as (folder, corpus), serving(folder) as server:
        local = write(corpus, folder / "bucket" / "data")
        os.environ.update(environment(server.url), XDG_CACHE_HOME=str(folder / "caches"))
        train("local epoch", local, COLUMNS)
        for protocol in args.protocols:
            print(f"\n{protocol}")
            url = f"{server.url}/bucket/data" if protocol == "http" else "s3://bucket/data"
            ShardDataset(url)  # Importing the client is not part of an epoch.
            met += cold_epoch(url, server, COLUMNS)
            met.append(cached_epoch(url, local, COLUMNS, args.repeats))
            met += [all_ranks(url, local, server, columns) for columns in (COLUMNS, ["token", "tag"])]
            shutil.rmtree(folder / "caches")
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
