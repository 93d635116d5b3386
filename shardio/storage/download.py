"""A file from a web server that sends only the whole, read as it comes."""

import io
import zlib
from functools import partial
from typing import Any

from shardio.errors import InputError
from shardio.storage.address import Address

_STEP = 1 << 20


class Download(io.RawIOBase):
    """One response, in bounded memory. After a fault the file is asked for again, and must begin as it did."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._response: Any = None
        self._done = self._checksum = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._done

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(_STEP), b""))
        data = self._address.over_http(partial(self._read, size))
        self._done, self._checksum = self._done + len(data), zlib.crc32(data, self._checksum)
        return data

    def close(self) -> None:
        if self._response:
            self._address.over_http(self._drop)
        super().close()

    async def _read(self, size: int, http: Any, url: str) -> bytes:
        try:
            if not self._response:
                await self._begin(http, url)
            return await self._take(size)
        except BaseException:
            await self._drop(http, url)
            raise

    async def _begin(self, http: Any, url: str) -> None:
        self._response = await http.open(url)
        checksum = 0
        for start in range(0, self._done, _STEP):
            checksum = zlib.crc32(await self._take(min(_STEP, self._done - start)), checksum)
        if checksum != self._checksum:
            raise InputError(f"{self._address.label} changed while it was being read")

    async def _take(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and (more := await self._response.content.read(size - len(data))):
            data += more
        return bytes(data)

    async def _drop(self, http: Any, url: str) -> None:
        response, self._response = self._response, None
        if response:
            response.close()
