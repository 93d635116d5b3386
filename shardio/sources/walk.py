"""Lists the files that a folder or a glob stands for, without those whose name or place shows that they are no data."""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from shardio.errors import InputError, listing
from shardio.format import manifest
from shardio.sources.detect import format_by_suffix
from shardio.storage.listing import FileTree

_HIDDEN = re.compile(r"\..*|~\$.*|__MACOSX|__pycache__|\$RECYCLE\.BIN|dataset_infos?\.json", re.DOTALL)
_CLUTTER = re.compile(
    r"(?i)thumbs\.db|desktop\.ini|_success|_(?:common_)?metadata|.*(?:~|\.bak|\.orig|\.swp|\.crc|:zone\.identifier)"
)
_README = re.compile(
    r"(?i)(?:readme|licen[cs]e|copying|changelog|contributing|citation)(?:[._-](?:[a-z]{2,3}|markdown|html))*"
)


def is_clutter(path: str) -> bool:
    """Whether a file is hidden, a backup, or another of those that systems and tools leave in folders."""
    name = os.path.basename(path)
    return bool(_HIDDEN.fullmatch(name) or (_CLUTTER.fullmatch(name) and not format_by_suffix(name)))


def is_readme(path: str) -> bool:
    """Whether a file is named as a README, a licence or the like."""
    return bool(_README.fullmatch(os.path.basename(path)) and not format_by_suffix(path))


def is_dataset_file(tree: FileTree, path: str) -> bool:
    """Whether a file belongs to a shardio dataset."""
    folder, name = os.path.split(path)
    return bool(name == manifest.NAME or re.fullmatch(manifest.DATA_FILE, name)) and _is_dataset(tree, folder)


def _is_dataset(tree: FileTree, folder: str) -> bool:
    return manifest.is_ours(tree.read_if_present(os.path.join(folder, manifest.NAME), 4096))


class FolderWalker:
    """Lists files in natural order. `output` is the identity of the folder being written, which is never entered."""

    def __init__(self, tree: FileTree, output: str, left_out: Callable[[str], None]) -> None:
        self._tree, self._output, self._left_out = tree, output, left_out

    def files(self, path: str) -> Iterator[str]:
        """The files under a folder, or those that match a glob."""
        if not self._tree.is_folder(path):
            return self._glob(path)
        self._tree.prefetch(path)
        if _is_dataset(self._tree, path):
            raise InputError(f"{path} is already a shardio dataset: use `shardio merge` or `shardio cat` on it")
        return self._contents(path, (self._tree.identity(path),))

    def _subfolder(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        identity = self._tree.identity(folder)
        if identity in ancestors or identity == self._output:  # A link to an ancestor would loop.
            return
        self._tree.prefetch(folder)
        if _is_dataset(self._tree, folder):
            self._left_out(f"{folder} is a shardio dataset")
        else:
            yield from self._contents(folder, (*ancestors, identity))

    def _contents(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        tables = self._hugging_face_tables(folder)
        if tables is not None:
            yield from tables
            return
        for name, is_folder in self._tree.entries(folder):
            if is_folder and not _HIDDEN.fullmatch(name):
                yield from self._subfolder(os.path.join(folder, name), ancestors)
            elif not is_folder and not is_clutter(name):
                yield os.path.join(folder, name)

    def _glob(self, pattern: str) -> Iterator[str]:
        """Each file once, although a glob may match a file and a folder that holds it."""
        tree, spelt_out = self._tree, pattern.split(os.sep)
        walked: set[str] = set()

        @lru_cache(maxsize=1024)
        def lineage(folder: str) -> tuple[str, ...] | None:
            """The identities of the folders down to this one. None if one of them is hidden, or a link that loops."""
            parent, name = os.path.split(folder)
            identity = tree.identity(folder)
            if not name:
                return (identity,)
            ancestors = lineage(parent)
            if ancestors is None or (name not in spelt_out and (_HIDDEN.fullmatch(name) or identity in ancestors)):
                return None
            return (*ancestors, identity)

        for path, is_folder in tree.matches(pattern):
            folders = lineage(path if is_folder else os.path.dirname(path))
            if folders is None or not walked.isdisjoint(folders):
                continue
            if is_folder:
                walked.add(folders[-1])
                yield from self._subfolder(path, ())
            elif is_dataset_file(tree, path):
                if os.path.basename(path) == manifest.NAME and folders[-1] != self._output:
                    self._left_out(f"{path} is part of a shardio dataset")
            elif not is_clutter(path):
                yield path

    def _hugging_face_tables(self, folder: str) -> list[str] | None:
        """The tables of a folder that `save_to_disk` wrote, without the cached ones. None for any other folder."""
        splits = self._list_in_json(os.path.join(folder, "dataset_dict.json"), "splits")
        if splits:
            first_split = os.path.join(folder, str(splits[0]))
            if len(splits) > 1:
                raise InputError(f"{folder} holds the splits {listing(splits)}: name one, as in {first_split}")
            folder = first_split
        tables = self._list_in_json(os.path.join(folder, "state.json"), "_data_files")
        if tables is None or not all(isinstance(table, dict) for table in tables):
            return None
        return [os.path.join(folder, str(table.get("filename"))) for table in tables]

    def _list_in_json(self, path: str, key: str) -> list[Any] | None:
        try:
            value = json.loads(self._tree.read_if_present(path, 16 << 20) or "{}").get(key)
        except (ValueError, AttributeError, RecursionError):  # The file is an example that happens to have this name.
            return None
        return value if isinstance(value, list) else None
