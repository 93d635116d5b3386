"""Finding input files: folders and globs in natural order, on a disk or at a URL, behind one interface."""

import dataclasses
import glob
import hashlib
import heapq
import io
import json
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import groupby, islice
from typing import BinaryIO, NamedTuple, TypeVar

from shardio.errors import InputError
from shardio.parallel import map_in_batches
from shardio.storage.folder import open_folder
from shardio.storage.interface import FileInfo, Folder, MissingError, PathLike, StorageOptions, reporting
from shardio.storage.urls import is_url, path_text, redact

T = TypeVar("T")
_FileOrLocation = TypeVar("_FileOrLocation", "SourceFile", "Location")
_STDIN = "-"
_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # Another process would find something else there.
_REQUESTS_AT_ONCE = 32
_SORT_AT_ONCE = 200_000
_NUMBER = re.compile(r"[0-9]+")
_FOLDER = FileInfo(None, is_folder=True)


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """One version of a file that records are read from. It can be sent to a worker on another machine."""

    path: str  # As the user would write it, without credentials.
    folder: Folder = dataclasses.field(repr=False)  # The files of one tree share it, so that it is pickled once.
    name: str = dataclasses.field(repr=False)  # The path from there, or "" if the folder's own path is the file.
    info: FileInfo
    salt: str = ""  # It goes into the key.
    data: bytes | None = dataclasses.field(default=None, repr=False)  # Set by `fetched`.

    @property
    def size(self) -> int | None:
        """None if the file can be read only from its start."""
        return self.info.size

    @property
    def high_latency(self) -> bool:
        return self.folder.high_latency

    @property
    def is_pipe(self) -> bool:
        """Whether the file can be read only once, and only by this process."""
        return self.info.size is None and not self.folder.high_latency

    def key(self) -> str:
        """A string that changes when the file does. It holds no credentials."""
        return repr((self.path, self.info.size, self.info.version, self.salt))

    def open(self, verify_unchanged: bool = True) -> AbstractContextManager[BinaryIO]:
        """Open the file. If `verify_unchanged`, leaving raises an InputError if it has changed since it was listed."""
        if self.data is not None:
            return nullcontext(io.BytesIO(self.data))
        return self.folder.open(self.name, self.info, verify_unchanged)

    def read(self, start: int = 0, size: int = -1) -> bytes:
        """Read some or all of the file, and check that it has not changed."""
        with self.open() as stream:
            if start:
                stream.seek(start)
            return stream.read(size)

    def probe(self, offsets: Sequence[int], size: int) -> Iterator[bytes]:
        """Read up to `size` bytes at each offset, with one request for each and no check of the version."""

        def read(start: int) -> bytes:
            return self.folder.read_ranges(self.name, [(start, min(size, (self.size or 0) - start))])[0]

        return map_in_batches(read, offsets, _REQUESTS_AT_ONCE if self.high_latency else 1)

    def fetched(self) -> "SourceFile":
        """The same small file with its bytes in memory, if reading it later would cost a round trip."""
        return dataclasses.replace(self, data=self.read()) if self.high_latency and self.data is None else self


class _StandardInput(SourceFile):
    """The file that is named "-"."""

    @contextmanager
    def open(self, verify_unchanged: bool = True) -> Iterator[BinaryIO]:
        if sys.stdin is None:
            raise InputError(f"{self.path} is closed: pipe the input in, or name a file")
        with reporting("read", self.path):
            yield sys.stdin.buffer


class FileTree:
    """The files of the local disk. A subclass answers the same questions for a URL."""

    high_latency = False

    def file(self, path: str) -> SourceFile:
        """Look up a file, or raise a StorageError."""
        if path == _STDIN:
            return _StandardInput("<stdin>", self._root, path, FileInfo(None))
        folder = self._root if path.startswith(os.sep) else self._working_folder
        info = folder.info(path)
        return SourceFile(path, folder, path, FileInfo(None) if path.startswith(_DESCRIPTORS) else info)

    def read_if_present(self, path: str, size: int) -> bytes:
        """Up to `size` bytes of a file in a folder, or no bytes if there is no such file."""
        return self.file(path).read(size=size) if os.path.isfile(path) else b""

    def exists(self, path: str) -> bool:
        return path == _STDIN or os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return path != _STDIN and os.path.isdir(path)

    def is_folder_or_glob(self, path: str) -> bool:
        """Whether a path may stand for many files. The name of a file that exists is never a glob."""
        return self.is_folder(path) or (glob.has_magic(path) and not self.exists(path))

    def is_broken_link(self, path: str) -> bool:
        return os.path.islink(path) and not os.path.exists(path)

    def identity(self, folder: str) -> str:
        """A string that is the same for every way to spell a folder's path."""
        return os.path.realpath(os.path.expanduser(folder))

    def prefetch(self, folder: str) -> None:
        """Prepare to be asked about everything below a folder."""

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Each name in a folder, and whether it is a folder, in natural order."""
        return _in_natural_order(self._unsorted_entries(folder))

    def matches(self, pattern: str) -> Iterator[tuple[str, bool]]:
        """Each path that matches a glob, once, and whether it is a folder, in natural order."""
        found = ((path.rstrip(os.sep) or path, is_folder) for path, is_folder in self._unsorted_matches(pattern))
        return (match for match, _ in groupby(_in_natural_order(found)))

    def _unsorted_entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        with reporting("list the folder", folder), os.scandir(folder) as entries:
            yield from ((entry.name, entry.is_dir()) for entry in entries)

    def _unsorted_matches(self, pattern: str) -> Iterator[tuple[str, bool]]:
        return ((path, os.path.isdir(path)) for path in glob.iglob(pattern, recursive=True))

    @cached_property
    def _root(self) -> Folder:
        return open_folder(os.sep)

    @cached_property
    def _working_folder(self) -> Folder:
        """Relative paths start here, also for a worker that runs somewhere else."""
        with reporting("read", os.curdir):
            folder = open_folder(os.curdir)
        folder.label = ""  # Messages then show a path as the user gave it.
        return folder


class _UrlTree(FileTree):
    """The files below a URL. It keeps the listings that it has fetched, and answers from them where it can.

    Paths are URLs without credentials, so any of them may be shown. Names are relative to the `top` URL.
    """

    high_latency = True

    def __init__(self, folder: Folder, salt: str) -> None:
        self._folder, self._salt = folder, salt
        self.top = folder.label if folder.label.endswith("://") else folder.label.rstrip("/")
        self._listings: dict[str, dict[str, FileInfo]] = {}
        self._deeply_listed: set[str] = set()
        self._infos: dict[str, FileInfo] = {}

    def file(self, path: str) -> SourceFile:
        info = self._info(path)
        if info.is_folder:
            raise MissingError(f"{path}: cannot read: it is a folder")
        # Without a version nothing tells whether the file has changed, so its key must never repeat.
        salt = self._salt if info.version else secrets.token_hex(8)
        return SourceFile(path, self._folder, self._name(path), info, salt)

    def read_if_present(self, path: str, size: int) -> bytes:
        is_listable = self._folder.supports_listing and path.startswith(f"{self.top}/")
        if not (is_listable and self.exists(path)) or self.is_folder(path):
            return b""
        return self.file(path).read(size=size)

    def exists(self, path: str) -> bool:
        try:
            self._info(path)
        except MissingError:
            return False
        return True

    def is_folder(self, path: str) -> bool:
        return self._folder.supports_listing and self.exists(path) and self._info(path).is_folder

    def is_folder_or_glob(self, path: str) -> bool:
        return self._folder.supports_listing and super().is_folder_or_glob(path)

    def is_broken_link(self, path: str) -> bool:
        return False

    def identity(self, folder: str) -> str:
        return _url_identity(folder)

    def prefetch(self, folder: str) -> None:
        self._list(self._name(folder), deep=True)

    def _unsorted_entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        return ((name, info.is_folder) for name, info in self._list(self._name(folder)).items())

    def _unsorted_matches(self, pattern: str) -> Iterator[tuple[str, bool]]:
        """Match by the rules of the glob module, a level at a time. fsspec would list a whole bucket for `*/a.json`."""
        found = [("", True)]
        for step in self._name(pattern).split("/"):
            folders = [name for name, is_folder in found if is_folder]
            list(map_in_batches(partial(self._list, deep=step == "**"), folders, _REQUESTS_AT_ONCE))
            found = [match for folder in folders for match in self._match_step(folder, step)]
        only_folders = pattern.endswith("/")
        return ((f"{self.top}/{name}", is_folder) for name, is_folder in found if is_folder or not only_folders)

    def _match_step(self, folder: str, step: str) -> Iterator[tuple[str, bool]]:
        if step == "**":
            yield folder, True
        for name, info in self._list(folder).items():
            fits = fnmatchcase(name, step) if glob.has_magic(step) else name == step
            if not fits or (name.startswith(".") and not step.startswith(".")):
                continue
            if step == "**" and info.is_folder:
                yield from self._match_step(os.path.join(folder, name), step)
            else:
                yield os.path.join(folder, name), info.is_folder

    def _name(self, path: str) -> str:
        return path.removeprefix(self.top).strip("/")

    def _info(self, path: str) -> FileInfo:
        name = self._name(path)
        folder, _, last = name.rpartition("/")
        if name and folder in self._listings:
            if last not in self._listings[folder]:
                raise MissingError(f"{path}: cannot read: no such file")
            return self._listings[folder][last]
        if name not in self._infos:
            self._infos[name] = self._folder.info(name)
        return self._infos[name]

    def _list(self, folder: str, deep: bool = False) -> dict[str, FileInfo]:
        """What a folder holds. A deep listing fetches all that is below it too, a thousand names to a request."""
        if folder not in (self._deeply_listed if deep else self._listings):
            listings: dict[str, dict[str, FileInfo]] = {folder: {}}
            with suppress(MissingError):
                for name, info in self._folder.entries(folder, deep):
                    _add_entry(listings, folder, name, info)
            self._listings |= listings
            if deep:
                self._deeply_listed |= listings.keys()
        return self._listings[folder]


def _add_entry(listings: dict[str, dict[str, FileInfo]], folder: str, path: str, info: FileInfo) -> None:
    """Add a path below `folder` to the listings, with the folders on the way to it."""
    *parents, last = path.split("/")  # The last is empty for the marker that some tools store for a folder.
    for parent in parents:
        listings[folder].setdefault(parent, _FOLDER)
        folder = os.path.join(folder, parent)
        listings.setdefault(folder, {})
    if last:
        listings[folder][last] = info


class Location(NamedTuple):
    """A file, folder or glob that the user named: the tree to ask about it, and its path there."""

    tree: FileTree
    path: str

    @property
    def high_latency(self) -> bool:
        return self.tree.high_latency


def locate(paths: Iterable[PathLike], storage_options: StorageOptions) -> list[Location]:
    """Find the tree of each path or URL. Nothing is read yet."""
    disk = FileTree()
    locations = []
    for path in paths:
        name = os.path.expanduser(path_text(path, "the path of a source"))
        if is_url(name):
            top, rest = _split_url(name)
            # URLs that differ only in their queries are shown alike, but must not share a key.
            salt = "" if rest else hashlib.sha256(name.encode()).hexdigest()
            tree = _UrlTree(open_folder(top, storage_options), salt)
            locations.append(Location(tree, tree.top + rest))
        else:
            locations.append(Location(disk, name))
    return locations


def _split_url(url: str) -> tuple[str, str]:
    """Split a URL after its deepest folder that has no wildcard, unless the rest is no path or holds a secret."""
    scheme, _, path = url.partition("://")
    if scheme.lower().endswith(("http", "https")) or "::" in path:
        return url, ""
    if glob.has_magic(path.partition("/")[0]) and redact(url) == url:  # As in memory://*.json.
        return f"{scheme}://", f"/{path}"
    match = re.fullmatch(r"([^/]+//+[^/]+(?:/[^/*?\[]+)*)(/.+)", url)
    return (match[1], match[2]) if match and redact(match[1]) + match[2] == redact(url) else (url, "")


def folder_identity(path: str) -> str:
    """What `FileTree.identity` gives for the folder at a path or a URL."""
    return _url_identity(redact(path)) if is_url(path) else FileTree().identity(path)


def _url_identity(url: str) -> str:
    url = re.sub("^s3a:", "s3:", re.sub("^gcs:", "gs:", url))
    return re.sub("/+", "/", url).rstrip("/")


def map_files(function: Callable[[_FileOrLocation], T], items: Sequence[_FileOrLocation]) -> Iterator[T]:
    """Like the built-in `map`, for a function that reads each item. Calls that wait for a server overlap."""
    if any(item.high_latency for item in items):
        return map_in_batches(function, items, _REQUESTS_AT_ONCE)
    return map(function, items)


def _in_natural_order(entries: Iterable[tuple[str, bool]]) -> Iterator[tuple[str, bool]]:
    """Sort entries by name. Millions of them are sorted in runs, which wait on disk to be merged."""
    keyed = ((_natural_key(name), name, is_folder) for name, is_folder in entries)
    with ExitStack() as stack:
        spilled = []
        while len(run := sorted(islice(keyed, _SORT_AT_ONCE))) == _SORT_AT_ONCE:
            with reporting("write", tempfile.gettempdir()):
                file = stack.enter_context(tempfile.TemporaryFile("w+"))
                file.writelines(json.dumps(entry) + "\n" for entry in run)
                file.seek(0)
            spilled.append(tuple(json.loads(line)) for line in file)
            run.clear()
        yield from ((name, is_folder) for _, name, is_folder in heapq.merge(*spilled, run))


def _natural_key(path: str) -> str:
    """A key that puts 2 before 10, ignores case, and keeps the files of a folder together.

    The order of files is the order of the stored examples, so it must not change. natsort's differs: it puts
    "a1.json" before "a-b.json".
    """
    return _NUMBER.sub(_prefix_length, path.casefold()).replace(os.sep, "\0")


def _prefix_length(number: re.Match[str]) -> str:
    digits = number[0].lstrip("0")
    return f"{len(digits):03}{digits}"
