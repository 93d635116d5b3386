"""Find files at a URL. Paths here are URLs without their credentials, so any of them may be shown."""

import glob
import hashlib
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

from shardio.format import manifest
from shardio.sources import files
from shardio.sources.files import File, Tree
from shardio.storage.folder import FileInfo as Stat
from shardio.storage.folder import Folder, InputFile, MissingError, StorageOptions, open_folder
from shardio.storage.urls import is_url, redact

FOLDER = Stat(None, is_folder=True)
_Listing = tuple[dict[str, Stat], set[str]]  # the files and the folders in a folder


def locate(name: str, options: StorageOptions) -> tuple[Tree, str]:
    """Where to look for what the user named, and its path there."""
    if not is_url(name):
        return Tree(), name
    root, rest = _at_last_folder(name)
    tree = UrlTree(open_folder(root, options), "" if rest else hashlib.sha256(name.encode()).hexdigest())
    return tree, tree.top + rest


def _at_last_folder(url: str) -> tuple[str, str]:
    """Split at the deepest folder that is spelt out, unless what follows is no path, or holds a secret."""
    scheme, _, path = url.partition("://")
    if scheme.lower().endswith(("http", "https")) or "::" in path:
        return url, ""
    if glob.has_magic(path.partition("/")[0]) and redact(url) == url:  # as in memory://*.json
        return f"{scheme}://", f"/{path}"
    match = re.fullmatch(r"([^/]+//+[^/]+(?:/[^/*?\[]+)*)(/.+)", url)
    return (match[1], match[2]) if match and redact(match[1]) + match[2] == redact(url) else (url, "")


def identity(name: str) -> str:
    """What `Tree.identity` gives for a folder, wherever it is."""
    return _spelt(redact(name)) if is_url(name) else Tree().identity(name)


class UrlTree(Tree):
    """Answers from listings where it can. Over HTTP there are only single files."""

    is_remote = True

    def __init__(self, root: Folder, salt: str) -> None:
        self._root, self._salt = root, salt  # which tells apart URLs that differ only in their queries
        self.top = root.label if root.label.endswith("://") else root.label.rstrip("/")
        self._listings: dict[str, _Listing] = {}
        self._stats: dict[str, Stat] = {}

    def file(self, path: str) -> File:
        name = self._name(path)
        if (stat := self._stat(name)).is_folder:
            raise MissingError(f"{path}: cannot read: it is a folder")
        remote = InputFile(self._root, name, stat)
        # Without a version nothing tells whether the file has changed, so no part of it is resumed.
        return File(path, stat.size, (*(stat.version or [secrets.token_hex(8)]), self._salt), remote=remote)

    def exists(self, path: str) -> bool:
        with suppress(MissingError):
            self._stat(self._name(path))
            return True
        return False

    def is_folder(self, path: str) -> bool:
        return self._root.supports_listing and self.exists(path) and self._stat(self._name(path)).is_folder

    def is_many(self, path: str) -> bool:
        return self._root.supports_listing and super().is_many(path)

    def is_broken_link(self, path: str) -> bool:
        return False

    def is_dataset(self, folder: str) -> bool:
        if not self._root.supports_listing or not folder.startswith(self.top):
            return False
        name = self._name(folder)
        found = (f"{folder}/{each}" for each in self._list(name, deep=False)[0] if each == manifest.NAME)
        return any(manifest.is_ours(self.file(path).read(size=4096)) for path in found)

    def identity(self, path: str) -> str:
        return _spelt(path)

    def enter(self, folder: str) -> None:
        self._list(self._name(folder), deep=True)

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        return self._entries(self._name(folder))

    def matches(self, pattern: str) -> Iterator[tuple[str, bool]]:
        """By the rules of the glob module. fsspec's own would list a whole bucket for `*/a.json`."""
        found = [("", True)]
        for step in self._name(pattern).split("/"):
            folders = [name for name, is_folder in found if is_folder]
            list(files.together(partial(self._list, deep=step == "**"), folders, remote=True))
            found = [match for folder in folders for match in self._step(folder, step)]
        return ((f"{self.top}/{name}", folder) for name, folder in found if folder or not pattern.endswith("/"))

    def _step(self, folder: str, step: str) -> Iterator[tuple[str, bool]]:
        if step == "**":
            yield folder, True
        for name, is_folder in self._entries(folder):
            fits = fnmatchcase(name, step) if glob.has_magic(step) else name == step
            if fits and (step.startswith(".") or not name.startswith(".")):
                inner = _join(folder, name)
                yield from self._step(inner, step) if step == "**" and is_folder else [(inner, is_folder)]

    def _name(self, path: str) -> str:
        return path.removeprefix(self.top).strip("/")

    def _address(self, name: str) -> Folder:
        return self._root.child(name) if name else self._root

    def _entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        inside, folders = self._list(folder, deep=False)
        yield from ((name, False) for name in inside)
        yield from ((name, True) for name in folders)

    def _stat(self, name: str) -> Stat:
        folder, _, last = name.rpartition("/")
        if name and folder in self._listings:
            inside, folders = self._listings[folder]
            if last not in inside and last not in folders:
                raise MissingError(f"{self._address(name).label}: cannot read: no such file")
            return inside.get(last, FOLDER)
        if name not in self._stats:
            self._stats[name] = self._address(name).info()
        return self._stats[name]

    def _list(self, folder: str, deep: bool) -> _Listing:
        """A deep listing gives all that is below at once, a thousand names to a request."""
        if folder not in self._listings or (deep and not self._is_known(folder)):
            listings: dict[str, _Listing] = {folder: ({}, set())}
            with suppress(MissingError):
                for name, stat in self._address(folder).entries(deep=deep):
                    above, _, last = _join(folder, name).rpartition("/")
                    inside, folders = _listing(listings, above)
                    if last and not stat.is_folder:
                        inside[last] = stat
                    elif last:
                        folders.add(last)
            self._listings |= listings
        return self._listings[folder]

    def _is_known(self, folder: str) -> bool:
        """Whether all that is below has been listed."""
        return folder in self._listings and all(self._is_known(_join(folder, n)) for n in self._listings[folder][1])


def _listing(listings: dict[str, _Listing], folder: str) -> _Listing:
    """Makes it if need be, and those on the way to it."""
    if folder not in listings:
        above, _, last = folder.rpartition("/")
        _listing(listings, above)[1].add(last)
        listings[folder] = {}, set()
    return listings[folder]


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _spelt(url: str) -> str:
    """The same with any of a store's names, and any number of slashes."""
    return re.sub("/+", "/", re.sub("^s3a:", "s3:", re.sub("^gcs:", "gs:", url))).rstrip("/")
