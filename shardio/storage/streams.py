"""Remote input files as binary file objects. Those of `fs.open` would not retry, nor notice a change."""

import hashlib
import io
import zlib
from asyncio import IncompleteReadError
from typing import Any

from fsspec.spec import AbstractBufferedFile

from shardio.errors import InputError
from shardio.storage.address import Address

_MIN_READ_AHEAD, _MAX_READ_AHEAD = 64 << 10, 8 << 20
_DOWNLOAD_STEP = 1 << 20


def changed_error(address: Address) -> InputError:
    return InputError(f"{address.label} changed while it was being read")


class RangeStream(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable file that reads further ahead the longer it is read in sequence, so that a probe fetches little."""

    def __init__(self, address: Address, size: int) -> None:
        # fsspec's cache then adds no read-ahead of its own, and keeps whatever `_fetch_range` returns.
        super().__init__(None, address.label, block_size=0, cache_type="readahead", size=size)
        self.blocksize = _MIN_READ_AHEAD  # The step of `readline`.
        self.details = {"name": address.label, "size": size}
        self._address = address
        self._sequence_start = self._sequence_end = 0
        self.md5: str | None = None  # Set if one request brought the whole file.

    def _fetch_range(self, start: int, end: int) -> bytes:
        if not 0 <= start - self._sequence_end <= _MIN_READ_AHEAD:
            self._sequence_start = start
        read_ahead = min(max((start - self._sequence_start) // 2, _MIN_READ_AHEAD), _MAX_READ_AHEAD)
        self._sequence_end = end = min(max(end, start + read_ahead), self.size)
        extra = 1 if end == self.size else 0  # A byte past the end would show that the file has grown.
        data = self._address.read(start, end - start + extra)
        if len(data) != end - start:
            raise changed_error(self._address)
        self.md5 = hashlib.md5(data, usedforsecurity=False).hexdigest() if len(data) == self.size else None
        return data


class DownloadStream(io.RawIOBase):
    """A file from a web server without ranges, read as it arrives and in bounded memory.

    After a failure the file is requested again, and must begin with the bytes that were already read.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._client: Any = address.client()
        self._response: Any = None
        self._position = 0
        self._crc = 0  # Of the bytes before the position.

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(_DOWNLOAD_STEP), b""))
        data: bytes = self._address.call("read", lambda fs, url: self._client.run(self._read(url, size)))
        self._position += len(data)
        self._crc = zlib.crc32(data, self._crc)
        return data

    def close(self) -> None:
        if self._response:
            self._client.start(self._disconnect())
        super().close()

    async def _read(self, url: str, size: int) -> bytes:
        try:
            if not self._response:
                await self._connect(url)
            return await self._receive(size)
        except BaseException:
            await self._disconnect()
            raise

    async def _connect(self, url: str) -> None:
        self._response = await self._client.open_download(url)
        crc = 0
        for start in range(0, self._position, _DOWNLOAD_STEP):
            crc = zlib.crc32(await self._receive(min(_DOWNLOAD_STEP, self._position - start)), crc)
        if crc != self._crc:
            raise changed_error(self._address)

    async def _receive(self, size: int) -> bytes:
        try:
            return bytes(await self._response.content.readexactly(size))
        except IncompleteReadError as end_of_file:  # A connection that breaks raises another error.
            return end_of_file.partial

    async def _disconnect(self) -> None:
        if self._response:
            self._response.close()
            self._response = None
