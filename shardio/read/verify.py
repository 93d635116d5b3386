"""Checks a whole dataset: every file against its digest, and then that every frame decodes as the index says."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from shardio.errors import CorruptError, ShardError
from shardio.format.frames import decoding
from shardio.format.manifest import Column, File
from shardio.parallel import cores, map_on_threads
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.files import ReplacedError
from shardio.read.store import Store

_WAITING_WORKERS = 8  # With a high latency, workers mostly wait, so the number of cores does not matter.


def faults(store: Store) -> Iterator[ShardError]:
    """Yield one error for each file that is damaged, missing or unreadable.

    The checks run on threads, since reading, hashing and decompressing release the GIL.
    """
    manifest = store.manifest
    workers = _WAITING_WORKERS if store.folder.high_latency else cores()
    digests = [partial(check_file, store, file) for file in manifest.files()]
    dictionaries = [partial(_check_dictionary, store, column) for column in manifest.columns if column.dictionary]
    shards = [partial(_check_shard, store, number) for number in range(len(manifest.shards))]
    for checks in (digests, [partial(_check_index, store), *dictionaries], shards):
        found = [error for error in map_on_threads(_run_check, checks, workers) if error]
        if found:  # The later checks rely on these, and would only blame the same files again.
            yield from found
            return


def check_file(store: Store, file: File) -> None:
    """Raise a CorruptError unless a file has the size and the digest that the manifest gives."""
    folder, place = store.folder, store.folder.place(file.name)
    with store.expecting(file.name):
        size = folder.size(file.name)
        # A file with the size of another one is hashed all the same, to tell whether the two were swapped.
        if size != file.bytes and all(size != other.bytes for other in store.manifest.files()):
            raise CorruptError(f"{place} is damaged: it has {size:,} bytes, not {file.bytes:,}")
        sha256 = folder.sha256(file.name, size)
        if sha256 != file.sha256:  # The damage may have happened on the way.
            sha256 = folder.sha256(file.name, folder.size(file.name))
    if (size, sha256) != (file.bytes, file.sha256):
        same_content = [other.name for other in store.manifest.files() if other.sha256 == sha256 and other != file]
        reason = f"it holds what belongs in {same_content[0]}" if same_content else "the checksum does not match"
        raise CorruptError(f"{place} is damaged: {reason}")


def _run_check(check: Callable[[], None]) -> ShardError | None:
    try:
        check()
    except ReplacedError:  # This is not damage, and leaves nothing to check.
        raise
    except ShardError as error:
        return error.with_traceback(None)
    return None


def _check_index(store: Store) -> None:
    """Check that the block table's histograms and item counts, which plans are made from, agree with the pages."""
    unseen = {name: histogram.counts.copy() for name, histogram in store.table.histograms.items()}
    items = {name: store.items(name) for name in unseen}
    with decoding(store.folder.place(store.manifest.index.name)):
        for blocks in fetch_blocks_ahead(store, [], store.batches_of_blocks()):
            pages = store.joined_pages(blocks, unseen)
            for name, counts in unseen.items():
                lengths = pages[name]
                known = store.histogram(name).lengths
                bins = known.searchsorted(lengths).clip(max=len(known) - 1)
                counts -= np.bincount(bins, minlength=len(known))
                sums = np.add.reduceat(lengths, store.table.starts[blocks] - store.table.starts[blocks[0]])
                if (known[bins] != lengths).any() or counts.min() < 0 or (sums != items[name][blocks]).any():
                    raise ValueError(f"the lengths of {name!r} and the block table disagree")


def _check_dictionary(store: Store, column: Column) -> None:
    store.unloaded().vocab(column.name)


def _check_shard(store: Store, number: int) -> None:
    table = store.table
    start, stop = table.shard.searchsorted([number, number + 1])
    for blocks in fetch_blocks_ahead(store, list(store.columns), store.batches_of_blocks(start, stop)):
        pages = store.pages(blocks, store.columns)
        has_frame = (table.size[blocks] > 0) | (table.raw[blocks] > 0) | (table.crc[blocks] > 0)
        for name, column in store.columns.items():
            present = np.flatnonzero(has_frame[:, store.frame_number(name)])
            if present.size:
                lengths = np.concatenate([pages[index][name] for index in present]) if column.type.is_list else None
                store.column(blocks[present], name, lengths)
