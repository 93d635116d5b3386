"""A folder in an object store or on a web server."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from shardio.errors import StorageError
from shardio.storage.address import Address, ExistsError, MissingError
from shardio.storage.interface import FileInfo, Folder, NewFile, reporting
from shardio.storage.local import joined
from shardio.storage.remotefile import RemoteFile as _RemoteFile
from shardio.storage.stats import Stat
from shardio.storage.threads import each


class RemoteFolder(Folder):
    """A file appears whole or not at all. There is no rename and no lock; over HTTP, no listing and no writing."""

    supports_locking = False
    high_latency = True
    concurrency = 16

    def __init__(self, address: Address, durable: bool = True) -> None:
        self.address, self.durable = address, durable
        self.label, self.path = address.label, address.label.rstrip("/")
        self.supports_listing = not address.is_http
        self.visible_to_other_processes = not self.label.startswith("memory:")

    def full_path(self, name: str = "") -> str:
        return self.address.child(name).full_url()

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.address.child(name), self.durable)

    def entries(self, name: str = "", deep: bool = False) -> list[tuple[str, FileInfo]]:
        return [(inner, _info(stat)) for inner, stat in self.address.child(name).entries(deep)]

    def info(self, name: str = "") -> FileInfo:
        return _info(self.address.child(name).stat())

    @contextmanager
    def open(self, name: str, info: FileInfo, checked: bool = True) -> Iterator[BinaryIO]:
        file = _RemoteFile(self.address, name, info.size, str(info.version[0]) if info.version else "")
        with reporting("read", self.place(name)), file.open(checked) as stream:
            yield stream

    def require_writable(self) -> None:
        writable(self.address)

    def version(self, name: str) -> str | None:
        with suppress(MissingError):
            return self.address.child(name).stat().version
        return None

    def exists(self, name: str = "") -> bool:
        with suppress(MissingError):
            return bool((self.address.child(name) if name else self.address).stat())
        return False

    def is_folder(self) -> bool:
        with suppress(MissingError):
            return self.listable and self.address.stat().is_folder
        return False

    def names(self) -> list[str]:
        """Empty if nothing is there: in an object store, a folder is only the start of its files' names."""
        if not self.listable:
            raise StorageError(f"{self.label}: cannot list a folder over HTTP")
        with suppress(MissingError):
            return sorted({name.strip("/") for name, _ in self.address.entries(deep=False)} - {""})
        return []

    def size(self, name: str) -> int:
        return self.address.child(name).size()

    def read(self, name: str, most: int = -1) -> bytes:
        file = self.address.child(name)
        file.forget()  # what is read whole, such as a manifest, may have changed
        return file.read(0, None if most < 0 else most)

    def read_ranges(self, name: str, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        file, runs = self.address.child(name), joined(ranges)
        found = each(lambda run: file.read(run[0], run[1] - run[0]), runs)
        return [
            data[offset - start : offset - start + size]
            for (start, _, inside), data in zip(runs, found, strict=True)
            for offset, size in inside
        ]

    def make(self) -> None:
        """Object stores, whose clients are all asynchronous, need no folders, and would make a mistyped bucket."""
        self._writable().call("create the folder", lambda fs, path: fs.async_impl or fs.makedirs(path, exist_ok=True))

    def create(self) -> "Upload":
        return Upload(self._writable())

    def write(self, name: str, data: bytes) -> None:
        self._writable().child(name).call("write", lambda fs, path: fs.pipe_file(path, data))

    def write_new(self, name: str, data: bytes) -> bool:
        """Write a file only if there is none of that name, and say whether that was so. Of two rivals, one wins."""
        attempts = 0

        def put(fs: Any, path: str) -> None:
            nonlocal attempts
            attempts += 1
            fs.pipe_file(path, data, mode="create")

        try:
            self._writable().child(name).call("write", put)
        except ExistsError:
            return attempts > 1 and self.read(name) == data  # an attempt may have worked, and its answer got lost
        return True

    def replace(self, name: str, data: bytes, version: str) -> bool:
        """On S3, an ExistsError unless the file still has that version. Other stores just write."""

        def put(fs: Any, path: str) -> None:
            fs.pipe_file(path, data, **({"IfMatch": version} if version and "s3" in fs.protocol else {}))

        try:
            self._writable().child(name).call("write", put)
        except (ExistsError, MissingError):
            return False
        except StorageError as error:
            if "HTTP 501" not in str(error):
                raise
            self.write(name, data)
        return True

    def sync(self) -> None:
        """What a server has accepted is safe."""

    def remove(self, name: str) -> None:
        with suppress(MissingError):
            self._writable().child(name).call("delete", lambda fs, path: fs.rm_file(path))

    def remove_all(self) -> None:
        """One by one, because fsspec's recursive delete would take a * or [ in the folder's name for a pattern."""
        with suppress(MissingError):
            each(self.remove, [name for name, _ in self._writable().entries(deep=True)])
            self.address.call("delete", _remove_folders)

    def remove_if_empty(self) -> None:
        """An object store's folder goes with its last file."""

    def _writable(self) -> Address:
        return writable(self.address)


def _info(stat: Stat) -> FileInfo:
    if not stat.has_ranges:
        return FileInfo(None)
    return FileInfo(stat.size, (stat.version.strip('"'),) if stat.version else (), stat.is_folder)


def writable(address: Address) -> Address:
    if address.is_http:
        raise StorageError(f"{address.label}: cannot write over HTTP: write to a folder or an object store")
    if re.match(r"s3a?://.*(//|/\.\.?/)", address.label.rstrip("/") + "/"):
        raise StorageError(f"{address.label}: cannot write: S3 servers differ on what an empty part, . or .. means")
    return address


class Upload(NewFile):
    """Grows in the system's temporary folder, and is sent when it is whole."""

    def __init__(self, folder: Address) -> None:
        self._address = folder
        with reporting("write", tempfile.gettempdir()):
            self._file = tempfile.NamedTemporaryFile(prefix="shardio-")  # noqa: SIM115 - deleted when it is dropped

    def write(self, data: bytes) -> None:
        with reporting("write", self._file.name):
            self._file.write(data)
            self._file.flush()

    def publish(self, name: str) -> None:
        with self._file:
            self._address.child(name).call("write", lambda fs, path: fs.put_file(self._file.name, path))


def _remove_folders(fs: Any, path: str) -> None:
    if not fs.async_impl:
        for folder, _, _ in list(fs.walk(path, topdown=False)):
            with suppress(FileNotFoundError):
                fs.rmdir(folder)
