"""What a web server tells of a source, and its bytes from one that sends only the whole."""

import io
import zlib
from typing import Any

from shardio.errors import InputError
from shardio.storage.address import Address, on_loop

_STEP = 1 << 20


def stat(address: Address) -> tuple[int | None, str]:
    """The size, or None unless ranges of the file's own bytes can be had; and the version, if one is told."""

    async def ask(fs: Any, url: str) -> tuple[int | None, str]:
        async with await _get(fs, url, {"Range": "bytes=0-0"}) as response:  # a signed URL allows no HEAD
            if response.status == 416 or response.content_length == 0:
                return 0, ""
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status != 206 or not total.isdecimal() or _coding(response) != "identity":
                return None, ""
            await response.read()  # so that the connection is used again
            return int(total), response.headers.get("ETag") or response.headers.get("Last-Modified", "")

    return _call(address, ask)  # type: ignore[no-any-return]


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
        data: bytes = _call(self._address, self._read, size)
        self._done, self._checksum = self._done + len(data), zlib.crc32(data, self._checksum)
        return data

    def close(self) -> None:
        if self._response:
            _call(self._address, self._drop)
        super().close()

    async def _read(self, fs: Any, url: str, size: int) -> bytes:
        try:
            if not self._response:
                await self._begin(fs, url)
            return await self._take(size)
        except BaseException:
            await self._drop(fs, url)
            raise

    async def _begin(self, fs: Any, url: str) -> None:
        self._response = await _get(fs, url, {})
        if _coding(self._response) in ("deflate", "br"):  # gzip and zstd are undone later, as in any file
            self._response.close()
            self._response = await _get(fs, url, {}, decompress=True)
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

    async def _drop(self, fs: Any, url: str) -> None:
        response, self._response = self._response, None
        if response:
            response.close()


async def _get(fs: Any, url: str, headers: dict[str, str], decompress: bool = False) -> Any:
    headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
    session = await fs.set_session()
    response = await session.get(fs.encode_url(url), **fs.kwargs | {"headers": headers, "auto_decompress": decompress})
    if response.status != 416:  # an empty file has no first byte
        response.raise_for_status()
    return response


def _coding(response: Any) -> str:
    return str(response.headers.get("Content-Encoding", "identity")).lower()


def _call(address: Address, coroutine: Any, *arguments: Any) -> Any:
    return address.call("read", lambda fs, url: on_loop(fs, coroutine, fs, url, *arguments))
