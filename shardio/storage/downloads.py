"""Reads a remote dataset's ranges: from a download that began earlier, else from the cache, else from the server."""

import asyncio
import os
import traceback
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

from shardio.errors import UsageError
from shardio.parallel import wait_for_io
from shardio.storage.address import Address
from shardio.storage.cache import DiskCache, open_cache
from shardio.storage.ranges import CheckedRange, Prefetch, RangeReader, StoredFile

_MAX_REQUEST_BYTES = 1 << 20
_MAX_WASTE = 1 / 3  # The unwanted bytes between joined ranges, for each wanted byte.


class _Download(Prefetch):
    """One request for neighbouring ranges. It holds their bytes, and is cancelled when nobody holds it."""

    def __init__(self, future: Future[dict[CheckedRange, bytes]], ranges: Sequence[CheckedRange]) -> None:
        self._future = future
        self._pid = os.getpid()
        self.size = sum(wanted.size for wanted in ranges)
        self.unread = set(ranges)

    def __del__(self) -> None:
        if self._pid == os.getpid():
            self._future.cancel()

    def read(self, wanted: CheckedRange) -> bytes:
        self.unread.discard(wanted)
        return wait_for_io(self._future)[wanted]


_Downloads = weakref.WeakValueDictionary[tuple[str, CheckedRange], _Download]


class Downloader(RangeReader):
    """Downloads the ranges of the files in one remote folder, on the event loop of its client."""

    def __init__(self, folder: Address, largest_file: int, cache: bool) -> None:
        self._folder = folder
        self._cache_folder = folder.settings.cache_folder if cache else None
        self._whole_files: dict[str, bytes | None] = {}  # By name. None until the file is first read.
        self._downloads_by_process: dict[int, _Downloads] = {}
        limit = folder.settings.cache_size
        if self._cache_folder and largest_file > limit:
            raise UsageError(
                f"a cache of {limit:,} bytes is too small for {folder.label}, whose largest file has {largest_file:,}: "
                "raise SHARDIO_CACHE_SIZE, or set SHARDIO_CACHE=off"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_whole_files": dict.fromkeys(self._whole_files), "_downloads_by_process": {}}

    def expect_many_reads(self, file: StoredFile) -> None:
        self._whole_files.setdefault(file.name, None)

    def prefetch(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> set[Prefetch]:
        if file.name in self._whole_files:
            return set()
        cache = self._cache()
        missing = [wanted for wanted in ranges if wanted.size and not (cache and cache.has(file, wanted))]
        return set(self._start(file, missing).values())

    def read(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> list[bytes]:
        if file.name not in self._whole_files:
            return self._read(file, ranges)
        whole = self._whole_files[file.name]
        if whole is None:
            (whole,) = self._read(file, [CheckedRange(0, file.bytes, file.sha256)])
            self._whole_files[file.name] = whole
        return [whole[offset : offset + size] for offset, size, _ in ranges]

    def _read(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> list[bytes]:
        downloads = self._under_way(file, ranges)
        others = [wanted for wanted in ranges if wanted.size and wanted not in downloads]
        cache = self._cache()
        found = cache.get(file, others) if cache else {}
        downloads |= self._start(file, [wanted for wanted in others if wanted not in found])
        try:
            for wanted in downloads:
                found[wanted] = downloads[wanted].read(wanted)
        except BaseException as error:
            self._downloads().clear()  # A later read must try again.
            # A caller that keeps the error must not keep the other downloads running through its traceback.
            downloads.clear()
            traceback.clear_frames(error.__traceback__)
            raise
        return [found.get(wanted, b"") for wanted in ranges]

    def _start(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> dict[CheckedRange, _Download]:
        """Return the download of each range, and start those that are not under way."""
        downloads = self._under_way(file, ranges)
        known = self._downloads()
        for run in _plan_requests(sorted(set(ranges) - set(downloads))):
            work = _download(self._folder.child(file.name), file, run, self._cache())
            download = _Download(self._folder.client().start(work), run)
            for wanted in run:
                downloads[wanted] = known[file.name, wanted] = download
        return downloads

    def _under_way(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> dict[CheckedRange, _Download]:
        known = self._downloads()
        if not known:
            return {}
        return {wanted: download for wanted in ranges if (download := known.get((file.name, wanted)))}

    def _downloads(self) -> _Downloads:
        """The downloads that someone still holds. Those from before a fork would never end in the child."""
        pid = os.getpid()
        if pid not in self._downloads_by_process:
            self._downloads_by_process[pid] = weakref.WeakValueDictionary()
        return self._downloads_by_process[pid]

    def _cache(self) -> DiskCache | None:
        if self._cache_folder is None:
            return None
        return open_cache(self._cache_folder, self._folder.settings.cache_size, os.getpid())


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
    address: Address, file: StoredFile, ranges: Sequence[CheckedRange], cache: DiskCache | None
) -> dict[CheckedRange, bytes]:
    """Download neighbouring ranges in one request, and once more if a checksum fails. Only good bytes are cached."""
    claim = cache.claim(file, ranges[0].offset, ranges[-1].stop, address.settings.timeout) if cache else nullcontext()
    async with address.client().download_slots, claim:
        # Another process may have downloaded them meanwhile.
        found = await asyncio.to_thread(cache.get, file, ranges) if cache else {}
        missing = [wanted for wanted in ranges if wanted not in found]
        for is_second_try in (False, True):
            if not missing:
                break
            if is_second_try:
                address.forget()
                await asyncio.sleep(0)  # That takes effect in the loop's next turn.
            start = missing[0].offset
            data = await address.read_async(start, missing[-1].stop - start)
            found |= {wanted: data[wanted.offset - start : wanted.stop - start] for wanted in missing}
            good = {wanted: found[wanted] for wanted in missing if wanted.matches(found[wanted])}
            missing = [wanted for wanted in missing if wanted not in good]
            if cache:
                await asyncio.shield(cache.put(file, good))  # Cancelling must not leave the cache's total wrong.
    return found
