"""The one place where input is looked up, listed and opened."""

import glob
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TypeVar

from shardio.errors import InputError
from shardio.format import manifest
from shardio.sources.compression import HEAD
from shardio.storage import threads
from shardio.storage.folder import InputFile, reporting

STDIN = "-"
_OWN = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # another process would find something else there
_CHUNK, _PROBE = 256 << 10, 16 << 10
_AT_ONCE = 32  # requests
T = TypeVar("T")


class File(NamedTuple):
    path: str
    size: int | None  # None for a pipe, or a download, which can be read only from its start
    version: tuple[int | str, ...] = ()
    home: str = ""  # where a relative path starts: a worker may be somewhere else
    remote: InputFile | None = None

    @property
    def name(self) -> str:
        return "<stdin>" if self.path == STDIN else self.path

    @property
    def is_pipe(self) -> bool:
        return self.size is None and not self.remote

    @contextmanager
    def open(self, checked: bool = True) -> Iterator[BinaryIO]:
        """On leaving, checks that what was read is the version that was looked up. A glance need not."""
        if self.remote:
            with reporting("read", self.name), self.remote.open(checked) as remote:
                yield remote
            return
        with reporting("read", self.name):
            if self.path == STDIN:
                if sys.stdin is None:
                    raise InputError(f"{self.name} is closed: pipe the input in, or name a file")
                yield sys.stdin.buffer
                return
            with open(os.path.join(self.home, self.path) if self.home else self.path, "rb") as stream:
                yield stream
                if checked and self.version and _version(os.fstat(stream.fileno()))[1:] != self.version[1:]:
                    raise InputError(f"{self.path} changed while it was being read")

    def read(self, start: int = 0, size: int = -1) -> bytes:
        with self.open() as stream:
            if start:
                stream.seek(start)
            return stream.read(size)


def chunks(stream: BinaryIO) -> Iterator[bytes]:
    size = HEAD  # often all that is wanted
    while chunk := stream.read(size):
        yield chunk
        size = _CHUNK


def probes(file: File, offsets: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """Each offset, with the first few bytes from there."""
    read = file.remote.read_unchecked if file.remote else file.read
    return together(lambda at: (at, read(at, min(_PROBE, (file.size or 0) - at))), offsets, bool(file.remote))


def fetched(file: File) -> File:
    """A small remote file, with its bytes at hand."""
    if not file.remote or file.remote.data is not None:
        return file
    return file._replace(remote=replace(file.remote, data=file.read()))


def each(function: Callable[[File], T], found: Sequence[File]) -> Iterator[T]:
    return together(function, found, any(file.remote for file in found))


def together(function: Callable[[Any], T], items: Iterable[Any], remote: bool) -> Iterator[T]:
    """Like `map`, with many requests at once. None is under way between results, when the caller may fork."""
    items = iter(items)
    while remote and (batch := list(islice(items, _AT_ONCE))):
        yield from threads.each(function, batch)
    yield from map(function, items)


class Tree:
    """The local disk, as far as finding files goes."""

    is_remote = False

    def file(self, path: str) -> File:
        if path == STDIN or (path.startswith(_OWN) and os.path.exists(path)):
            return File(path, None)
        with reporting("read", path):
            status = os.stat(path)
            home = "" if path.startswith(os.sep) else os.getcwd()
        return File(path, status.st_size, _version(status), home) if stat.S_ISREG(status.st_mode) else File(path, None)

    def exists(self, path: str) -> bool:
        return path == STDIN or os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return path != STDIN and os.path.isdir(path)

    def is_many(self, path: str) -> bool:
        """Whether it is a folder or a glob."""
        return self.is_folder(path) or (glob.has_magic(path) and not self.exists(path))

    def is_broken_link(self, path: str) -> bool:
        return os.path.islink(path) and not os.path.exists(path)

    def is_dataset(self, folder: str) -> bool:
        path = os.path.join(folder, manifest.NAME)
        return os.path.isfile(path) and manifest.is_ours(self.file(path).read(size=4096))

    def identity(self, path: str) -> str:
        """The same for every way to spell a path."""
        return os.path.realpath(os.path.expanduser(path))

    def enter(self, folder: str) -> None:
        """Get ready to be asked about all that is under a folder."""

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Each name in a folder, and whether it is a folder, in any order."""
        with reporting("list the folder", folder), os.scandir(folder) as found:
            yield from ((entry.name, entry.is_dir()) for entry in found)

    def matches(self, pattern: str) -> Iterator[tuple[str, bool]]:
        """Each path that fits a glob, and whether it is a folder, in any order."""
        return ((path, os.path.isdir(path)) for path in glob.iglob(pattern, recursive=True))


def _version(status: os.stat_result) -> tuple[int, ...]:
    """Machines that share a folder may number its files differently, so the first is not checked on reading."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
