"""A file at a URL, read as a local one is."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO, cast

from shardio.errors import InputError
from shardio.sources.compression import HEAD
from shardio.sources.parts import PART_BYTES
from shardio.storage.address import Address
from shardio.storage.download import Download
from shardio.storage.stats import Stat


@dataclass(frozen=True)
class RemoteFile:
    """One version of a file. Nothing here is fit for a key, since the address may hold credentials."""

    root: Address = field(repr=False)  # shared by the files of a folder, so that it is pickled once
    name: str = field(repr=False)
    size: int | None  # None if the server sends only the whole
    version: str
    data: bytes | None = field(default=None, repr=False)  # if it was fetched ahead

    @classmethod
    def of(cls, root: Address, name: str, stat: Stat) -> "RemoteFile":
        """An ETag may come with its quotes in a listing and without them alone, or the other way round."""
        return cls(root, name, stat.size, stat.version.strip('"')) if stat.has_ranges else cls(root, name, None, "")

    @property
    def address(self) -> Address:
        return self.root.child(self.name) if self.name else self.root

    @contextmanager
    def open(self, checked: bool) -> Iterator[BinaryIO]:
        if self.size is None or self.data is not None:
            with Download(self.address) if self.data is None else io.BytesIO(self.data) as whole:
                yield cast(BinaryIO, whole)
            return
        stream = _Ranges(self, self.size)
        try:
            yield cast(BinaryIO, stream)
        except InputError:
            self._check()  # two versions joined would look like damage
            raise
        if checked and not stream.proves(self.version):
            self._check()

    def read(self, start: int, size: int) -> bytes:
        """One request, for bytes that the file is known to have."""
        more = start + size == self.size  # a byte past the end would show that the file has grown
        if len(data := self.address.read(start, size + more)) != size:
            raise self._changed()
        return data

    def _check(self) -> None:
        now = self.of(self.root, self.name, self.address.stat())
        if now.size != self.size or self.version not in ("", now.version):
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{self.address.label} changed while it was being read")


class _Ranges(io.RawIOBase):
    """Reads further ahead the longer it is read in sequence, so that a probe is small and a long read is few."""

    def __init__(self, file: RemoteFile, size: int) -> None:
        self._file, self._size = file, size
        self._held = b""
        self._start = self._at = self._run = 0  # where the held bytes start, the position, and bytes in sequence

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("an offset lies before the start of the file")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._at + size, self._size)
        inside = self._at >= self._start
        data = self._held[self._at - self._start : stop - self._start] if inside and stop > self._at else b""
        if (start := self._at + len(data)) < stop:
            near = inside and start <= self._start + len(self._held) + HEAD
            self._run = self._run if near else 0
            ahead = min(max(self._run // 2, HEAD), PART_BYTES, self._size - start)
            self._start, self._held = start, self._file.read(start, max(stop - start, ahead))
            self._run += len(self._held)
            data += self._held[: stop - start]
        self._at += len(data)
        return data

    def proves(self, version: str) -> bool:
        """Most ETags of S3 are the file's MD5, which spares a small file a second request."""
        whole = len(self._held) == self._size
        return whole and hashlib.md5(self._held, usedforsecurity=False).hexdigest() == version
