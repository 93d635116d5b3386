"""Remote input files as binary file objects. fsspec's own would not retry, nor notice that a file has changed."""

import hashlib
import io
import zlib
from asyncio import IncompleteReadError
from typing import Any

from shardio.errors import InputError
from shardio.storage.address import Address

_MIN_READ_AHEAD, _MAX_READ_AHEAD = 64 << 10, 8 << 20
_DOWNLOAD_STEP = 1 << 20


def changed_error(address: Address) -> InputError:
    return InputError(f"{address.label} changed while it was being read")


class RangeStream(io.RawIOBase):
    """A seekable file of known size, which is read by ranges.

    It reads further ahead the longer it is read in sequence, so a probe fetches little and a long read makes few
    requests.
    """

    def __init__(self, address: Address, size: int) -> None:
        self._address = address
        self._size = size
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0
        self._bytes_in_sequence = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        if origins[whence] + offset < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        data = self._take_buffered(stop)
        if self._position < stop:
            self._fill_buffer(stop)
            data += self._take_buffered(stop)
        return data

    def md5(self) -> str | None:
        """The file's MD5, if one request brought all of it."""
        if len(self._buffer) != self._size:
            return None
        return hashlib.md5(self._buffer, usedforsecurity=False).hexdigest()

    def _take_buffered(self, stop: int) -> bytes:
        if not self._buffer_start <= self._position < stop:
            return b""
        data = self._buffer[self._position - self._buffer_start : stop - self._buffer_start]
        self._position += len(data)
        return data

    def _fill_buffer(self, stop: int) -> None:
        start = self._position
        if not self._buffer_start <= start <= self._buffer_start + len(self._buffer) + _MIN_READ_AHEAD:
            self._bytes_in_sequence = 0
        read_ahead = min(max(self._bytes_in_sequence // 2, _MIN_READ_AHEAD), _MAX_READ_AHEAD)
        stop = min(max(stop, start + read_ahead), self._size)
        extra = 1 if stop == self._size else 0  # A byte past the end would show that the file has grown.
        data = self._address.read(start, stop - start + extra)
        if len(data) != stop - start:
            raise changed_error(self._address)
        self._buffer, self._buffer_start = data, start
        self._bytes_in_sequence += len(data)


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
