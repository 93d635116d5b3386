"""A folder in an object store, on a web server, or in any other fsspec file system."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, BinaryIO, cast

from shardio.errors import InputError, StorageError, UsageError
from shardio.parallel import map_on_threads
from shardio.storage.address import Address, ExistsError
from shardio.storage.clients import MAX_DOWNLOADS, file_info, version_of
from shardio.storage.downloads import Downloader
from shardio.storage.interface import (
    READ_STEP,
    FileInfo,
    Folder,
    HeldLock,
    MissingError,
    NewFile,
    RangeReader,
    UnsupportedError,
    reporting,
)
from shardio.storage.lease import lease
from shardio.storage.ranges import Range, read_joined
from shardio.storage.streams import DownloadStream, RangeStream, changed_error


class RemoteFolder(Folder):
    """A folder at a URL. It has no rename and no true lock. Over HTTP it has no listing and no writing either."""

    supports_locking = False
    high_latency = True
    concurrency = 16

    def __init__(self, address: Address, durable: bool = True) -> None:
        self._address = address
        self.label = address.label
        self.path = address.label.rstrip("/")
        self.durable = durable
        self.supports_listing = not address.is_http
        self.visible_to_other_processes = not self.label.startswith("memory:")

    def full_path(self, name: str = "") -> str:
        return self._address.child(name).full_url()

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self._address.child(name), self.durable)

    def exists(self, name: str = "") -> bool:
        with suppress(MissingError):
            self.info(name)
            return True
        return False

    def is_folder(self) -> bool:
        with suppress(MissingError):
            return self.supports_listing and self.info().is_folder
        return False

    def names(self) -> list[str]:
        """A missing folder counts as empty: in an object store, a folder is only the start of its files' names."""
        with suppress(MissingError):
            return sorted({name.strip("/") for name, _ in self.entries()} - {""})
        return []

    def entries(self, name: str = "", deep: bool = False) -> list[tuple[str, FileInfo]]:
        """Some tools mark a folder with an empty file, which is listed with a name that is empty or ends in a slash."""
        if not self.supports_listing:
            raise StorageError(f"{self.label}: cannot list a folder over HTTP")

        def list_entries(fs: Any, path: str) -> list[tuple[str, FileInfo]]:
            listed = self._address.client().listing(path, deep)
            prefix = f"{path.strip('/')}/".lstrip("/")
            entries = [(details["name"].lstrip("/"), file_info(details)) for details in listed]
            return [(inner.removeprefix(prefix), info) for inner, info in entries if inner.startswith(prefix)]

        return self._address.child(name).call("list the folder", list_entries)

    def info(self, name: str = "") -> FileInfo:
        return self._address.child(name).call("read", lambda fs, path: self._address.client().info(path))

    def size(self, name: str) -> int:
        file, info = self._address.child(name), self.info(name)
        if info.is_folder:
            raise MissingError(f"{file.label}: cannot read: it is a folder")
        if info.size is not None:
            return info.size
        # The server ignores ranges, so the client downloads the file once and serves these reads from its copy.
        file.forget()
        size = 0
        while data := file.read(size, READ_STEP):
            size += len(data)
        return size

    def read(self, name: str, most: int = -1) -> bytes:
        file = self._address.child(name)
        file.forget()
        if most < 0:
            return file.read()
        # gcsfs splits a long range into parts, and fails if a part lies past the end of the file. So a long range is
        # asked for only once the file's size is known. Each request starts at 0, so that it gets a single version.
        wanted = min(most, READ_STEP)
        while len(data := file.read(0, wanted)) == wanted < most:
            size = self.info(name).size
            wanted = most if size is None else min(most, max(size, wanted) + 1)
        return data

    def read_ranges(self, name: str, ranges: Iterable[Range]) -> list[bytes]:
        file = self._address.child(name)

        def read_all(joined: list[Range]) -> Iterator[bytes]:
            return map_on_threads(lambda wanted: file.read(*wanted), joined, min(len(joined), MAX_DOWNLOADS))

        return read_joined(ranges, read_all)

    def range_reader(self, largest_file: int, cache: bool) -> RangeReader:
        settings = self._address.settings
        cache = cache and self.durable and settings.cache_folder is not None
        if cache and largest_file > settings.cache_size:
            raise UsageError(
                f"a cache of {settings.cache_size:,} bytes is too small for {self.label}, whose largest file has "
                f"{largest_file:,}: raise SHARDIO_CACHE_SIZE, or set SHARDIO_CACHE=off"
            )
        return Downloader(self._address, cache)

    @contextmanager
    def open(self, name: str, info: FileInfo, verify_unchanged: bool = True) -> Iterator[BinaryIO]:
        file = self._address.child(name)
        with reporting("read", file.label):
            if info.size is None:
                with DownloadStream(file) as download:
                    yield cast(BinaryIO, download)
                return
            stream = RangeStream(file, info.size)
            try:
                yield cast(BinaryIO, stream)
            except InputError:
                self._require_unchanged(name, info)  # Ranges from two versions would look like bad input.
                raise
            # Most ETags of S3 are the file's MD5, which spares a small file the second request.
            if verify_unchanged and (stream.md5,) != info.version:
                self._require_unchanged(name, info)

    def require_writable(self) -> None:
        if self._address.is_http:
            raise StorageError(f"{self.label}: cannot write over HTTP: write to a folder or an object store")

    def make(self) -> None:
        def make_folder(fs: Any, path: str) -> None:
            # Object stores, whose clients are all asynchronous, need no folders, and would create a mistyped bucket.
            if not fs.async_impl:
                fs.makedirs(path, exist_ok=True)

        self._target().call("create the folder", make_folder)

    def create(self) -> NewFile:
        return _Upload(self._target())

    def write(self, name: str, data: bytes) -> None:
        self._target(name).call("write", lambda fs, path: fs.pipe_file(path, data))

    def remove(self, name: str) -> None:
        with suppress(MissingError):
            self._target(name).call("delete", lambda fs, path: fs.rm_file(path))

    def remove_all(self) -> None:
        """Delete the files one by one, because fsspec's recursive delete takes a * or [ in a name for a pattern."""
        folder = self._target()
        with suppress(MissingError):
            names = [name for name, _ in self.entries(deep=True)]
            list(map_on_threads(self.remove, names, min(len(names), MAX_DOWNLOADS)))
            folder.call("delete", _remove_empty_folders)

    def lock(self, name: str) -> AbstractContextManager[HeldLock | None]:
        return lease(self, name)

    def write_new(self, name: str, data: bytes) -> bool:
        attempts = 0

        def put(fs: Any, path: str) -> None:
            nonlocal attempts
            attempts += 1
            fs.pipe_file(path, data, mode="create")

        try:
            self._target(name).call("write", put)
        except ExistsError:
            return attempts > 1 and self.read(name) == data  # An earlier attempt may have worked, and lost its answer.
        return True

    def version(self, name: str) -> str | None:
        client = self._address.client()
        try:
            return self._address.child(name).call("read", lambda fs, path: version_of(client.details(path)))
        except MissingError:
            return None

    def replace(self, name: str, data: bytes, version: str) -> bool:
        def put(fs: Any, path: str) -> None:
            condition = {"IfMatch": version} if version and "s3" in fs.protocol else {}
            fs.pipe_file(path, data, **condition)

        try:
            self._target(name).call("write", put)
        except (ExistsError, MissingError):
            return False
        except UnsupportedError:
            self.write(name, data)
        return True

    def _target(self, name: str = "") -> Address:
        """The address of a file that is about to be written or deleted."""
        self.require_writable()
        if re.match(r"s3a?://.*(//|/\.\.?/)", self.path + "/"):
            raise StorageError(f"{self.label}: cannot write: S3 servers differ on what an empty part, . or .. means")
        return self._address.child(name)

    def _require_unchanged(self, name: str, info: FileInfo) -> None:
        now = self.info(name)
        if now.size != info.size or (info.version and now.version != info.version):
            raise changed_error(self._address.child(name))


class _Upload:
    """A file that grows in the system's temporary folder, and is sent when it is whole."""

    def __init__(self, folder: Address) -> None:
        self._folder = folder
        with reporting("write", tempfile.gettempdir()):
            self._file = tempfile.NamedTemporaryFile(prefix="shardio-")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        with reporting("write", self._file.name):
            self._file.write(data)
            self._file.flush()

    def publish(self, name: str) -> None:
        with self._file:
            self._folder.child(name).call("write", lambda fs, path: fs.put_file(self._file.name, path))

    def discard(self) -> None:
        with suppress(OSError):  # Closing writes what a full disk has left in the buffer.
            self._file.close()


def _remove_empty_folders(fs: Any, path: str) -> None:
    if not fs.async_impl:
        for folder, _, _ in list(fs.walk(path, topdown=False)):
            with suppress(FileNotFoundError):
                fs.rmdir(folder)
