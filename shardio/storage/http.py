"""Ranges over HTTP. fsspec's own calls hide the status and the headers, which tell whether a range was honoured."""

import asyncio
import logging
import os
import re
import tempfile
from collections import OrderedDict
from collections.abc import Coroutine, Mapping
from typing import IO, Any

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from shardio.storage.settings import Settings
from shardio.storage.stats import Stat

_MOST_FILES = 256


class Http:
    """Runs on fsspec's event loop. From a server that ignores ranges, whole files are kept in temporary ones."""

    def __init__(self, settings: Settings, options: Mapping[str, Any]) -> None:
        patience = aiohttp.ClientTimeout(sock_connect=settings.timeout, sock_read=settings.timeout)
        client = {"timeout": patience, **options.get("client_kwargs", {})}
        self.fs = HTTPFileSystem(**{**options, "client_kwargs": client, "skip_instance_cache": True})
        self._most_bytes = settings.cache_size
        self._whole: OrderedDict[tuple[str, str], IO[bytes]] = OrderedDict()
        self._downloading = asyncio.Lock()
        self._warned = False

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Wait for it, from any thread but the loop's."""
        return sync(self.fs.loop, lambda: work)

    async def read(self, url: str, start: int, size: int | None, visit: str) -> bytes:
        """Whole files are reused only within one `visit`, so a later one sees the server's."""
        key = _key(url, visit)
        if key not in self._whole:
            async with await self._get(url, start, size) as response:
                if response.status == 416:
                    return b""
                if response.status == 206:
                    return await _range(response, start, size)
                if start == 0 and (size is None or (_length(response) or size + 1) <= size):
                    return bytes(await response.read())
            await self._download(url, key)
        self._whole.move_to_end(key)
        file = self._whole[key]
        return os.pread(file.fileno(), max(0, min(file.tell() if size is None else size, file.tell() - start)), start)

    async def stat(self, url: str) -> Stat:
        """Not by HEAD, which a signed URL does not allow."""
        async with await self._get(url, 0, 1, decompress=False) as response:
            if response.status == 416 or response.content_length == 0:
                return Stat(0)
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status != 206 or not total.isdecimal():
                return Stat(_length(response) if response.status == 200 else None, has_ranges=False)
            await response.read()  # so that the connection is used again
            version = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            return Stat(int(total), version, has_ranges=_coding(response) == "identity")

    async def measure(self, url: str, visit: str) -> int:
        """The size of a file whose server does not tell it."""
        await self._download(url, _key(url, visit))
        return self._whole[_key(url, visit)].tell()

    async def open(self, url: str) -> Any:
        """A response with the whole file. gzip and zstd are left for the caller to undo, as in any file."""
        response = await self._get(url, decompress=False)
        if _coding(response) in ("deflate", "br"):
            response.close()
            return await self._get(url)
        return response

    def forget(self, url: str, visit: str) -> None:
        self.fs.loop.call_soon_threadsafe(lambda: (file := self._whole.pop(_key(url, visit), None)) and file.close())

    async def _get(self, url: str, start: int = 0, size: int | None = None, decompress: bool = True) -> Any:
        options = {**self.fs.kwargs, "auto_decompress": decompress}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if start or size is not None:
            headers["Range"] = f"bytes={start}-{'' if size is None else start + size - 1}"
        session = await self.fs.set_session()
        response = await session.get(self.fs.encode_url(url), headers=headers, **options)
        if response.status not in (200, 206, 416):  # raise_for_status would pass a redirect that leads nowhere
            response.release()
            raise aiohttp.ClientResponseError(
                response.request_info, (), status=response.status, message=response.reason or ""
            )
        return response

    async def _download(self, url: str, key: tuple[str, str]) -> None:
        async with self._downloading:
            if key in self._whole:
                return
            file = tempfile.TemporaryFile()  # noqa: SIM115 - it outlives the call
            try:
                async with await self._get(url) as response:
                    async for piece in response.content.iter_any():
                        file.write(piece)
                file.flush()
            except BaseException:
                file.close()
                raise
            kept = self._whole
            while kept and (
                len(kept) >= _MOST_FILES or file.tell() + sum(each.tell() for each in kept.values()) > self._most_bytes
            ):
                kept.popitem(last=False)[1].close()
            kept[key] = file
            if not self._warned:
                self._warned = True
                logging.getLogger("shardio").warning("%s ignores Range, so whole files are fetched", response.url.host)


def _key(url: str, visit: str) -> tuple[str, str]:
    """Without the query, which changes whenever a URL is signed anew."""
    return url.partition("?")[0], visit


def _coding(response: Any) -> str:
    return str(response.headers.get("Content-Encoding", "identity")).lower()


def _length(response: Any) -> int | None:
    return response.content_length if _coding(response) == "identity" else None


async def _range(response: Any, start: int, size: int | None) -> bytes:
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
    if match and int(match[1]) == start:
        data: bytes = await response.read()
        end = start + len(data)
        if end == int(match[2]) + 1 and (len(data) == size or match[3] in ("*", str(end))):
            return data[:size]
    raise ConnectionError("the server sent another range than the one asked for")
