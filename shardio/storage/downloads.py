"""Reads a remote dataset's ranges: from a download that began earlier, else from the cache, else from the server."""

import asyncio
import os
import traceback
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

from shardio.storage.address import Address
from shardio.storage.cache import DiskCache, open_cache
from shardio.storage.interface import RangeReader
from shardio.storage.ranges import CheckedRange, Prefetch

_MAX_REQUEST_BYTES = 1 << 20
_MAX_WASTE = 1 / 3  # The unwanted bytes between joined ranges, for each wanted byte.


_Downloads = weakref.WeakValueDictionary[tuple[str, CheckedRange], Prefetch]


class Downloader(RangeReader):
    """Downloads the ranges of the files in one remote folder, on the event loop of its client."""

    def __init__(self, address: Address, cache: bool) -> None:
        self._address = address
        self._cache_folder = address.settings.cache_folder if cache else None
        self._sizes_to_fetch_whole: dict[str, int] = {}
        self._whole_files: dict[str, bytes] = {}
        self._under_way_by_process: dict[int, _Downloads] = {}  # One from before a fork would never end in the child.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_whole_files": {}, "_under_way_by_process": {}}

    def expect_many_reads(self, name: str, size: int) -> None:
        self._sizes_to_fetch_whole[name] = size

    def prefetch(self, name: str, sha256: str, ranges: Sequence[CheckedRange]) -> set[Prefetch]:
        if name in self._sizes_to_fetch_whole:
            return set()
        cache = self._cache()
        missing = [wanted for wanted in ranges if wanted.size and not (cache and cache.has(sha256, wanted))]
        return set(self._start(name, sha256, missing).values())

    def read(self, name: str, sha256: str, ranges: Sequence[CheckedRange]) -> list[bytes]:
        if name not in self._sizes_to_fetch_whole:
            return self._read(name, sha256, ranges)
        if name not in self._whole_files:
            everything = CheckedRange(0, self._sizes_to_fetch_whole[name], sha256)
            (self._whole_files[name],) = self._read(name, sha256, [everything])
        return [self._whole_files[name][offset : offset + size] for offset, size, _ in ranges]

    def _read(self, name: str, sha256: str, ranges: Sequence[CheckedRange]) -> list[bytes]:
        under_way, cache = self._under_way(), self._cache()
        not_empty = [wanted for wanted in ranges if wanted.size]
        found = cache.get(sha256, [each for each in not_empty if (name, each) not in under_way]) if cache else {}
        downloads = self._start(name, sha256, [wanted for wanted in not_empty if wanted not in found])
        try:
            for wanted in downloads:
                found[wanted] = downloads[wanted].read(wanted)
        except BaseException as error:
            under_way.clear()  # A later read must try again.
            # A caller that keeps the error must not keep the other downloads running through its traceback.
            downloads.clear()
            traceback.clear_frames(error.__traceback__)
            raise
        return [found.get(wanted, b"") for wanted in ranges]

    def _start(self, name: str, sha256: str, ranges: Sequence[CheckedRange]) -> dict[CheckedRange, Prefetch]:
        """Return the download of each range, and start those that are not under way."""
        under_way = self._under_way()
        downloads = {wanted: download for wanted in ranges if (download := under_way.get((name, wanted)))}
        for run in _plan_requests(sorted(set(ranges) - set(downloads))):
            work = _download(self._address.child(name), sha256, run, self._cache())
            download = Prefetch(self._address.client().start(work), run)
            for wanted in run:
                downloads[wanted] = under_way[name, wanted] = download
        return downloads

    def _under_way(self) -> _Downloads:
        """This process's downloads that someone still holds, by file name and range."""
        return self._under_way_by_process.setdefault(os.getpid(), weakref.WeakValueDictionary())

    def _cache(self) -> DiskCache | None:
        folder = self._cache_folder
        return open_cache(folder, self._address.settings.cache_size, os.getpid()) if folder else None


def _plan_requests(ranges: Sequence[CheckedRange]) -> list[list[CheckedRange]]:
    """Group sorted ranges into requests, joining across the smallest gaps for as long as the waste allows."""
    gaps = [after.offset - before.stop for before, after in pairwise(ranges)]
    allowance = _MAX_WASTE * sum(wanted.size for wanted in ranges)
    joins_previous = set()
    for index in sorted(range(len(gaps)), key=gaps.__getitem__):
        allowance -= gaps[index]
        if allowance < 0:
            break
        joins_previous.add(index + 1)
    runs: list[list[CheckedRange]] = []
    for index, wanted in enumerate(ranges):
        if index in joins_previous and wanted.stop - runs[-1][0].offset <= _MAX_REQUEST_BYTES:
            runs[-1].append(wanted)
        else:
            runs.append([wanted])
    return runs


async def _download(
    address: Address, sha256: str, ranges: Sequence[CheckedRange], cache: DiskCache | None
) -> dict[CheckedRange, bytes]:
    """Download neighbouring ranges in one request, and once more if a checksum fails. Only good bytes are cached."""
    claim = cache.claim(sha256, ranges[0].offset, ranges[-1].stop, address.settings.timeout) if cache else nullcontext()
    async with address.client().download_slots, claim:
        # Another process may have downloaded them meanwhile. The cache's small files are read and written right here,
        # because a thread would wait far longer for the GIL than this waits for the disk.
        found = cache.get(sha256, ranges) if cache else {}
        missing = [wanted for wanted in ranges if wanted not in found]
        for is_second_try in (False, True):
            if not missing:
                break
            if is_second_try:
                address.forget()
            start = missing[0].offset
            data = await address.read_async(start, missing[-1].stop - start)
            found |= {wanted: data[wanted.offset - start : wanted.stop - start] for wanted in missing}
            good = {wanted: found[wanted] for wanted in missing if wanted.matches(found[wanted])}
            missing = [wanted for wanted in missing if wanted not in good]
            if cache and cache.put(sha256, good):
                await asyncio.shield(asyncio.to_thread(cache.evict))
    return found
