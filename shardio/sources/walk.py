"""Which files a folder or a glob stands for, and in which order."""

import heapq
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import groupby, islice

from shardio.errors import InputError, listing
from shardio.format import manifest
from shardio.sources import detect
from shardio.sources.files import Tree
from shardio.storage.local import reporting

_SORT_AT_ONCE = 200_000
_NUMBER = re.compile(r"[0-9]+")
_HIDDEN = re.compile(r"\..*|~\$.*|__MACOSX|__pycache__|\$RECYCLE\.BIN|dataset_infos?\.json", re.DOTALL)
_ABOUT = re.compile(
    r"(?i)(?:readme|licen[cs]e|copying|changelog|contributing|citation)(?:[._-](?:[a-z]{2,3}|markdown|html))*"
)
_STRAY = re.compile(
    r"(?i)thumbs\.db|desktop\.ini|_success|_(?:common_)?metadata|.*(?:~|\.bak|\.orig|\.swp|\.crc|:zone\.identifier)"
)


def is_stray(path: str) -> bool:
    """Whether a file is one of those that gather in folders and are never data."""
    name = os.path.basename(path)
    return bool(_HIDDEN.fullmatch(name) or (_STRAY.fullmatch(name) and not detect.hint(name)))


def is_about(path: str) -> bool:
    """Whether a file is named as a README, a licence or the like."""
    return bool(_ABOUT.fullmatch(os.path.basename(path)) and not detect.hint(path))


def is_dataset_file(tree: Tree, path: str) -> bool:
    folder, name = os.path.split(path)
    return bool(name == manifest.NAME or re.fullmatch(manifest.DATA_FILE, name)) and tree.is_dataset(folder)


def expand(tree: Tree, path: str, out: str, notice: Callable[[str], None]) -> Iterator[str]:
    """The files under a folder, or that fit a glob, in natural order. `out` is the folder being written."""
    return _walk(tree, path, out, notice, ()) if tree.is_folder(path) else _matches(tree, path, out, notice)


def _matches(tree: Tree, pattern: str, out: str, notice: Callable[[str], None]) -> Iterator[str]:
    """Each file once, though a glob may match it in several ways, and its folders too."""
    spelt = pattern.split(os.sep)
    walked: set[str] = set()

    @lru_cache(maxsize=1024)
    def way_to(folder: str) -> tuple[str, ...] | None:
        """The identities of the folders down to this one. None if one is hidden, or a link that loops."""
        parent, name = os.path.split(folder)
        if not name:
            return (tree.identity(folder),)
        above, identity = way_to(parent), tree.identity(folder)
        if above is None or (name not in spelt and (_HIDDEN.fullmatch(name) or identity in above)):
            return None
        return (*above, identity)

    matches = ((path.rstrip(os.sep) or path, is_folder) for path, is_folder in tree.matches(pattern))
    for (found, is_folder), _ in groupby(_in_natural_order(matches)):
        way = way_to(found if is_folder else os.path.dirname(found))
        if way is None or not walked.isdisjoint(way):
            continue
        if is_folder:
            walked.add(tree.identity(found))
            yield from _walk(tree, found, out, notice, ("",))
        elif is_dataset_file(tree, found):
            if os.path.basename(found) == manifest.NAME and out != way[-1]:
                notice(f"{found} is part of a shardio dataset")
        elif not is_stray(found):
            yield found


def _walk(tree: Tree, folder: str, out: str, notice: Callable[[str], None], above: tuple[str, ...]) -> Iterator[str]:
    identity = tree.identity(folder)
    if identity in above or (above and identity == out):  # a link that loops, or our own output
        return
    tree.enter(folder)
    if tree.is_dataset(folder):
        if not above:
            raise InputError(f"{folder} is already a shardio dataset: use `shardio merge` or `shardio cat` on it")
        notice(f"{folder} is a shardio dataset")
    elif (saved := _hugging_face_files(tree, folder)) is not None:
        yield from saved
    else:
        for name, is_folder in _in_natural_order(tree.entries(folder)):
            if is_folder and not _HIDDEN.fullmatch(name):
                yield from _walk(tree, os.path.join(folder, name), out, notice, (*above, identity))
            elif not is_folder and not is_stray(name):
                yield os.path.join(folder, name)


def _hugging_face_files(tree: Tree, folder: str) -> list[str] | None:
    """The tables of a folder that `save_to_disk` wrote. It may hold cached ones too."""
    if splits := _listed(tree, folder, "dataset_dict.json", "splits"):
        if len(splits) > 1:
            example = os.path.join(folder, str(splits[0]))
            raise InputError(f"{folder} holds the splits {listing(splits)}: name one, as in {example}")
        folder = os.path.join(folder, str(splits[0]))
    saved = _listed(tree, folder, "state.json", "_data_files")
    if saved is None or not all(isinstance(entry, dict) for entry in saved):
        return None
    return [os.path.join(folder, str(entry.get("filename"))) for entry in saved if isinstance(entry, dict)]


def _listed(tree: Tree, folder: str, name: str, key: str) -> list[object] | None:
    path = os.path.join(folder, name)
    try:
        found = json.loads(tree.file(path).read(size=1 << 24))[key] if tree.exists(path) else None
    except (ValueError, LookupError, TypeError, RecursionError):  # an example that happens to have this name
        return None
    return found if isinstance(found, list) else None


def _in_natural_order(entries: Iterable[tuple[str, bool]]) -> Iterator[tuple[str, bool]]:
    """2 before 10, whatever the case. Millions of names are sorted in runs, which wait on disk."""
    keyed = ((_natural_key(name), name, is_folder) for name, is_folder in entries)
    with ExitStack() as stack:
        spilled = []
        while len(run := sorted(islice(keyed, _SORT_AT_ONCE))) == _SORT_AT_ONCE:
            with reporting("write", tempfile.gettempdir()):
                file = stack.enter_context(tempfile.TemporaryFile("w+"))
                file.writelines(json.dumps(entry) + "\n" for entry in run)
                file.seek(0)
            spilled.append(map(tuple, map(json.loads, file)))
            run.clear()
        yield from ((name, is_folder) for _, name, is_folder in heapq.merge(*spilled, run))


def _natural_key(path: str) -> str:
    """A number sorts by its length and then its digits, and a folder's files stay together."""
    return _NUMBER.sub(_sortable, path.casefold()).replace(os.sep, "\0")


def _sortable(number: re.Match[str]) -> str:
    digits = number[0].lstrip("0")
    return f"{len(digits):03}{digits}"
