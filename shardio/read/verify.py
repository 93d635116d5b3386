"""Check a whole dataset: every file against its digest, and then that every frame decodes as the index says."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

import numpy as np

from shardio.errors import CorruptError, ShardError
from shardio.format.frames import decoding
from shardio.format.manifest import Column, File
from shardio.parallel import cores
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.store import ReplacedError, Store
from shardio.storage.local import Folder
from shardio.storage.remote import RemoteFolder

_STEP = 4 << 20
_REMOTE_STEPS = 4  # fetched at once


def faults(store: Store, workers: int | None = None) -> Iterator[ShardError]:
    """One error for each file that is damaged, missing or unreadable."""
    manifest = store.manifest
    rounds: list[Sequence[Callable[[], None]]] = [
        [partial(check_file, store, file) for file in manifest.files()],
        [partial(_check_index, store), *(partial(_check_dictionary, store, c) for c in manifest.columns)],
        [partial(_check_shard, store, number) for number in range(len(manifest.shards))],
    ]
    threads = ThreadPoolExecutor(workers or (8 if store.folder.high_latency else cores()))
    try:
        for checks in rounds:  # each relies on the one before, and would only blame the same files again
            if found := _failures(threads, checks):
                yield from found
                return
    finally:
        threads.shutdown(cancel_futures=True)


def check_file(store: Store, file: File) -> None:
    folder, place = store.folder, store.folder.place(file.name)
    with store.expecting(file.name):
        size = folder.size(file.name)
        if size != file.bytes and all(size != other.bytes for other in store.manifest.files()):
            raise CorruptError(f"{place} is damaged: it has {size:,} bytes, not {file.bytes:,}")
        found = _digest(folder, file.name, size)
        if found != file.sha256 and isinstance(folder, RemoteFolder):  # the damage may have happened on the way
            folder.address.child(file.name).forget()
            found = _digest(folder, file.name, size)
    if found != file.sha256 or size != file.bytes:
        twin = next((other.name for other in store.manifest.files() if other.sha256 == found and other != file), None)
        why = f"it holds what belongs in {twin}" if twin else "the checksum does not match"
        raise CorruptError(f"{place} is damaged: {why}")


def _digest(folder: Folder, name: str, size: int) -> str:
    digest, ranges = hashlib.sha256(), [(offset, _STEP) for offset in range(0, size, _STEP)]
    at_once = _REMOTE_STEPS if folder.remote else 1
    for first in range(0, len(ranges), at_once):
        for data in folder.read_ranges(name, ranges[first : first + at_once]):
            digest.update(data)
    return digest.hexdigest()


def _failures(threads: Executor, checks: Sequence[Callable[[], None]]) -> list[ShardError]:
    found = []
    for future in [threads.submit(check) for check in checks]:
        try:
            future.result()
        except ReplacedError:  # no damage, and nothing more to check
            raise
        except ShardError as error:
            found.append(error.with_traceback(None))
    return found


def _check_index(store: Store) -> None:
    """The block table's counts, which plans are made from, must be those of the pages."""
    left = {name: histogram.counts.copy() for name, histogram in store.table.histograms.items()}
    items = {name: store.items(name) for name in left}
    with decoding(store.folder.place(store.manifest.index.name)):
        for blocks in fetch_blocks_ahead(store, [], store.batches_of_blocks()):
            pages = store.pages(blocks, left)
            for name, counts in left.items():
                lengths, known = np.concatenate([page[name] for page in pages]), store.histogram(name).lengths
                at = known.searchsorted(lengths).clip(max=len(known) - 1)
                counts -= np.bincount(at, minlength=len(known))
                sums = [page[name].sum() for page in pages]
                if (known[at] != lengths).any() or counts.min() < 0 or sums != items[name][blocks].tolist():
                    raise ValueError(f"the lengths of {name!r} and the block table disagree")


def _check_dictionary(store: Store, column: Column) -> None:
    if column.dictionary:
        store.unloaded().vocab(column.name)


def _check_shard(store: Store, number: int) -> None:
    batches = store.batches_of_blocks(*store.table.shard.searchsorted([number, number + 1]))
    for blocks in fetch_blocks_ahead(store, list(store.columns), batches):
        pages = store.pages(blocks, store.columns)
        for name in store.columns:
            store.chunks(blocks, name, pages)
