"""Checked ranges of a remote dataset's files: from a request made earlier, else the cache, else the server."""

import hashlib
import os
import traceback
import weakref
import zlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from shardio.errors import UsageError
from shardio.storage.address import Address
from shardio.storage.cache import Cache, cache_at
from shardio.storage.threads import Task

_MOST_JOINED = 1 << 20
_MOST_WASTE = 1 / 3  # unwanted bytes between joined ranges, for each wanted one


class Span(NamedTuple):
    offset: int
    size: int
    checksum: int | str  # a CRC-32 or a SHA-256

    def holds(self, data: bytes | None) -> bool:
        if data is None or len(data) != self.size:
            return False
        found = zlib.crc32(data) if isinstance(self.checksum, int) else hashlib.sha256(data).hexdigest()
        return found == self.checksum


class Request:
    """Neighbouring spans on their way. Whoever holds it keeps its bytes in memory; dropped by all, it is cancelled."""

    def __init__(self, task: Task[dict[Span, bytes]], spans: Sequence[Span]) -> None:
        self.task, self.unread = task, set(spans)
        self.bytes = sum(span.size for span in spans)


class Fetcher:
    """Files are given by `name` and by `content`, a hash of their bytes that keys the cache."""

    def __init__(self, folder: Address, cached: bool) -> None:
        self._folder, self._cached = folder, cached and folder.settings.cache is not None
        self._by_process: dict[int, weakref.WeakValueDictionary[tuple[str, Span], Request]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self._folder, self._cached)

    def require_room(self, size: int) -> None:
        if self._cached and size > (limit := self._folder.settings.cache_size):
            raise UsageError(
                f"a cache of {limit:,} bytes is too small for {self._folder.label}, whose largest file has {size:,}: "
                "raise SHARDIO_CACHE_SIZE, or set SHARDIO_CACHE=off"
            )

    def start(self, name: str, content: str, spans: Iterable[Span]) -> set[Request]:
        """Begin to download those of these spans that are not in the cache."""
        wanted = [span for span in spans if span.size]
        if cache := self._cache():
            there = cache.has(content, [span[:2] for span in wanted])
            wanted = [span for span, has in zip(wanted, there, strict=True) if not has]
        return set(self._request(name, content, wanted, urgent=False).values())

    def read(self, name: str, content: str, spans: Sequence[Span]) -> list[bytes]:
        """Bytes that the server sent wrong twice are returned as they are, for the caller's own check to report."""
        coming = self._coming(name, spans)
        found = _from_cache(self._cache(), content, [span for span in spans if span.size and span not in coming])
        rest = [span for span in spans if span.size and span not in coming and span not in found]
        coming |= self._request(name, content, rest, urgent=True)
        try:
            for span in coming:
                coming[span].unread.discard(span)
                found[span] = coming[span].task.result()[span]
        except BaseException as error:
            self._known().clear()  # a later read must try anew
            coming.clear()  # an error that is kept must not keep the other requests going
            traceback.clear_frames(error.__traceback__)
            raise
        return [found.get(span, b"") for span in spans]

    def _known(self) -> weakref.WeakValueDictionary[tuple[str, Span], Request]:
        """A fork leaves the parent's threads behind, so its requests would never end here."""
        if (pid := os.getpid()) not in self._by_process:
            self._by_process[pid] = weakref.WeakValueDictionary()
        return self._by_process[pid]

    def _coming(self, name: str, spans: Sequence[Span]) -> dict[Span, Request]:
        known = self._known()
        return {span: request for span in spans if (request := known.get((name, span)))} if known else {}

    def _cache(self) -> Cache | None:
        settings = self._folder.settings
        return cache_at(settings.cache, settings.cache_size, os.getpid()) if self._cached else None

    def _request(self, name: str, content: str, spans: Sequence[Span], urgent: bool) -> dict[Span, Request]:
        known, requests = self._known(), self._coming(name, spans)
        for run in _runs(sorted(set(spans) - set(requests))):
            work = partial(_fetch, self._folder.child(name), self._cache(), content, run)
            request = Request(Task(work, urgent), run)
            for span in run:
                requests[span] = known[name, span] = request
        return requests


def _runs(spans: Sequence[Span]) -> list[list[Span]]:
    """Join across the smallest gaps, as long as the waste allows."""
    gaps = [after.offset - before.offset - before.size for before, after in pairwise(spans)]
    allowed, bridged = _MOST_WASTE * sum(span.size for span in spans), set()
    for index in sorted(range(len(gaps)), key=gaps.__getitem__):
        if (allowed := allowed - gaps[index]) >= 0:
            bridged.add(index + 1)
    runs: list[list[Span]] = []
    for index, span in enumerate(spans):
        if index in bridged and span.offset + span.size - runs[-1][0].offset <= _MOST_JOINED:
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _from_cache(cache: Cache | None, content: str, spans: Sequence[Span]) -> dict[Span, bytes]:
    if not (cache and spans):
        return {}
    found = zip(spans, cache.get(content, [span[:2] for span in spans]), strict=True)
    return {span: data for span, data in found if data and span.holds(data)}


def _fetch(file: Address, cache: Cache | None, content: str, spans: Sequence[Span]) -> dict[Span, bytes]:
    start, stop = spans[0].offset, spans[-1].offset + spans[-1].size
    with cache.claim(content, start, stop, file.settings.timeout) if cache else nullcontext():
        found = _from_cache(cache, content, spans)  # another process may have fetched them by now
        missing = [span for span in spans if span not in found]
        for again in (False, True):
            if not missing:
                break
            if again:
                file.forget()
            start, stop = missing[0].offset, missing[-1].offset + missing[-1].size
            data = file.read(start, stop - start, not again)
            found |= {span: data[span.offset - start : span.offset - start + span.size] for span in missing}
            good = {span.offset: found[span] for span in missing if span.holds(found[span])}
            missing = [span for span in missing if span.offset not in good]
            if cache:
                cache.put(content, good)
    return found
